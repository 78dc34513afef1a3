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
    """Identifies one dimension that may become symbolic: a tensor's axis, or a shape's element.

    `owner` is a live value's name, or the ordinal of an answer: a tensor that the host has read.
    """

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


def _dims_of(item: Signature) -> Sequence[int] | None:
    if isinstance(item, TensorType | CacheType):
        return item.shape
    if isinstance(item, Constant) and item.dtype in (INT64, INT32) and item.size <= _LONGEST_SHAPE:
        return item.array.ravel().tolist()
    return None


def form_and_dims(entry: Entry) -> tuple[Hashable, DimValues]:
    """Splits an entry into the dimensions that could be symbols, and its form: all the rest."""
    form: list[Hashable] = [entry.block, entry.position]
    dims = {}
    for owner, item in _items(entry):
        if (own := _dims_of(item)) is None:
            form.append((owner, item))
        else:
            rest = item.type if isinstance(item, Constant) else (item[0], len(own), *item[2:])  # type: ignore[index]
            form.append((owner, rest))
            form.append(0 in own)  # an empty result pins sizes that others need not
            dims.update({DimRef(owner, index): n for index, n in enumerate(own)})
    return tuple(form), dims


@dataclass(frozen=True, eq=False)
class SymbolicTemplate:
    """A segment compiled with symbolic sizes. It serves the entries of one form that `fit`."""

    entry: Entry
    compiled: Template
    scope: Scope
    symbols: Mapping[DimRef, int]  # the symbol that each of these dimensions is
    fixed: DimValues  # and the value of all others

    @cached_property
    def used_symbols(self) -> list[int]:
        """The symbols that its program depends on."""
        graph = self.compiled.graph
        shapes = [x.shape for x in graph.inputs]
        shapes += [node.op.sizes + node.output.shape for node in graph.nodes]
        return sorted(symbols_in(size for shape in shapes for size in shape))

    def key_of(self, bucket: Box) -> Hashable:
        return tuple(bucket.ranges[symbol] for symbol in self.used_symbols)

    def fit(self, dims: DimValues) -> Sizes | None:
        """The values of its symbols. None if these sizes break a guard."""
        if not self.fixed.items() <= dims.items():
            return None
        values: dict[int, int] = {}
        for dim, symbol in self.symbols.items():
            size = dims[dim]
            if values.setdefault(symbol, size) != size or not 1 <= size <= LARGEST_SYMBOL:
                return None
        sizes = Sizes(self.scope, [values[symbol] for symbol in range(len(values))])
        return sizes if sizes.meet_guards() else None


class Generalised(NamedTuple):
    template: SymbolicTemplate | None  # None where no symbol is left
    pins: Mapping[DimRef, Pin]


def generalise(
    entry: Entry,
    names: Mapping[DimRef, str],
    lengths: Lengths,
    pool: ConstantPool,
    options: Options,
    backends: Backends,
) -> Generalised:
    """Compiles with symbols for the dimensions in `names`. Equal names and values share one.

    A decoder has `lengths`. Any size of 1 but its KV caches' is compiled apart, since decode needs
    other kernels than prefill does.
    """
    _, dims = form_and_dims(entry)
    growing = [dim for place in lengths.past if (dim := DimRef(*place)) in dims]
    least = {dim: 2 if growing and dim not in growing else 1 for dim in names}
    distinct: dict[tuple[str, int], int] = {}
    # Of two sizes that prove to be related, the earlier stays a symbol.
    symbols = {
        dim: distinct.setdefault((names[dim], dims[dim]), len(distinct))
        for dim in sorted(names, key=lambda dim: dim not in growing)
        if least[dim] <= dims[dim] <= LARGEST_SYMBOL
    }
    scope = Scope([name for name, _ in distinct], [size for _, size in distinct])
    scope.coarse = {symbol for dim, symbol in symbols.items() if dim in growing}
    for dim, symbol in symbols.items():
        scope.is_at_least_zero(scope.symbols[symbol] - least[dim])

    def size_of(dim: DimRef) -> int:
        if dim not in symbols:
            return dims[dim]
        return scope.canonical(scope.resolved(scope.symbols[symbols[dim]]))

    # Tied to the KV cache, a mask's length has no buckets of its own.
    if growing and lengths.new and (new := DimRef(*lengths.new)) in dims:
        for total in filter(dims.__contains__, (DimRef(*place) for place in lengths.total)):
            if total in symbols:
                equal(size_of(total), size_of(growing[0]) + size_of(new))

    template = None
    while not template and len(scope.solved) < len(scope.symbols):
        symbolic = _with_sizes(entry, size_of)
        template = _attempt(symbolic, scope, pool, options, backends)
    pins = {dim: scope.pins[n] for dim, n in symbols.items() if n in scope.pins}
    if not template:
        return Generalised(None, pins)
    scope.sealed = True
    fixed = {dim: size for dim, size in dims.items() if dim not in symbols}
    return Generalised(SymbolicTemplate(symbolic, template, scope, symbols, fixed), pins)


def _attempt(
    entry: Entry, scope: Scope, pool: ConstantPool, options: Options, backends: Backends
) -> Template | None:
    """Either compiles, or learns more of the symbols."""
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
        if (own := _dims_of(item)) is None:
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
