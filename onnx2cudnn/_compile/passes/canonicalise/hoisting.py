"""Moves ops across reshapes and transposes, next to the ops that they can fuse with."""

from __future__ import annotations

import dataclasses
import itertools
import math

from onnx2cudnn._compile.analysis.chains import chain
from onnx2cudnn._compile.analysis.matching import keeps_last_axis, needs_copy
from onnx2cudnn._compile.passes.canonicalise.views import views_behind
from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import is_symbolic, known_factor
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.ops.pointwise import FUNCTIONS
from onnx2cudnn._ir.types import inverse, with_rank

_MOST_VIEWS = 8  # that an op is moved above, each by a level of recursion


def _fusable_source(b: Rewriter, x: Value) -> bool:
    """Whether `x` only rearranges a result that nothing else needs."""
    if not (isinstance(x.op, ops.Reshape | ops.Transpose) and b.is_exclusive(x)):
        return False
    x = views_behind(b, x, _MOST_VIEWS)[-1]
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


def _would_copy(node: Node, view: Value) -> bool:
    """Whether a residual would have to be cut into windows, to meet what `view` puts together."""
    if not _reorders_rows(view) or not isinstance(view.source.op, ops.Reshape):
        return False
    assert isinstance(view.op, ops.Transpose)
    if not any(x is not view and x.shape == view.shape and x.node for x in node.inputs):
        return False
    back = ops.Transpose(inverse(view.op.permutation))
    layout = back.relayout(Layout.dense(view.dtype, view.shape), view.shape)
    return layout.reshaped(view.source.shape, view.source.source.shape) is None


@rule(*FUNCTIONS, "cast", "quantize")
def hoist_pointwise(b: Rewriter, node: Node) -> Value | None:
    """f(view(x), y)  ->  view(f(x, inverse view(y)))"""
    for view in node.inputs:
        if view.shape != node.output.shape or not _fusable_source(b, view):
            continue
        if not _would_copy(node, view):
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
    if op.axes != (x.rank - 1,) or not keeps_last_axis(x):
        return None
    if isinstance(x.source.op, ops.Elementwise) or (b.is_exclusive(x) and _copies_rows(x)):
        moved = dataclasses.replace(op, axes=(x.source.rank - 1,))
        return b.reshape(b.emit(moved, x.source), x.shape)
    return None


@rule("reshape")
def sink_norm(b: Rewriter, node: Node) -> Value | None:
    """windows(norm(x) * g + c)  ->  norm(windows(x)) * g + c, whose kernel does the copying."""
    if not _copies_rows(node.output):
        return None
    moved = node.inputs[0]
    split = moved.source
    affine = chain(split.source if keeps_last_axis(split) else split, _under_affine, _MOST_VIEWS)
    y = affine[-1]
    if not isinstance(y.op, ops.Norm) or y.op.axes != (y.rank - 1,):
        return None
    if not all(map(b.is_exclusive, (moved, split, *affine))):
        return None

    assert y.node and isinstance(moved.op, ops.Transpose)
    lineage, windows = b.lineage, b.view(moved.op, b.reshape(y.source, split.shape))
    b.lineage = y.node.lineage
    result = b.emit(dataclasses.replace(y.op, axes=(moved.rank - 1,)), windows)
    for x, after in itertools.pairwise(reversed(affine)):
        step = after.node
        assert step
        b.lineage = step.lineage
        inputs = (result if each is x else b.reshape(each, (each.size,)) for each in step.inputs)
        result = b.emit(step.op, *inputs)
    b.lineage = lineage
    return b.reshape(result, node.output.shape)


def _reorders_rows(x: Value) -> bool:
    return isinstance(x.op, ops.Transpose) and x.op.permutation[-1] == x.rank - 1


def _copies_rows(reshaped: Value) -> bool:
    return _reorders_rows(reshaped.source) and needs_copy(reshaped)


def _under_affine(y: Value) -> Value | None:
    """What `y` is a pointwise function of, with constants that vary only along the last axis."""
    if not y.node or not isinstance(y.op, ops.Elementwise):
        return None
    others = [
        x
        for x in y.node.inputs
        if not (isinstance(x, Constant) and x.size == math.prod(x.shape[-1:]))
    ]
    return others[0] if len(others) == 1 and others[0].shape == y.shape else None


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


RULES = [hoist_pointwise, hoist_row_op, keep_channels_apart, sink_norm]
