"""Reductions, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT64, FLOATS, Shape


def lp_norm(b: Tracer, x: Value, axes: Shape, p: int) -> Value:
    if p == 1:
        return b.reduce("sum", b.apply("abs", x), axes)
    wide = floating(b, x)
    if p == 2:
        return b.cast(b.apply("sqrt", b.reduce("sum", b.mul(wide, wide), axes)), x.dtype)
    total = b.reduce("sum", b.apply("pow", b.apply("abs", wide), p), axes)
    return b.cast(b.apply("pow", total, 1 / p), x.dtype)


def floating(b: Tracer, x: Value) -> Value:
    return b.widen(x) if x.dtype in FLOATS else b.cast(x, FLOAT64)


def _log_sum(b: Tracer, x: Value, axes: Shape) -> Value:
    return b.cast(b.apply("log", b.reduce("sum", floating(b, x), axes)), x.dtype)


def _log_sum_exp(b: Tracer, x: Value, axes: Shape) -> Value:
    wide = floating(b, x)
    peak = b.reduce("max", wide, axes)
    shift = b.where(b.apply("less", b.apply("abs", peak), math.inf), peak, 0)
    return b.cast(b.add(_log_sum(b, b.apply("exp", b.sub(wide, shift)), axes), shift), x.dtype)


_REDUCTIONS: dict[str, Callable[[Tracer, Value, Shape], Value]] = {
    "ReduceSum": lambda b, x, axes: b.reduce("sum", x, axes),
    "ReduceMean": lambda b, x, axes: b.reduce("mean", x, axes),
    "ReduceProd": lambda b, x, axes: b.reduce("prod", x, axes),
    "ReduceMin": lambda b, x, axes: b.reduce("min", x, axes),
    "ReduceMax": lambda b, x, axes: b.reduce("max", x, axes),
    "ReduceSumSquare": lambda b, x, axes: b.reduce("sum", b.mul(x, x), axes),
    "ReduceL1": lambda b, x, axes: lp_norm(b, x, axes, 1),
    "ReduceL2": lambda b, x, axes: lp_norm(b, x, axes, 2),
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduction(combine: Callable[[Tracer, Value, Shape], Value]) -> Callable[..., Value]:
    def lower(
        b: Tracer, x: Value, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        axes = tuple(map(x.axis, axes) if axes or noop_with_empty_axes else range(x.rank))
        y = combine(b, x, axes)
        return y if keepdims else b.squeeze(y, *axes)

    return lower


for _op_type, _combine in _REDUCTIONS.items():
    lowers(_op_type)(_reduction(_combine))


def position_of(
    b: Tracer, extreme: Literal["min", "max"], x: Value, axis: int, last: bool = False
) -> Value:
    """Where along `axis` the extreme is. NaN counts as the extreme."""
    hit = b.apply("equal", x, b.reduce(extreme, x, [axis]))
    if x.dtype in FLOATS:
        hit = b.apply("or", hit, b.apply("isnan", x))
    candidates = b.where(hit, b.positions(x.shape, axis), -1 if last else x.shape[axis])
    return b.reduce("max" if last else "min", candidates, [axis])


def _arg(extreme: Literal["min", "max"]) -> Callable[..., Value]:
    def lower(
        b: Tracer, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        y = position_of(b, extreme, x, x.axis(axis), bool(select_last_index))
        return y if keepdims else b.squeeze(y, x.axis(axis))

    return lower


lowers("ArgMin")(_arg("min"))
lowers("ArgMax")(_arg("max"))


@lowers("Softmax", since=13)
def softmax(b: Tracer, x: Value, *, axis: int = -1) -> Value:
    return b.emit(ops.Softmax((x.axis(axis),)), x)


@lowers("LogSoftmax", since=13)
def log_softmax(b: Tracer, x: Value, *, axis: int = -1) -> Value:
    shifted = b.sub(b.widen(x), b.reduce("max", b.widen(x), [axis]))
    # The peak's term is 1, and would round away the others where they are small.
    peak = b.apply("equal", shifted, 0)
    others = b.reduce("sum", b.where(peak, 0, b.apply("exp", shifted)), [axis])
    ties = b.sub(b.reduce("sum", b.cast(peak, shifted.dtype), [axis]), 1)
    return b.cast(b.sub(shifted, b.apply("log1p", b.add(others, ties))), x.dtype)


@lowers("Hardmax", since=13)
def hardmax(b: Tracer, x: Value, *, axis: int = -1) -> Value:
    axis = x.axis(axis)
    return b.cast(
        b.apply("equal", b.positions(x.shape, axis), position_of(b, "max", x, axis)), x.dtype
    )


def _over_trailing_axes(lower_last_axis: Callable[..., Value]) -> Callable[..., Value]:
    """Before opset 13, all the axes from `axis` on form one row."""

    def lower(b: Tracer, x: Value, *, axis: int = 1) -> Value:
        if x.axis(axis) == x.rank - 1:
            return lower_last_axis(b, x)
        return b.reshape(lower_last_axis(b, b.flatten(x, x.axis(axis))), x.shape)

    return lower


lowers("Softmax")(_over_trailing_axes(softmax))
lowers("LogSoftmax")(_over_trailing_axes(log_softmax))
lowers("Hardmax")(_over_trailing_axes(hardmax))
