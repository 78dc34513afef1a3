"""Element types and tensor types."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from onnx2cudnn._ir.dims import equal
from onnx2cudnn._util.errors import ModelError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

NARROW_FLOATS = frozenset({FLOAT16, BFLOAT16})
FLOATS = NARROW_FLOATS | {FLOAT32, FLOAT64}
INTEGERS = frozenset(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8))
FLOAT8_E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
FLOAT8S = frozenset(
    map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))
)  # of tensor cores
# Each takes a byte. They are stored, moved and cast, and take no arithmetic.
SMALL_FLOATS = FLOAT8S | {
    FLOAT8_E8M0,
    *map(np.dtype, ("float8_e4m3fnuz", "float8_e5m2fnuz")),
    *map(np.dtype, ("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")),
}
SMALL_INTEGERS = frozenset(map(np.dtype, ("int2", "int4", "uint2", "uint4")))
SMALL_TYPES = SMALL_FLOATS | SMALL_INTEGERS
DTYPES = FLOATS | INTEGERS | SMALL_TYPES | {BOOL}
_COMPUTED_AS = dict.fromkeys(NARROW_FLOATS | SMALL_FLOATS, FLOAT32) | {
    dtype: UINT8 if dtype.name.startswith("u") else INT8 for dtype in SMALL_INTEGERS
}

LARGEST_FLOAT16 = 65504


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def compute_dtype(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is carried out in."""
    return _COMPUTED_AS.get(dtype, dtype)


def widened(array: Array) -> Array:
    return array.astype(_COMPUTED_AS[array.dtype]) if array.dtype in _COMPUTED_AS else array


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The values that are below and above no other value of `dtype`."""
    if dtype in FLOATS:
        return -math.inf, math.inf
    if dtype == BOOL:
        return False, True
    info: Any = ml_dtypes.finfo if dtype in SMALL_FLOATS else ml_dtypes.iinfo
    number = float if dtype in SMALL_FLOATS else int
    return number(info(dtype).min), number(info(dtype).max)


def largest_finite(dtype: DType) -> float:
    info: Any = ml_dtypes.finfo
    return float(info(dtype).max)


def packed_bits(dtype: DType) -> int:
    """What an element takes in an ONNX file."""
    info: Any = ml_dtypes.finfo if dtype in SMALL_FLOATS else ml_dtypes.iinfo
    return int(info(dtype).bits) if dtype in SMALL_TYPES else 8 * dtype.itemsize


def broadcast(*shapes: Shape) -> Shape:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and shape != result:
            try:
                result = tuple(map(_broadcast_size, result, with_rank(shape, len(result))))
            except ValueError:
                listed = " and ".join(map(str, shapes))
                raise ModelError(f"shapes {listed} do not broadcast") from None
    return result


def _broadcast_size(a: int, b: int) -> int:
    if a == 1 or b == 1:
        return b if a == 1 else a
    if equal(a, b):
        return a
    if equal(a, 1) or equal(b, 1):  # a symbol is pinned by this, and comes back as a 1
        return a * b
    raise ValueError


def with_rank(shape: Shape, rank: int) -> Shape:
    """`shape` with the leading ones that broadcasting would give it."""
    return (1,) * (rank - len(shape)) + shape


def with_axis(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def inverse(permutation: Shape) -> Shape:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts of `count` that have at most `most` each."""
    return -(-count // -(-count // most))


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ModelError(problem)
