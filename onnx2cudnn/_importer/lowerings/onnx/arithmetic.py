"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.reading.files import element_type
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import scalar
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import (
    BOOL,
    FLOAT8_E8M0,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INTEGERS,
    SMALL_FLOATS,
    DType,
    extremes,
)

_UNARY = {
    op_type: op_type.lower()
    for op_type in (
        "Abs Neg Sign Exp Log Sqrt Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh "
        "Atanh Expm1 Log1p Floor Ceil Round Not IsNaN Relu Sigmoid Softplus"
    ).split()
} | {"BitwiseNot": "not"}
_BINARY = {op_type: op_type.lower() for op_type in "Add Sub Mul Div And Or Xor Equal Less".split()}
_BINARY |= {
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "LessOrEqual": "less_equal",
}
_VARIADIC = {"Sum": "add", "Min": "min", "Max": "max"}


def _unary(function: str) -> Callable[..., Value]:
    def lower(b: Tracer, x: Value) -> Value:
        if function == "erf" and x.dtype in INTEGERS:
            return b.cast(b.apply(function, b.cast(x, FLOAT32)), x.dtype)
        return b.apply(function, x)

    return lower


def _chained(function: str) -> Callable[..., Value]:
    def lower(b: Tracer, first: Value, *others: Value) -> Value:
        return functools.reduce(functools.partial(b.apply, function), others, first)

    return lower


for _op_type, _function in _UNARY.items():
    lowers(_op_type)(_unary(_function))
for _op_type, _function in (_BINARY | _VARIADIC).items():
    lowers(_op_type)(_chained(_function))


@lowers("Greater")
def greater(b: Tracer, x: Value, y: Value) -> Value:
    return b.apply("less", y, x)


@lowers("GreaterOrEqual")
def greater_or_equal(b: Tracer, x: Value, y: Value) -> Value:
    return b.apply("less_equal", y, x)


@lowers("Mean")
def mean(b: Tracer, first: Value, *others: Value) -> Value:
    return b.div(functools.reduce(b.add, others, first), 1 + len(others))


@lowers("Reciprocal")
def reciprocal(b: Tracer, x: Value) -> Value:
    return b.div(1, x)


@lowers("Pow")
def power(b: Tracer, x: Value, y: Value) -> Value:
    exponent = scalar(y) if y.rank <= x.rank else None
    if exponent == 1:
        return x
    if exponent in (2, 3):
        return b.mul(x, x) if exponent == 2 else b.mul(b.mul(x, x), x)
    if exponent in (0.5, -0.5) and x.dtype in FLOATS:
        return b.apply("sqrt", x) if exponent > 0 else b.div(1, b.apply("sqrt", x))
    if x.dtype in INTEGERS and y.dtype in FLOATS:
        return b.cast(b.apply("pow", b.cast(x, FLOAT64), b.cast(y, FLOAT64)), x.dtype)
    base = x if x.dtype == y.dtype else b.widen(x)  # 16 bits would round the exponent
    return b.cast(b.apply("pow", base, b.cast(y, base.dtype)), x.dtype)


@lowers("Mod")
def modulo(b: Tracer, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return b.apply("fmod" if fmod else "mod", x, y)


@lowers("BitShift")
def bit_shift(b: Tracer, x: Value, y: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return b.apply(f"shift_{direction.lower()}", x, y)


@lowers("IsInf")
def is_inf(b: Tracer, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = b.widen(x) if x.dtype in SMALL_FLOATS else x
    if detect_negative and detect_positive:
        return b.apply("equal", b.apply("abs", x), math.inf)
    if detect_negative or detect_positive:
        return b.apply("equal", x, math.inf if detect_positive else -math.inf)
    return b.full(x.shape, False, BOOL)


@lowers("Where")
def where(b: Tracer, condition: Value, x: Value, y: Value) -> Value:
    return b.where(condition, x, y)


RoundMode: TypeAlias = Literal["up", "down", "nearest"]


def converted(b: Tracer, x: Value, dtype: DType, saturate: int, round_mode: RoundMode) -> Value:
    """`saturate` concerns floats of 8 bits, and `round_mode` the one that is a power of two."""
    if dtype not in SMALL_FLOATS or x.dtype == dtype:
        return b.cast(x, dtype)
    x = b.cast(x, FLOAT32)
    if dtype == FLOAT8_E8M0:
        return b.cast(_power_of_two(b, x, saturate, round_mode), dtype)
    return b.emit(ops.Quantize(dtype), x, b.constant(1, FLOAT32)) if saturate else b.cast(x, dtype)


def _power_of_two(b: Tracer, x: Value, saturate: int, round_mode: RoundMode) -> Value:
    least, most = extremes(FLOAT8_E8M0)
    size = b.apply("abs", x)
    bits = b.emit(ops.BitCast(FLOAT32, INT32), b.apply("min", size, most) if saturate else size)
    carry = {"up": (1 << 23) - 1, "down": 0, "nearest": 1 << 22}[round_mode]
    power = b.emit(ops.BitCast(INT32, FLOAT32), b.apply("and", b.add(bits, carry), 0xFF << 23))
    power = b.where(b.apply("less_equal", size, least), least, b.apply("max", power, least))
    fits = b.apply("and", b.apply("equal", x, x), b.apply("less_equal", power, most))
    return b.where(fits, power, math.nan)


@lowers("Cast")
def cast(b: Tracer, x: Value, *, to: int, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    return converted(b, x, element_type(to), saturate, round_mode)


@lowers("BitCast")
def bit_cast(b: Tracer, x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    return x if dtype == x.dtype else b.emit(ops.BitCast(x.dtype, dtype), x)


@lowers("CastLike")
def cast_like(
    b: Tracer, x: Value, like: Value, *, saturate: int = 1, round_mode: RoundMode = "up"
) -> Value:
    return converted(b, x, like.dtype, saturate, round_mode)
