"""Views between a tensor and the `[batch, length, ...]` form that packing works on."""

from __future__ import annotations

from onnx2cudnn._compile.analysis.tokens import Tokens
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import Shape, inverse, with_rank


def by_token(b: Builder, x: Value, shape: Shape, tokens: Tokens) -> Value:
    """`x`, which broadcasts to `shape`, with its rows and positions first.

    An axis along which it is only repeated has size 1.
    """
    split, axes = tokens.split(shape)
    if split != shape:
        return b.transpose(b.reshape(b.expand(x, shape), split), _order(split, axes))
    if isinstance(x, Constant) and x.recipe and isinstance(x.recipe[0], ops.Expand):
        (x,) = x.recipe[1]
    x = x.source if isinstance(x.op, ops.Expand) else x
    return b.transpose(b.reshape(x, with_rank(x.shape, len(shape))), _order(split, axes))


def in_place(b: Builder, x: Value, shape: Shape, tokens: Tokens) -> Value:
    """The way back from `by_token`, to a tensor that broadcasts to `shape`."""
    split, axes = tokens.split(shape)
    x = b.reshape(x, (*x.shape, *[1] * (len(split) - x.rank)))
    x = b.transpose(x, inverse(_order(split, axes)))
    return x if split == shape else b.reshape(b.expand(x, split), shape)


def _order(shape: Shape, axes: tuple[int, int]) -> Shape:
    return (*axes, *(axis for axis in range(len(shape)) if axis not in axes))
