"""Convolutions and matrix products: which kind a node is, and the layouts that it can address.

The layout pass gives operands only these layouts, and every backend relies on that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import Shape, with_rank

PRODUCTS = (ops.Conv, ops.ConvTranspose, ops.MatMul)
# The ops that run on tensor cores. Their tensors all have one storage type.
TENSOR_CORE_OPS = (*PRODUCTS, ops.Attention, ops.Recurrent)
# A product in 8 bits needs multiples of so many channels in and out.
CODE_TERMS, CODE_COLUMNS = 16, 8


def tensor_core_operands(node: Node) -> Sequence[Value]:
    """The operands that tensor cores multiply: all but attention's mask and its key spans."""
    if not isinstance(node.op, TENSOR_CORE_OPS):
        return ()
    return node.inputs[:3] if isinstance(node.op, ops.Attention) else node.inputs


def is_8_bit(node: Node) -> bool:
    return isinstance(node.op, PRODUCTS) and node.inputs[0].dtype.itemsize == 1


def channel_axis(node: Node) -> int:
    """Of a product's result, and of its first operand."""
    return node.output.rank - 1 if isinstance(node.op, ops.MatMul) else 1


def channels_from_end(node: Node) -> int:
    """`channel_axis` as a negative number, which also holds where broadcasting adds axes."""
    return channel_axis(node) - node.output.rank


def is_depthwise(node: Node) -> bool:
    return (
        isinstance(node.op, ops.Conv)
        and 1 < node.op.groups == node.inputs[0].shape[1] == node.output.shape[1]
    )


def matrix_strides(value: Value, rows_include_batch: bool) -> Shape | None:
    """The batch, row and column strides of `value` as a stack of matrices that BLAS can read."""
    *batch, rows, columns = with_rank(value.shape, 2)
    count = math.prod(batch)
    shape = (1, count * rows, columns) if rows_include_batch else (count, rows, columns)
    layout = value.layout.reshaped(value.shape, shape)
    if layout is None or min(layout.strides) < 0:
        return None
    stack, down, across = layout.strides
    if (across == 1 or columns == 1) and (down >= columns or shape[1] == 1):
        return stack, down or columns, 1
    if (down == 1 or shape[1] == 1) and across >= shape[1]:
        return stack, 1, across
    return None


def takes_pitched(node: Node, layout: Layout, shape: Shape) -> bool:
    """Whether `node` is a convolution that can address a slice of a wider tensor's channels."""
    op, size = node.op, layout.dtype.itemsize
    if not isinstance(op, ops.Conv) or op.groups > 1 or op.window.rank > 3 or is_8_bit(node):
        return False
    if size > 4 or len(shape) < 3 or is_symbolic((shape[1], layout.offset)):
        return False
    pitch = layout.pitch(shape, 1) or 1
    return layout.alignment >= 16 and pitch * size % 16 == shape[1] * size % 16 == 0
