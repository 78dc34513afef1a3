"""`onnx2cudnn compile`"""

import time
from pathlib import Path
from typing import Any

import click

from onnx2cudnn._cli import common
from onnx2cudnn._report.text import format_bytes, printable


@click.command("compile")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Where to save it.",
)
@common.model_options
def compile_model(
    model: str, output: Path, shapes: dict[str, tuple[int, ...]], as_json: bool, **options: Any
) -> None:
    """Tune MODEL, and save it with its options and plans in one file.

    Compile that file again with another --shape to add the shape to it.
    """
    from onnx2cudnn._cli import tensors

    start = time.perf_counter()
    with common.open_session(model, **options) as session:
        if shapes or not session._prepared:
            session.prepare(tensors.resolve_shapes(session._model, shapes))
        session.save(output)
    if session.device == "cpu":
        common.notice("the file holds no plans, as only a GPU can tune them")
    result: dict[str, Any] = {
        "device": common.describe_device(session),
        "precision": session._options.precision,
        "shapes": session._prepared,
        "bytes": output.stat().st_size,
        "seconds": time.perf_counter() - start,
    }
    if as_json:
        common.print_json(result)
        return
    click.echo(
        f"wrote {printable(str(output))} ({format_bytes(result['bytes'])}) for {result['device']} "
        f"in {result['precision']}: {result['seconds']:.1f} s"
    )
