"""Interval arithmetic: the bounds that an op gives its result. NaN lies outside all of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.types import FLOATS, Array, extremes, widened

# A larger constant is a weight or a table, and is not worth evaluating for its bounds.
_LARGEST_EXAMINED = 1 << 22


class Bounds(NamedTuple):
    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def least(self) -> float:
        """The smallest magnitude."""
        return max(self.low, -self.high, 0)


UNBOUNDED = Bounds(-math.inf, math.inf)
_POSITIVE, _UNIT, _SIGNED_UNIT = Bounds(0, math.inf), Bounds(0, 1), Bounds(-1, 1)


def constant_bounds(x: Constant) -> Bounds:
    return x.fact(_extent) if 0 < x.size <= _LARGEST_EXAMINED else UNBOUNDED


def _extent(array: Array) -> Bounds:
    array = widened(array)
    return _spanning(float(array.min()), float(array.max()))


def _spanning(*ends: float) -> Bounds:
    return UNBOUNDED if any(map(math.isnan, ends)) else Bounds(min(ends), max(ends))


def _hull(*operands: Bounds) -> Bounds:
    return Bounds(min(x.low for x in operands), max(x.high for x in operands))


def _times(x: Bounds, y: Bounds) -> Bounds:
    return _spanning(*(a * b if a and b else 0 for a in x for b in y))


def _over(x: Bounds, y: Bounds) -> Bounds:
    return _times(x, Bounds(1 / y.high, 1 / y.low)) if y.least else UNBOUNDED


def _exp(x: Bounds) -> Bounds:
    with np.errstate(over="ignore"):
        return Bounds(*np.exp(x).tolist())


_FIXED = (
    dict.fromkeys(("sigmoid", "softmax"), _UNIT)
    | dict.fromkeys(("tanh", "erf", "sin", "cos", "sign"), _SIGNED_UNIT)
    | dict.fromkeys(("asin", "acos", "atan"), Bounds(-math.pi, math.pi))
    | {"softplus": _POSITIVE}
)
_FROM_OPERANDS: dict[str, Callable[..., Bounds]] = {
    "add": lambda x, y: _spanning(x.low + y.low, x.high + y.high),
    "sub": lambda x, y: _spanning(x.low - y.high, x.high - y.low),
    "mul": _times,
    "div": _over,
    "min": lambda x, y: Bounds(min(x.low, y.low), min(x.high, y.high)),
    "max": lambda x, y: Bounds(max(x.low, y.low), max(x.high, y.high)),
    "neg": lambda x: Bounds(-x.high, -x.low),
    "abs": lambda x: Bounds(x.least, x.peak),
    "relu": lambda x: Bounds(max(x.low, 0), max(x.high, 0)),
    "sqrt": lambda x: Bounds(math.sqrt(max(x.low, 0)), math.sqrt(max(x.high, 0))),
    "exp": _exp,
    "where": lambda _, x, y: _hull(x, y),
    "gather": lambda x, _: x,
    **dict.fromkeys(("average_pool", "unfold"), lambda x: _hull(x, Bounds(0, 0))),
    **dict.fromkeys(
        ("concat", "pad", "copy", "max_pool", "reduce_mean", "reduce_min", "reduce_max"), _hull
    ),
}


def result_bounds(node: Node, operands: Sequence[Bounds]) -> Bounds:
    op, x, y = node.op, node.inputs[0], node.output
    if y.dtype not in FLOATS:
        return UNBOUNDED
    if op.name == "mul" and x is node.inputs[1]:
        size = Bounds(operands[0].least, operands[0].peak)
        return _times(size, size)
    if rule := _FROM_OPERANDS.get(op.name):
        return rule(*operands)
    if isinstance(op, ops.Cast):
        return operands[0] if x.dtype in FLOATS else Bounds(*map(float, extremes(x.dtype)))
    if isinstance(op, ops.RowOp) and not is_symbolic([length := op.length(x.shape)]):
        if isinstance(op, ops.Norm):
            return Bounds(-math.sqrt(length), math.sqrt(length))
        if op.name == "reduce_sum":
            return _times(operands[0], Bounds(length, length))
    return _FIXED.get(op.name, UNBOUNDED)
