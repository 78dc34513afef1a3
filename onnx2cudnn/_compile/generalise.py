"""Compiles a segment once for many shapes, by making symbols of the sizes that may vary."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from onnx2cudnn._compile.options import Options
from onnx2cudnn._compile.pipeline import Backends, Entry, Template, compile_segment
from onnx2cudnn._importer.state.spec import Lengths
from onnx2cudnn._importer.tracing.segment import Signature
from onnx2cudnn._importer.tracing.tables import Table
from onnx2cudnn._importer.tracing.tracer import Restart
from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.dims import (
    LARGEST_SYMBOL,
    Box,
    Pin,
    Scope,
    Sizes,
    equal,
    is_symbolic,
    symbols_in,
)
from onnx2cudnn._ir.types import INT32, INT64, TensorType
from onnx2cudnn._util.errors import Error

_LONGEST_SHAPE = 8  # a constant of integers that is no longer may be a shape


class DimRef(NamedTuple):
    """An axis of a tensor or an element of a shape, that is live or an answer by its ordinal."""

    owner: str | int
    place: int

    @property
    def is_answer(self) -> bool:
        return isinstance(self.owner, int)

    def __str__(self) -> str:
        return f"{f'read{self.owner}' if self.is_answer else self.owner}[{self.place}]"


DimValues: TypeAlias = Mapping[DimRef, int]


def _items(entry: Entry) -> Iterator[tuple[str | int, Signature]]:
    yield from entry.live
    yield from entry.answers


def _numbers_of(item: Signature) -> Sequence[int] | None:
    if isinstance(item, TensorType | CacheType):
        return item.shape
    if isinstance(item, Constant) and item.dtype in (INT64, INT32) and item.size <= _LONGEST_SHAPE:
        return item.array.ravel().tolist()
    return None


def dissect(entry: Entry) -> tuple[Hashable, DimValues]:
    """The numbers of an entry that could be symbols, and its form: all else about it."""
    form: list[Hashable] = [entry.block, entry.position]
    numbers = {}
    for owner, item in _items(entry):
        if (own := _numbers_of(item)) is None:
            form.append((owner, item))
        else:
            rest = item.type if isinstance(item, Constant) else (item[0], len(own), *item[2:])  # type: ignore[index]
            form.append((owner, rest))
            form.append(0 in own)  # an empty result pins sizes that others need not
            numbers.update({DimRef(owner, index): n for index, n in enumerate(own)})
    return tuple(form), numbers


@dataclass(frozen=True, eq=False)
class SymbolicTemplate:
    """A template over symbols. It serves the entries of one form that `fit`."""

    entry: Entry
    compiled: Template
    scope: Scope
    symbols: Mapping[DimRef, int]  # the symbol that each of these numbers is
    fixed: DimValues  # and the value of all others

    @cached_property
    def used_symbols(self) -> list[int]:
        """Those that its program depends on."""
        graph = self.compiled.graph
        shapes = [x.shape for x in graph.inputs]
        shapes += [node.op.sizes + node.output.shape for node in graph.nodes]
        return sorted(symbols_in(size for shape in shapes for size in shape))

    def key_of(self, bucket: Box) -> Hashable:
        return tuple(bucket.ranges[symbol] for symbol in self.used_symbols)

    def fit(self, numbers: DimValues) -> Sizes | None:
        if not self.fixed.items() <= numbers.items():
            return None
        values: dict[int, int] = {}
        for number, symbol in self.symbols.items():
            size = numbers[number]
            if values.setdefault(symbol, size) != size or not 1 <= size <= LARGEST_SYMBOL:
                return None
        sizes = Sizes(self.scope, [values[symbol] for symbol in range(len(values))])
        return sizes if sizes.meet_guards() else None


class Outcome(NamedTuple):
    general: SymbolicTemplate | None  # None where no symbol is left
    pins: Mapping[DimRef, Pin]


def generalise(
    entry: Entry,
    names: Mapping[DimRef, str],
    lengths: Lengths,
    pool: ConstantPool,
    options: Options,
    backends: Backends,
) -> Outcome:
    """Makes symbols of the numbers in `names`. Those of one name and one value share a symbol.

    A decoder has `lengths`. Any size of 1 but its caches' is compiled apart, since one token needs
    other kernels than several do.
    """
    _, numbers = dissect(entry)
    growing = [number for place in lengths.past if (number := DimRef(*place)) in numbers]
    least = {number: 2 if growing and number not in growing else 1 for number in names}
    distinct: dict[tuple[str, int], int] = {}
    # Of two sizes that prove to be related, the earlier stays a symbol.
    symbols = {
        number: distinct.setdefault((names[number], numbers[number]), len(distinct))
        for number in sorted(names, key=lambda number: number not in growing)
        if least[number] <= numbers[number] <= LARGEST_SYMBOL
    }
    scope = Scope([name for name, _ in distinct], [size for _, size in distinct])
    scope.coarse = {symbol for number, symbol in symbols.items() if number in growing}
    for number, symbol in symbols.items():
        scope.is_at_least_zero(scope.symbols[symbol] - least[number])

    def size_of(number: DimRef) -> int:
        return (
            scope.resolved(scope.symbols[symbols[number]]) if number in symbols else numbers[number]
        )

    # Tied to the cache, a mask's length has no buckets of its own.
    if growing and lengths.new and (new := DimRef(*lengths.new)) in numbers:
        for total in filter(numbers.__contains__, (DimRef(*place) for place in lengths.total)):
            if total in symbols:
                equal(size_of(total), size_of(growing[0]) + size_of(new))

    template = None
    while not template and len(scope.solved) < len(scope.symbols):
        symbolic = _with_sizes(entry, size_of)
        template = _attempt(symbolic, scope, pool, options, backends)
    pins = {number: scope.pins[n] for number, n in symbols.items() if n in scope.pins}
    if not template:
        return Outcome(None, pins)
    scope.sealed = True
    fixed = {number: size for number, size in numbers.items() if number not in symbols}
    return Outcome(SymbolicTemplate(symbolic, template, scope, symbols, fixed), pins)


def _attempt(
    entry: Entry, scope: Scope, pool: ConstantPool, options: Options, backends: Backends
) -> Template | None:
    """Either compiles, or solves at least one more symbol."""
    known = len(scope.solved)
    try:
        template = compile_segment(entry, pool, options, backends, scope)
    except Restart:
        return None
    except (Error, TypeError, ValueError) as error:
        # If the model is at fault, the error comes again once no symbol is left.
        if len(scope.solved) == known:
            scope.pin(range(len(scope.symbols)), f"with symbols, {error}")
        return None
    return template if len(scope.solved) == known else None


def _with_sizes(entry: Entry, size_of: Callable[[DimRef], int]) -> Entry:
    def replaced(owner: str | int, item: Signature) -> Signature:
        if (own := _numbers_of(item)) is None:
            return item
        sizes = tuple(size_of(DimRef(owner, index)) for index in range(len(own)))
        if isinstance(item, TensorType | CacheType):
            return item._replace(shape=sizes)
        assert isinstance(item, Constant)
        elements = np.array(sizes, object).reshape(item.shape)
        return Table.listing(elements, item.dtype) if is_symbolic(sizes) else item

    live = tuple((name, replaced(name, item)) for name, item in entry.live)
    answers = tuple((ordinal, replaced(ordinal, item)) for ordinal, item in entry.answers)
    return entry._replace(live=live, answers=answers)  # type: ignore[arg-type]
