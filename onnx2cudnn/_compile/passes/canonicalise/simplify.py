"""Algebraic simplifications: identities, and ops that undo each other or merge."""

from __future__ import annotations

import itertools
import math

from onnx2cudnn._compile.analysis.matching import either_order, equal_orders, operands, scaled
from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, is_filled_with, scalar
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.ops.pointwise import FUNCTIONS
from onnx2cudnn._ir.types import BOOL, Array, Shape, broadcast, with_axis

_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "mul": 1, "div": 1, "and": True}


@rule(*_NEUTRAL)
def drop_neutral_operand(b: Rewriter, node: Node) -> Value | None:
    """x + 0, x * 1 and the like  ->  x"""
    name, y = node.op.name, node.output
    if name == "and" and y.dtype != BOOL:
        return None
    for x, other in equal_orders(node):
        # A bias of zeros stays, since cuDNN's quickest fused convolutions need a bias.
        is_bias = name == "add" and isinstance(x.op, ops.Conv)
        if not is_bias and is_filled_with(other, _NEUTRAL[name]):
            return b.expand(x, y.shape)
    return None


def _compact_shape(array: Array) -> Shape:
    """The shape that is left when each axis along which nothing changes is cut to size 1."""
    bits = f"u{array.itemsize}"
    for axis in range(array.ndim):
        first = array.take([0], axis)
        # Bits are compared, since 0.0 and -0.0 are equal as numbers.
        if array.shape[axis] > 1 and (array.view(bits) == first.view(bits)).all():
            array = first
    return tuple(array.shape)


@rule(*FUNCTIONS, "cast")
def broadcast_last(b: Rewriter, node: Node) -> Value | None:
    """f(expand(x))  ->  expand(f(x)), which keeps masks as small as what they say."""
    y, inputs = node.output, [x.source if isinstance(x.op, ops.Expand) else x for x in node.inputs]
    if broadcast((), *(x.shape for x in inputs if not isinstance(x, Constant))) != y.shape:
        for i, x in enumerate(inputs):
            if not isinstance(x, Constant) or x.size <= 1 or x.is_vast:
                continue
            if x.fact(_compact_shape) != x.shape:
                inputs[i] = b.emit(
                    ops.Slice((0,) * x.rank, (1,) * x.rank, x.fact(_compact_shape)), x
                )
    return None if tuple(inputs) == node.inputs else b.expand(b.emit(node.op, *inputs), y.shape)


@rule("where")
def known_choice(b: Rewriter, node: Node) -> Value | None:
    """where(true, x, y)  ->  x"""
    condition, x, y = node.inputs
    for always, chosen in ((True, x), (False, y)):
        if is_filled_with(condition, always):
            return b.expand(chosen, node.output.shape)
    return None


@rule("max")
def relu(b: Rewriter, node: Node) -> Value | None:
    """max(x, 0)  ->  relu(x)"""
    for x, zero in either_order(node.output, "max"):
        if scalar(zero) == 0 and x.shape == node.output.shape:
            return b.apply("relu", x)
    return None


@rule("mul", "div")
def mean(b: Rewriter, node: Node) -> Value | None:
    """sum(x) / n  ->  mean(x)"""
    if (found := scaled(node.output)) and operands(total := found[0], "reduce_sum"):
        assert isinstance(total.op, ops.Reduce)
        length = total.op.length(total.source.shape)
        if not is_symbolic([length]) and math.isclose(found[1] * length, 1, rel_tol=1e-7):
            b.absorb(total)
            return b.reduce("mean", total.source, total.op.axes)
    return None


def _run_along(x: Value, axis: int) -> tuple[Value, int] | None:
    """The tensor of which `x` takes a run along `axis` alone, and where that starts."""
    if not isinstance(x.op, ops.Slice) or set(x.op.steps) != {1}:
        return None
    is_run = x.shape == with_axis(x.source.shape, axis, x.shape[axis])
    is_run &= not is_symbolic((*x.op.starts, x.shape[axis], x.source.shape[axis]))
    return (x.source, x.op.starts[axis]) if is_run else None


@rule("concat")
def rejoin_slices(b: Rewriter, node: Node) -> Value | None:
    """concat(x[:n], x[n:], y)  ->  concat(x, y)"""
    assert isinstance(node.op, ops.Concat)
    axis, pieces = node.op.axis, node.inputs
    for i, (left, right) in enumerate(itertools.pairwise(pieces)):
        if run := _run_along(left, axis):
            x, start = run
            if _run_along(right, axis) == (x, start + left.shape[axis]):
                both = b.narrow(x, axis, start, left.shape[axis] + right.shape[axis])
                return b.concat([*pieces[:i], both, *pieces[i + 2 :]], axis)
    return None


RULES = [drop_neutral_operand, broadcast_last, known_choice, relu, mean, rejoin_slices]
