"""`onnx2cudnn compile`"""

import time
from pathlib import Path
from typing import Any

import click

from onnx2cudnn._cli import common, flags
from onnx2cudnn._cli.console import notice, print_json
from onnx2cudnn._report.phrases import format_bytes
from onnx2cudnn._util.printable import printable


@click.command("compile")
@flags.output_option(
    "-o",
    "--output",
    required=True,
    metavar="FILE",
    help="Where to save it.",
)
@flags.model_options
def compile_model(
    model: str, output: Path, shapes: flags.Shapes, dims: flags.Dims, as_json: bool, **options: Any
) -> None:
    """Tune MODEL, and save it with its options and plans in one file.

    Repeat --shape to prepare several: each input's first shapes go together, then their second, and
    an input with one shape keeps it. To add a shape to a compiled model, compile that again.
    """
    from onnx2cudnn._cli import sizes
    from onnx2cudnn._runtime.ranges import greatest, varies

    start = time.perf_counter()
    with common.open_session(model, output, recompiles=True, **options) as session:
        if shapes or dims or not session._prepared:
            for each in sizes.shape_sets(session, shapes, dims):
                session.prepare(each)
        why_no_programs = session._save(output)
    if session.device == "cpu":
        notice("the file holds no plans, as only a GPU can tune them")
    elif why_no_programs:
        notice(f"opening the file will compile its programs again, since {why_no_programs}")
    result: dict[str, Any] = {
        "device": common.describe_device(session),
        "precision": session._options.precision,
        "shapes": [greatest(each) for each in session._prepared if not varies(each)],
        "ranges": [*filter(varies, session._prepared)],
        "bytes": output.stat().st_size,
        "seconds": time.perf_counter() - start,
    }
    if as_json:
        print_json(result)
        return
    click.echo(
        f"wrote {printable(str(output))} ({format_bytes(result['bytes'])}) for {result['device']} "
        f"in {result['precision']}: {result['seconds']:.1f} s"
    )
