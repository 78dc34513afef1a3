"""Compiles a segment once for many shapes, by making symbols of the sizes that may vary."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnx2cudnn._compile.pipeline import Backends, Entry, Template, compile_segment
from onnx2cudnn._importer.state.spec import Lengths
from onnx2cudnn._importer.tracing.tracer import Restart
from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.dims import (
    LARGEST_SYMBOL,
    Pin,
    Scope,
    equal,
    is_symbolic,
    symbols_in,
)
from onnx2cudnn._ir.graph import Graph
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.segment import Signature
from onnx2cudnn._ir.tables import Table
from onnx2cudnn._ir.types import TensorType
from onnx2cudnn._program.domain import DimRef, Domain, dims_of, form_and_dims
from onnx2cudnn._util.errors import Error


@dataclass(frozen=True, eq=False)
class SymbolicTemplate(Domain):
    """A segment compiled with symbolic sizes. It serves the entries of one form that `fit`."""

    form: tuple[Hashable, ...]
    entry: Entry
    compiled: Template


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
    form, dims = form_and_dims(entry.signatures)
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
    domain = symbolic.live, scope, symbols, fixed, _used_symbols(template.graph)
    return Generalised(SymbolicTemplate(*domain, form, symbolic, template), pins)


def _used_symbols(graph: Graph) -> list[int]:
    shapes = [x.shape for x in graph.inputs]
    shapes += [node.op.sizes + node.output.shape for node in graph.nodes]
    return sorted(symbols_in(size for shape in shapes for size in shape))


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
        if (own := dims_of(item)) is None:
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
