"""Random ops. Each element is a hash of its position and of a key that is drawn for each run.

A `seed` acts through that key: see `OnnxNode.generator`.
"""

from __future__ import annotations

import math
from typing import Literal

from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.reading.files import element_type
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.scans import accumulate
from onnx2cudnn._ir.types import BOOL, FLOAT64, FLOATS, DType, Shape, compute_dtype, require


def _uniform(b: Tracer, shape: Shape, dtype: DType) -> Value:
    """Numbers in [0, 1), in the type that `dtype` computes in."""
    require(dtype in FLOATS, f"random numbers cannot be of type {dtype}")
    require(all(n >= 0 for n in shape), f"{list(shape)} is not a shape")
    counter = b.random_key()
    for axis in range(len(shape)):
        steps = b.mul(b.positions(shape, axis, counter.dtype), math.prod(shape[axis + 1 :]))
        counter = b.add(counter, steps)
    digits = 53 if dtype == FLOAT64 else 24
    bits = b.apply("shift_right", b.apply("scramble", counter), 64 - digits)
    return b.mul(b.cast(bits, compute_dtype(dtype)), 2.0**-digits)


def _result_type(x: Value, dtype: int | None) -> DType:
    return x.dtype if dtype is None else element_type(dtype)


def _between(b: Tracer, shape: Shape, dtype: DType, low: float, high: float) -> Value:
    return b.cast(b.add(b.mul(_uniform(b, shape, dtype), high - low), low), dtype)


def _normal(b: Tracer, shape: Shape, dtype: DType, mean: float, scale: float) -> Value:
    """By the Box-Muller transform."""
    radius = b.apply("sqrt", b.mul(b.apply("log", b.sub(1, _uniform(b, shape, dtype))), -2))
    direction = b.apply("cos", b.mul(_uniform(b, shape, dtype), 2 * math.pi))
    return b.cast(b.add(b.mul(b.mul(radius, direction), scale), mean), dtype)


@lowers("RandomUniform")
def random_uniform(
    b: Tracer,
    *,
    shape: Ints,
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    return _between(b, shape, element_type(dtype), low, high)


@lowers("RandomUniformLike")
def random_uniform_like(
    b: Tracer,
    x: Value,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    return _between(b, x.shape, _result_type(x, dtype), low, high)


@lowers("RandomNormal")
def random_normal(
    b: Tracer,
    *,
    shape: Ints,
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _normal(b, shape, element_type(dtype), mean, scale)


@lowers("RandomNormalLike")
def random_normal_like(
    b: Tracer,
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _normal(b, x.shape, _result_type(x, dtype), mean, scale)


@lowers("Bernoulli")
def bernoulli(b: Tracer, x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    return b.cast(
        b.apply("less", _uniform(b, x.shape, x.dtype), b.widen(x)), _result_type(x, dtype)
    )


@lowers("Multinomial")
def multinomial(
    b: Tracer,
    x: Value,
    *,
    dtype: Literal[6, 7] = 6,
    sample_size: int = 1,
    seed: float | None = None,
) -> Value:
    """A draw's class is the number of running totals that it has reached."""
    require(x.rank == 2 and x.shape[1], f"{x.type} must be a matrix of log-probabilities")
    (batch, classes), weights = x.shape, b.emit(ops.Softmax((1,)), b.cast(x, FLOAT64))
    totals = b.unsqueeze(accumulate(b, "add", weights, 1), 1)
    bounds, whole = b.split(totals, 2, (classes - 1, 1))
    draws = b.mul(_uniform(b, (batch, sample_size, 1), FLOAT64), whole)
    reached = b.cast(b.apply("less_equal", bounds, draws), element_type(dtype))
    return b.squeeze(b.reduce("sum", reached, [2]), 2)


@lowers("Dropout", since=10)
def dropout(
    b: Tracer, x: Value, ratio: float = 0.5, training_mode: int = 0, *, seed: int | None = None
) -> tuple[Value, Value]:
    if not (training_mode and ratio):
        return x, b.full(x.shape, True, BOOL)
    require(0 <= ratio < 1, f"ratio is {ratio}, and must be at least 0 and below 1")
    kept = b.apply("less_equal", ratio, _uniform(b, x.shape, x.dtype))
    return b.where(kept, b.cast(b.mul(b.widen(x), 1 / (1 - ratio)), x.dtype), 0), kept


@lowers("Dropout")
def dropout_with_float_mask(b: Tracer, x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, b.full(x.shape, 1, x.dtype)
