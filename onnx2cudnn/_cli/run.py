"""`onnx2cudnn run`"""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnx2cudnn._cli import common, flags
from onnx2cudnn._cli.console import print_json
from onnx2cudnn._util.printable import printable

if TYPE_CHECKING:
    from onnx2cudnn._ir.types import Array


@click.command()
@flags.input_option
@flags.output_option(
    "-o",
    "--output",
    metavar="OUT.npz",
    help="Save the outputs.",
)
@flags.model_options
def run(
    model: str,
    files: tuple[str, ...],
    output: Path | None,
    shapes: flags.Shapes,
    dims: flags.Dims,
    as_json: bool,
    **options: Any,
) -> None:
    """Run MODEL once, and summarise its outputs."""
    from onnx2cudnn._api.inputs import flattened
    from onnx2cudnn._cli import arguments, tensors

    with common.open_session(model, output, **options) as session:
        start = time.perf_counter()
        inputs = arguments.gather_inputs(session, files, shapes, dims, output)
        outputs = flattened(session.run(inputs))
        seconds = time.perf_counter() - start
    if output:
        tensors.write_outputs(output, outputs)
    summaries = [{"name": name, **_summary(array)} for name, array in outputs.items()]
    device, precision = common.describe_device(session), session._options.precision
    if as_json:
        print_json(
            {
                "device": device,
                "precision": precision,
                "seconds": seconds,
                "outputs": summaries,
            }
        )
        return
    for summary in summaries:
        facts = [f"{key} {summary[key]:.6g}" for key in ("min", "mean", "max") if key in summary]
        facts += [f"{summary['not_finite']} not finite"] if summary["not_finite"] else []
        facts += [f"top {len(top)} at {top}"] if (top := summary.get("top")) else []
        click.echo(
            printable(
                "  ".join([f"{summary['name']}: {summary['dtype']}{summary['shape']}", *facts])
            )
        )
    click.echo(f"ran on {device} in {precision}: {seconds:.3f} s, building included")


def _summary(array: Array) -> dict[str, Any]:
    import numpy as np

    values = array.astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    summary: dict[str, Any] = {
        "dtype": str(array.dtype),
        "shape": list(array.shape),
        "not_finite": values.size - finite.size,
    }
    if finite.size:
        summary |= {"min": finite.min(), "mean": (finite / finite.size).sum(), "max": finite.max()}
    if finite.size > 1 and finite.size == max(array.shape):  # one vector, such as class scores
        summary["top"] = np.argsort(-values, kind="stable")[:5].tolist()
    return summary
