"""Tensors known before the model runs, and the pool that shares them between input shapes."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from onnx2cudnn._ir import limits
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.ops import Elementwise, Op
from onnx2cudnn._ir.types import NARROW_FLOATS, Array, TensorType, widened

T = TypeVar("T")

# A constant of up to this many elements is computed at once and identified by its content.
_SMALL = 64
# A longer chain of pending computations is evaluated, which bounds the recursion of `array`.
_DEEPEST_RECIPE = 32
_MOST_EXAMINED = 1 << 24  # elements of a table that only broadcasting has made large
_MOST_CACHED = 256  # results of one function


class Constant(Value):
    """Either data, or a recipe: an op and the constants to apply it to.

    A recipe is evaluated on demand and its result is not kept, so a folded weight takes no host
    memory once it is on the device, and naming it again for another input shape costs nothing.

    One `is_vast` if it is a huge function of small operands, such as a long causal mask. A pass
    that would look at its elements only on the chance of a shortcut leaves it alone.
    """

    __slots__ = ("_data", "_depth", "_facts", "_recipe", "is_vast")

    def __init__(self, type: TensorType, content: Array | tuple[Op, Sequence[Constant]]) -> None:
        super().__init__(type)
        self._facts: dict[Hashable, Any] = {}
        self._data: Array | None
        self._recipe: tuple[Op, Sequence[Constant]] | None
        self._data, self._recipe = (
            (None, content) if isinstance(content, tuple) else (content, None)
        )
        self._depth: int = 1 + max(x._depth for x in self._recipe[1]) if self._recipe else 0
        op, operands = self._recipe or (None, ())
        self.is_vast: bool = (
            isinstance(op, Elementwise)
            and self.size > _MOST_EXAMINED
            and (any(x.is_vast for x in operands) or all(x.size < self.size for x in operands))
        )
        if self._depth > _DEEPEST_RECIPE:
            self._data, self._depth = self.array, 0

    @staticmethod
    def of(array: Array) -> Constant:
        return Constant(TensorType(array.dtype, array.shape), array)

    @property
    def array(self) -> Array:
        """The elements. Callers must not write to them."""
        return self._evaluate({})

    @property
    def recipe(self) -> tuple[Op, Sequence[Constant]] | None:
        return self._recipe

    def _evaluate(self, known: dict[Constant, Array]) -> Array:
        if self._data is not None:
            return self._data
        if self not in known:
            assert self._recipe
            op, inputs = self._recipe
            (known[self],) = op.run([x._evaluate(known) for x in inputs], [self.dtype])
        return known[self]

    def item(self) -> Any:
        return widened(self.array).item()

    def fact(self, question: Callable[[Array], T]) -> T:
        """The answer to a question about the elements, computed once."""
        if question not in self._facts:
            self._facts[question] = question(self.array)
        answer: T = self._facts[question]
        return answer


class Weight(Value):
    """A constant as one reader wants it stored. Along a stride of 0, it is stored once."""

    __slots__ = ("constant",)

    def __init__(self, constant: Constant, layout: Layout) -> None:
        super().__init__(constant.type)
        self.constant = constant
        self.layout = layout

    @property
    def nbytes(self) -> int:
        return self.layout.distinct(self.shape) * self.layout.dtype.itemsize if self.size else 0


def is_resolved(indices: Value) -> bool:
    """Whether the layout pass has found them all in range, and so stored them with no sign."""
    return isinstance(indices, Weight) and indices.layout.dtype.kind == "u"


class ConstantPool:
    """Gives the same `Constant` for the same content or recipe, while anything holds on to it."""

    def __init__(self) -> None:
        self._constants: WeakValueDictionary[Hashable, Constant] = WeakValueDictionary()
        self.small_results: dict[Hashable, tuple[Constant, ...]] = {}
        # Keeps what passes examined but no program uses, such as a scale that was folded away.
        self._recent: deque[Constant] = deque(maxlen=4096)
        self._cached: dict[Hashable, Callable[..., Any]] = {}

    def cached(self, function: Callable[..., T]) -> Callable[..., T]:
        """Memoises a function that makes constants, for no longer than the model lives."""
        if function not in self._cached:
            self._cached[function] = functools.lru_cache(_MOST_CACHED)(function)
        return self._cached[function]

    def intern(self, array: Array) -> Constant:
        key = (array.dtype, array.shape, array.tobytes())
        constant = self._constants.get(key)
        if constant is None:
            data = np.frombuffer(key[2], array.dtype).reshape(array.shape)
            constant = self._constants[key] = Constant.of(data)
        return constant

    def fold(self, op: Op, inputs: tuple[Constant, ...]) -> tuple[Constant, ...]:
        key = (op, inputs)
        if known := self.small_results.get(key):
            return known
        if (constant := self._constants.get(key)) is not None:
            return (constant,)
        types = op.results(*(x.type for x in inputs))
        limits.check_constant(types[0].size)
        if len(types) == 1 and types[0].size > _SMALL:
            constant = self._constants[key] = Constant(types[0], (op, inputs))
            self._recent.append(constant)
            return (constant,)
        arrays = op.run([x.array for x in inputs], [t.dtype for t in types])
        results = tuple(map(self.intern, arrays))
        self.remember(key, results)
        return results

    def remember(self, key: Hashable, results: tuple[Constant, ...]) -> None:
        if len(self.small_results) > 1 << 14:
            self.small_results.clear()
        if all(result.size <= _SMALL for result in results):
            self.small_results[key] = results


def magnitude(array: Array) -> float:
    """The largest absolute value."""
    if array.dtype in NARROW_FLOATS:  # whose bits sort as they do, and are far quicker to compare
        positive, negative = (int(array.view(x).max(initial=0)) for x in (np.int16, np.uint16))
        return float(np.uint16(max(positive, negative & 0x7FFF)).view(array.dtype))
    array = widened(array)
    return max(-float(array.min(initial=0)), float(array.max(initial=0)))


def uniform_value(array: Array) -> Any:
    """The value that all elements have, or None where they differ."""
    if array.size == 0 or array.flat[0] != array.flat[-1] or (array != array.flat[0]).any():
        return None
    return widened(np.asarray(array.flat[0])).item()


def is_filled_with(value: Value, number: float) -> bool:
    """False may also mean that it would take too long to tell."""
    return isinstance(value, Constant) and not value.is_vast and value.fact(uniform_value) == number


def scalar(value: Value) -> Any:
    """The number that `value` is, or None unless it is a constant of one element."""
    return value.item() if isinstance(value, Constant) and value.size == 1 else None
