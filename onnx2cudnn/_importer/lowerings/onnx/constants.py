"""Ops whose results are known from attributes and shapes alone."""

from __future__ import annotations

import math

from onnx2cudnn._importer.lowerings.registry import Dims, Floats, Ints, Scalar, lowers
from onnx2cudnn._importer.reading.files import element_type
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import equal, is_symbolic
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.tables import progression
from onnx2cudnn._ir.types import FLOAT32, INT64, INTEGERS, NARROW_FLOATS, TensorType, require


@lowers("Constant")
def constant(
    b: Tracer,
    *,
    value: Constant | None = None,
    sparse_value: Constant | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    numbers = [
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
        (value_int, INT64),
        (value_ints, INT64),
    ]
    given = [x for x in (value, sparse_value) if x is not None]
    given += [b.constant(data, dtype) for data, dtype in numbers if data is not None]
    require(len(given) == 1, "a Constant needs exactly one value")
    return given[0]


@lowers("ConstantOfShape")
def constant_of_shape(b: Tracer, shape: Dims, *, value: Constant | None = None) -> Value:
    return b.expand(b.constant(0, FLOAT32) if value is None else b.reshape(value, ()), shape)


@lowers("Shape")
def shape_of(b: Tracer, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.literal(x.shape[start:end], INT64)


@lowers("Size")
def size_of(b: Tracer, x: Value) -> Value:
    return b.literal(x.size, INT64)


@lowers("Range")
def arange(b: Tracer, start: Scalar, limit: Scalar, delta: Scalar, *, stash_type: int = 1) -> Value:
    dtype, numbers = start.dtype, [start.value, limit.value, delta.value]
    whole = dtype in INTEGERS
    if is_symbolic(numbers) and all(type(n) is not float or n.is_integer() for n in numbers):
        whole, numbers = True, [int(n) if type(n) is float else n for n in numbers]
    first, last, step = numbers
    require(not equal(step, 0), "delta is zero")
    count = max(0, -((first - last) // step) if whole else math.ceil((last - first) / step))
    limits.check_table(count)
    exact = element_type(stash_type) if dtype in NARROW_FLOATS else dtype
    return b.table(TensorType(dtype, (count,)), progression, first, step, count, exact)


@lowers("EyeLike")
def eye_like(b: Tracer, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require(x.rank == 2, "the input must be a matrix")
    diagonal = b.apply("equal", b.add(b.positions(x.shape, 0), k), b.positions(x.shape, 1))
    return b.cast(diagonal, element_type(dtype) if dtype else x.dtype)
