"""`onnx2cudnn report`"""

import warnings
from typing import Any

import click

from onnx2cudnn._cli import common


@click.command()
@common.model_options
def report(model: str, shapes: dict[str, tuple[int, ...]], as_json: bool, **options: Any) -> None:
    """Show how MODEL is partitioned, and why each partition ends where it does."""
    from onnx2cudnn._cli import tensors

    warnings.filterwarnings("ignore", "running on the CPU")  # the report says that it predicts
    with common.open_session(model, **options) as session:
        result = session.report(tensors.resolve_shapes(session._model, shapes))
    if as_json:
        common.print_json(result.to_dict())
    else:
        click.echo(result)
