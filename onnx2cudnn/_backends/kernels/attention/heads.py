"""Hands attention's operands to its kernels."""

from __future__ import annotations

from onnx2cudnn._backends.family import NEEDS_EXACT_SIZES, Request
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import NARROW_FLOATS

HEADERS = "attention/heads", "attention/softmax"


def heads_of(source: Source, x: Value) -> str:
    qualifier = "" if x in source.partition.outputs else "const "
    strides = ", ".join(map(source.size, x.layout.strides[:3]))
    return f"Heads<{qualifier}{c_type(x.layout.dtype)}>{{{source.pointer(x)}, {strides}}}"


def masks_of(source: Source, attention: Node) -> list[str]:
    """The mask and its spans, each empty where there is none."""
    return [*(heads_of(source, x) for x in attention.inputs[3:]), "{}", "{}"][:2]


def heads_map(source: Source, x: Value, columns: int, rows: int) -> str:
    """For TMA to move boxes of one head."""
    strides = tuple(stride or 8 for stride in x.layout.strides[2::-1])
    return source.tensor_map(x, TensorMap(x.shape[::-1], strides, (columns, rows, 1, 1)))


def empty_rows_code(op: ops.Attention) -> int:
    """As `EmptyRows` in softmax.cuh numbers it."""
    return (None, "zero").index(op.empty_rows)


def why_not_on_wgmma(request: Request) -> Declined | None:
    node = request.partition.nodes[0]
    assert isinstance(node.op, ops.Attention)
    if not request.effort.specialise:
        return NEEDS_EXACT_SIZES
    if node.output.layout.dtype not in NARROW_FLOATS:
        return Declined("it multiplies only 16-bit floats")
    if not node.op.scale > 0:
        return Declined("the scale is not positive")
    return None
