"""Keeps out of fused attention the NaN and infinity that a graph's Where would have hidden.

A graph may replace a score, but fused kernels add a mask to it, and nothing added cures a NaN.
Tensors here are `[batch, heads, length, width]`.
"""

from __future__ import annotations

import math

from onnx2cudnn._compile.analysis.chains import chain
from onnx2cudnn._compile.analysis.matching import sole_variable
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.caches import is_cache
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import with_axis

_MOST_STEPS = 3  # of bias and scale after a projection


def _under_bias_or_scale(y: Value) -> Value | None:
    node = y.root.node
    return sole_variable(node) if node and node.op.name in ("add", "mul", "div", "keep") else None


def projection_input(y: Value) -> Value | None:
    """The input of the linear layer that gives `y`, looking through views, bias and scale."""
    node = chain(y, _under_bias_or_scale, _MOST_STEPS)[-1].root.node
    x = sole_variable(node) if node and isinstance(node.op, ops.MatMul | ops.Conv) else None
    return x and x.root


def is_ordinary(x: Value, depth: int = _MOST_STEPS + 3) -> bool:
    """Whether `x` is a projection, perhaps rotated, or a cache of such."""
    if is_cache(x.root) or projection_input(x):
        return True
    if not (depth and (node := x.root.node)):
        return False
    if isinstance(node.op, ops.Concat | ops.Append):  # a cache that is fed is as its new rows are
        return is_ordinary(node.inputs[1], depth - 1)
    if node.op.name == "add":
        return all(is_ordinary(term, depth - 1) for term in node.inputs)
    if node.op.name == "mul":  # by a table of sines, or by a norm's gain
        factors = [operand for operand in node.inputs if operand.size == node.output.size]
        return any(is_ordinary(factor, depth - 1) for factor in factors)
    return isinstance(node.op, ops.Norm)


def values_share_faults(q: Value, k: Value, v: Value) -> bool:
    """Whether all three project one input. A NaN there is in the values, which no mask hides."""
    source = projection_input(v)
    return source is not None and projection_input(q) is projection_input(k) is source


def shielded(b: Builder, q: Value, k: Value, visible: Value, largest: float) -> tuple[Value, Value]:
    """Queries and keys whose scores are finite wherever `visible`, which broadcasts, is false.

    They will be stored in a type whose numbers go up to `largest`.
    """
    q = b.where(b.reduce("max", visible, [3]), q, 0)
    if visible.shape[2] == 1 and visible.shape[1] <= k.shape[1]:
        return q, b.where(b.move_axis(visible, 2, 3), k, 0)
    # Some queries may see a key that others do not. Its fault moves into the queries that do.
    sound = b.apply("less_equal", b.apply("abs", k), largest)
    faulty = b.move_axis(b.apply("not", b.reduce("min", sound, [3])), 2, 3)
    spoilt = b.reduce("max", b.apply("and", visible, for_each_head(b, faulty, q)), [3])
    return b.where(spoilt, math.nan, q), b.where(sound, k, 0)


def with_spoilt_rows_zeroed(b: Builder, y: Value, v: Value) -> Value:
    """Attention's result `y`, where the graph zeroes NaN weights. The values' own NaN stays."""
    sound = b.reduce("min", b.apply("less", b.apply("abs", v), math.inf), [2])
    return b.where(b.apply("and", b.apply("isnan", y), for_each_head(b, sound, y)), 0, y)


def for_each_head(b: Builder, x: Value, like: Value) -> Value:
    """Repeats the heads of `x`, which groups of queries share."""
    batch, shared, *rest = x.shape
    repeated = b.expand(b.unsqueeze(x, 2), (batch, shared, like.shape[1] // shared, *rest))
    return b.reshape(repeated, with_axis(x.shape, 1, like.shape[1]))
