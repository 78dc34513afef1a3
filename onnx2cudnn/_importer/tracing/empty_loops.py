"""The outputs of a loop that never runs, whose types no iteration is there to show."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from onnx2cudnn._importer.model import Block
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.segment import Signature
from onnx2cudnn._ir.types import TensorType
from onnx2cudnn._util.errors import Error, ModelError


def empty_output(body: Block, position: int, live: Mapping[str, Signature]) -> TensorType:
    """No rows of one output of `body`, which would have been called on `live`.

    As in ONNX Runtime, a size that is left open is 0, and so is a shape that nothing tells.
    """
    info = body.declared_outputs[position]
    if info.dtype is not None and info.shape is not None:
        return TensorType(info.dtype, (0, *(n if isinstance(n, int) else 0 for n in info.shape)))
    if row := _traced_type(body, info.name, live):
        return TensorType(row.dtype, (0, *row.shape))
    if info.dtype is None:
        raise ModelError(f"a loop never ran, and its body declares no type for '{info.name}'")
    return TensorType(info.dtype, (0,))


def _traced_type(body: Block, name: str, live: Mapping[str, Signature]) -> TensorType | None:
    """None where the type depends on data, or the body does not suit values it was never fed."""
    tracer = Tracer(ConstantPool())
    with suppress(Error):
        tracer.trace(body, range(len(body.nodes)), live, ())
    row = tracer.scope.get(name, body.constants.get(name))
    return None if row is None or isinstance(row, list) else row.type
