"""`onnx2cudnn report`"""

import warnings
from pathlib import Path
from typing import Any, get_args

import click

from onnx2cudnn._cli import common, flags
from onnx2cudnn._cli.console import notice, print_json
from onnx2cudnn._device.target import CARDS
from onnx2cudnn._ir.options import Stage
from onnx2cudnn._util.atomic import output_file


@click.command()
@flags.output_option(
    "--html",
    "page",
    help="Write a page with the graph and the arena, in place of the table.",
)
@flags.input_option
@flags.single_option(
    "--gpu", type=click.Choice([*CARDS]), help="Predict for this card, on any machine."
)
@click.option("--profile", is_flag=True, help="Time each partition on the GPU.")
@flags.single_option(
    "--ir",
    "stage",
    type=click.Choice(get_args(Stage)),
    help="Print the IR after this stage, in place of the table.",
)
@flags.model_options
def report(
    model: str,
    page: Path | None,
    files: tuple[str, ...],
    gpu: str | None,
    profile: bool,
    stage: Stage | None,
    shapes: flags.Shapes,
    dims: flags.Dims,
    as_json: bool,
    **options: Any,
) -> None:
    """Show where MODEL's time goes, what runs, and why."""
    from onnx2cudnn._api.internals import ir_of
    from onnx2cudnn._cli import arguments, sizes

    warnings.filterwarnings("ignore", "running on the CPU")  # the report says that it predicts
    if gpu and (profile or options["device"].startswith("cuda")):
        raise click.UsageError("--gpu predicts with no GPU, so it takes no --profile or --device")
    options |= {"device": f"cpu:{gpu}"} if gpu else {}
    with common.open_session(model, page, **options) as session:
        if files:
            inputs = arguments.gather_inputs(session, files, shapes, dims, page)
            result = session.report(inputs=inputs, profile=profile)
        else:
            result = session.report(sizes.one_shape_set(session, shapes, dims), profile=profile)
        ir = ir_of(session, result, stage) if stage else None
    if page:
        with output_file(page) as file:
            file.write(result.to_html().encode(errors="replace"))
        notice(f"wrote '{page}'")
    if as_json:
        print_json(result.to_dict() | ({"ir": ir} if ir else {}))
    elif ir:
        click.echo(f"{ir}\n\n{result}" if profile and not page else ir)
    elif not page:
        click.echo(result)
