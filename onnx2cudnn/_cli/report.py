"""`onnx2cudnn report`"""

import warnings
from pathlib import Path
from typing import Any

import click

from onnx2cudnn._atomic import output_file
from onnx2cudnn._cli import common


@click.command()
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a page with the graph and the arena, in place of the table.",
)
@click.option("--profile", is_flag=True, help="Time each partition on the GPU.")
@common.model_options
def report(
    model: str,
    page: Path | None,
    profile: bool,
    shapes: dict[str, tuple[int, ...]],
    as_json: bool,
    **options: Any,
) -> None:
    """Show how MODEL is partitioned, and why each partition ends where it does."""
    from onnx2cudnn._cli import tensors

    warnings.filterwarnings("ignore", "running on the CPU")  # the report says that it predicts
    with common.open_session(model, **options) as session:
        common.check_spares_model(page, model, "--html")
        resolved = tensors.resolve_shapes(session._model, shapes or session._default_shapes)
        result = session.report(resolved, profile=profile)
    if page:
        with output_file(page) as file:
            file.write(result.to_html(Path(model).name).encode(errors="replace"))
        common.notice(f"wrote '{page}'")
    if as_json:
        common.print_json(result.to_dict())
    elif not page:
        click.echo(result)
