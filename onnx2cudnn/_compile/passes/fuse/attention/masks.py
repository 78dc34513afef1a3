"""Restates the mask that a graph adds to its scores as one that cuDNN takes."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import numpy as np

from onnx2cudnn._compile.analysis.bounds import UNBOUNDED, Bounds, result_bounds
from onnx2cudnn._compile.analysis.matching import keeps_last_axis
from onnx2cudnn._compile.passes.fuse.attention.scores import SWALLOWING
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, magnitude
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT32, FLOATS, NARROW_FLOATS, Array, largest_finite, widened

# How a graph finds the rows that see no key, in order to zero them.
Guard: TypeAlias = Literal["isnan", "mask"] | None

_HUGE = 2.0**27  # from which adjacent floats are so far apart that the lower has no weight
_LARGEST_EXPONENT = 100  # of an entry, which leaves it far above `Attention.HIDDEN`
_MOST_STEPS = 16  # back from a mask, in search of its bounds


def prepared_mask(b: Rewriter, mask: Value, guard: Guard) -> Value:
    """A mask that gives the same weights, and whose huge entries are powers of two.

    cuDNN computes exp2(score * log2(e) - max * log2(e)) with one rounding, and at such sizes only
    a power of two makes that cancel. Of a row's huge entries, only those that equal its maximum
    have any weight. They still swallow their scores, as in the graph, and the others are hidden.

    A row with no finite maximum becomes NaN, or is wholly hidden where the graph zeroes it.
    """
    if keeps_last_axis(mask) and isinstance(mask.source.op, ops.Elementwise):
        # This goes into the kernel that makes the mask.
        return b.reshape(prepared_mask(b, mask.source, guard), mask.shape)
    hidden = ops.Attention.HIDDEN
    # Every op below follows from this one, so that all are its epilogue.
    peak = b.emit(ops.RowMax((mask.rank - 1,)), mask)
    size = b.apply("abs", peak)
    exponent = b.apply("round", b.mul(b.apply("log", size), 1 / math.log(2)))
    level = b.apply("neg", b.apply("pow", 2, b.apply("min", exponent, _LARGEST_EXPONENT)))
    level = b.where(
        b.apply("less", size, math.inf), level, hidden if guard == "isnan" else math.nan
    )
    if guard == "mask":
        level = b.where(b.apply("equal", peak, -math.inf), hidden, level)
    is_ordinary = b.apply("less", -_HUGE, b.apply("min", mask, b.apply("neg", peak)))
    return b.where(is_ordinary, mask, b.where(b.apply("less", mask, peak), hidden, level))


def is_finite_mask(mask: Value) -> bool:
    """Whether `mask` is sure to hold neither an infinity nor NaN."""
    known: dict[Value, Bounds] = {}

    def is_finite(x: Value, depth: int) -> bool:
        if x in known or x.dtype not in FLOATS:
            return True
        if isinstance(x, Constant):
            bounds = Bounds(-x.fact(magnitude), x.fact(magnitude))
        elif not (depth and x.node and all(is_finite(y, depth - 1) for y in x.node.inputs)):
            return False
        else:
            operands = [known.get(y, UNBOUNDED) for y in x.node.inputs]
            bounds = operands[0] if isinstance(x.op, ops.View) else result_bounds(x.node, operands)
        if bounds.peak <= largest_finite(x.dtype):
            known[x] = bounds
        return x in known

    return is_finite(mask, _MOST_STEPS)


def only_hides(mask: Value, depth: int = _MOST_STEPS) -> bool:
    """Whether `mask` is sure to hold neither NaN nor +inf, which would spoil a whole row."""
    if isinstance(mask, Constant):
        return mask.fact(_is_below_infinity)
    if depth and mask.node and isinstance(mask.op, ops.View):
        return only_hides(mask.source, depth - 1)
    if depth and mask.node and mask.node.op.name == "where":
        return all(only_hides(x, depth // 2) for x in mask.node.inputs[1:])
    if depth and mask.node and mask.node.op.name == "add":  # as of a bias and a mask
        return all(only_hides(x, depth // 2) for x in mask.node.inputs)
    if depth and isinstance(mask.op, ops.Cast) and mask.source.dtype in NARROW_FLOATS:
        return mask.dtype == FLOAT32 and only_hides(mask.source, depth - 1)
    return is_finite_mask(mask)


def _is_below_infinity(array: Array) -> bool:
    return bool((widened(array) < math.inf).all())


def is_causal_mask(mask: Array) -> bool:
    seen = np.tri(*mask.shape[2:], dtype=np.bool_)
    return bool(np.where(seen, mask == 0, mask <= SWALLOWING).all())
