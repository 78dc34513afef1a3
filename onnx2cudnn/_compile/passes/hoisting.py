"""Moves ops above reshapes and transposes, next to the ops that they can fuse with."""

from __future__ import annotations

import dataclasses
import math

from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import is_symbolic, known_factor
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.ops.pointwise import FUNCTIONS
from onnx2cudnn._ir.types import inverse, with_rank

_MOST_VIEWS = 8  # that an op is moved above, each by a level of recursion


def _fusable_source(b: Rewriter, x: Value) -> bool:
    """Whether `x` only rearranges a result that nothing else needs."""
    if not isinstance(x.op, ops.Reshape | ops.Transpose):
        return False
    for _ in range(_MOST_VIEWS):
        if not isinstance(x.op, ops.Reshape | ops.Transpose) or not b.is_exclusive(x):
            break
        x = x.source
    return x.op is not None and not isinstance(x.op, ops.View | ops.Attention) and b.is_exclusive(x)


def _before_view(b: Rewriter, operand: Value, view: Value) -> Value | None:
    """What `operand` must be to meet the source of `view` as it now meets `view`."""
    if operand.size == 1:
        return b.reshape(operand, ())
    shape = with_rank(operand.shape, view.rank)
    if isinstance(view.op, ops.Transpose):
        return b.transpose(b.reshape(operand, shape), inverse(view.op.permutation))
    old = view.source.shape
    layout = Layout.dense(operand.dtype, shape).reshaped(view.shape, old)
    if layout is None:
        return None
    return b.reshape(
        operand, (n if stride else 1 for n, stride in zip(old, layout.strides, strict=True))
    )


@rule(*FUNCTIONS, "cast", "quantize")
def hoist_pointwise(b: Rewriter, node: Node) -> Value | None:
    """f(view(x), y)  ->  view(f(x, inverse view(y)))"""
    for view in node.inputs:
        if view.shape == node.output.shape and _fusable_source(b, view):
            moved = [_before_view(b, operand, view) for operand in node.inputs]
            if all(moved):
                assert isinstance(view.op, ops.View)
                moved[node.inputs.index(view)] = view.source
                return b.view(view.op, b.emit(node.op, *filter(None, moved)))
    return None


@rule("layernorm", "rmsnorm", "softmax")
def hoist_row_op(b: Rewriter, node: Node) -> Value | None:
    """norm(reshape(x))  ->  reshape(norm(x)), where the reshape leaves the last axis alone."""
    op, x = node.op, node.inputs[0]
    assert isinstance(op, ops.RowOp)
    if isinstance(x.op, ops.Reshape) and isinstance(x.source.op, ops.Elementwise):
        if op.axes == (x.rank - 1,) and x.source.shape[-1:] == x.shape[-1:]:
            moved = dataclasses.replace(op, axes=(x.source.rank - 1,))
            return b.reshape(b.emit(moved, x.source), x.shape)
    return None


@rule("layernorm")
def keep_channels_apart(b: Rewriter, node: Node) -> Value | None:
    """norm(reshape(x, [N, G, -1]))  ->  reshape(norm(reshape(x, [N, G, C / G, H, W])))

    That is a group norm. With channels last, only the second reshape of `x` needs no copy.
    """
    op, view = node.op, node.inputs[0]
    assert isinstance(op, ops.Norm)
    if not isinstance(view.op, ops.Reshape) or view.source.rank < 3 or not op.axes:
        return None
    batch, channels, *spatial = view.source.shape
    rows = math.prod(view.shape[: op.axes[0]])
    groups = known_factor(rows) // known_factor(batch)
    if op.axes != tuple(range(op.axes[0], view.rank)) or rows != batch * groups:
        return None
    if is_symbolic([channels]) or channels % groups or channels == groups:
        return None
    grouped = b.reshape(view.source, (batch, groups, channels // groups, *spatial))
    if grouped is view:
        return None
    moved = dataclasses.replace(op, axes=tuple(range(2, grouped.rank)))
    return b.reshape(b.emit(moved, grouped), view.shape)


@rule("reshape")
def merge_reshapes(b: Rewriter, node: Node) -> Value | None:
    """reshape(reshape(x))  ->  reshape(x), since the shape between may need a copy."""
    inner = node.inputs[0]
    if isinstance(inner.op, ops.Reshape) and b.is_exclusive(inner):
        return b.reshape(inner, node.output.shape)
    return None


RULES = [hoist_pointwise, hoist_row_op, keep_channels_apart, merge_reshapes]
