"""Tensors that are functions of symbolic sizes. The host computes them, and feeds them to each run.

Shape arithmetic is carried out on them while tracing, so that little of it is left to feed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import Dim, Sizes, equal, is_symbolic
from onnx2cudnn._ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    Array,
    DType,
    TensorType,
)

MOST_FOLDED = 64  # elements
# The magnitude below which a type holds every integer.
_EXACT_BELOW = {INT64: 2**63, INT32: 2**31, FLOAT64: 2**53, FLOAT32: 2**24, BOOL: 2}


@dataclass(frozen=True)
class Table:
    """`function(*arguments)`, with each `Dim` among the arguments replaced by its value."""

    type: TensorType
    function: Callable[..., Any]
    arguments: tuple[Hashable, ...]

    @staticmethod
    def listing(elements: Array, dtype: DType) -> Table:
        return Table(TensorType(dtype, elements.shape), listed, tuple(elements.flat))

    @property
    def is_listing(self) -> bool:
        """Whether it is no more than a list of ints and `Dim`s, as a shape is."""
        return self.function is listed and self.type.dtype in _EXACT_BELOW

    @property
    def elements(self) -> Array | None:
        return (
            np.array(self.arguments, object).reshape(self.type.shape) if self.is_listing else None
        )

    @property
    def start_and_step(self) -> tuple[Any, ...] | None:
        """If it is a `Range`. They may be symbolic."""
        return {np.arange: (0, 1), progression: self.arguments[:2]}.get(self.function)

    @property
    def progression(self) -> tuple[Any, Any] | None:
        """Its first element and its step, if it is a `Range` of which only the length varies."""
        found = self.start_and_step
        return None if found is None or is_symbolic(found) else (found[0], found[1])

    def at(self, sizes: Sizes) -> Array:
        arguments = [sizes.of(x) if isinstance(x, Dim) else x for x in self.arguments]
        array = np.asarray(self.function(*arguments)).astype(self.type.dtype)
        return array.reshape(sizes.shape(self.type.shape))


def listed(*numbers: int) -> Sequence[int]:
    return numbers


def progression(first: float, step: float, count: int, dtype: DType) -> Any:
    """The elements of ONNX's `Range`, computed in `dtype`."""
    start, delta = (np.asarray(n).astype(dtype) for n in (first, step))
    return start + np.arange(count).astype(dtype) * delta


def as_elements(array: Array) -> Array | None:
    """Python's own integers, or None unless `array` holds only whole numbers."""
    if array.dtype not in _EXACT_BELOW:
        return None
    if array.dtype in FLOATS and not (np.abs(array) < 2**24).all():
        return None
    whole = array.astype(INT64)
    return whole.astype(object) if (whole == array).all() else None


def _truncated(a: int, b: int) -> int:
    magnitude = abs(a) // abs(b) if b else 0
    return magnitude if (a >= 0) == (b >= 0) else -magnitude


_ON_ANY_TYPE: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": abs,
    "min": min,
    "max": max,
    "relu": lambda a: max(a, 0),
    "equal": equal,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "where": lambda condition, a, b: a if condition else b,
    **dict.fromkeys(("floor", "ceil", "round", "cast"), lambda a: a),
}
_ON_INTEGERS = _ON_ANY_TYPE | {
    "div": _truncated,
    "mod": lambda a, b: a % b if b else 0,
    "fmod": lambda a, b: a - _truncated(a, b) * b if b else 0,
}


def fold(op: ops.Op, operands: Sequence[Array], result: TensorType) -> Array | None:
    """The elements of the result, or None where they are not sure to be whole numbers."""
    elements = _evaluated(op, operands, result.dtype) if result.dtype in _EXACT_BELOW else None
    if elements is None:
        return None
    elements = np.asarray(elements, object)
    limit = _EXACT_BELOW[result.dtype]
    return elements if all(-limit <= n < limit for n in elements.flat) else None


def _evaluated(op: ops.Op, operands: Sequence[Array], dtype: DType) -> Any:
    if isinstance(op, ops.View | ops.Concat):
        return op.evaluate(*operands)
    if isinstance(op, ops.Gather) and Dim not in map(type, operands[1].flat):
        return op.evaluate(*operands)
    if isinstance(op, ops.Reduce) and op.function in ("sum", "prod"):
        return getattr(operands[0], op.function)(op.axes, keepdims=True)
    if isinstance(op, ops.Cast) and dtype == BOOL:
        return np.frompyfunc(lambda n: not equal(n, 0), 1, 1)(*operands)
    functions = _ON_ANY_TYPE if dtype in FLOATS else _ON_INTEGERS
    if isinstance(op, ops.Elementwise) and (function := functions.get(op.name)):
        return np.frompyfunc(function, len(operands), 1)(*operands)
    return None
