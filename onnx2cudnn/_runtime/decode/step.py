"""Skips the walk, for a run that differs from its state's last one only in sizes of one bucket."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from onnx2cudnn._compile.generalise import DimRef
from onnx2cudnn._importer.state.spec import StateSpec
from onnx2cudnn._importer.tracing.segment import CachePlace, Incoming
from onnx2cudnn._importer.tracing.tables import Table
from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import Sizes
from onnx2cudnn._ir.types import Array, Shape
from onnx2cudnn._plan.linking import Extent
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.devices.base import Tensor
from onnx2cudnn._runtime.kv_cache.journal import Journal
from onnx2cudnn._runtime.kv_cache.store import KVCacheEntry, KVCacheStore
from onnx2cudnn._runtime.kv_cache.writes import CacheWrite
from onnx2cudnn._runtime.programs.variants import Variant
from onnx2cudnn._util.errors import InputError


class _Alike(NamedTuple):
    """Caches of one type that grow together, so that the first can stand for all."""

    names: list[str]
    grown: CacheType  # symbolic


def can_continue(variant: Variant, spec: StateSpec) -> bool:
    """Whether its program is the whole run, and leaves each cache in its place."""
    segment, types = variant.segment, dict(variant.entry.live)
    if not variant.template or variant.entry.position or segment.end < len(spec.block.nodes):
        return False
    for name, result in spec.results.items():
        place = segment.live.get(result)
        is_appended = type(place) is CachePlace and place.position in variant.linked.appended
        if type(types[name]) is not CacheType or not (is_appended or type(place) is Incoming):
            return False
    returned = {at for name in spec.given if type(at := segment.live.get(name)) is int}
    tensors = not any(x is None or type(x) is tuple for x in types.values())
    drawn = not all(isinstance(source, Incoming | Table) for source in segment.sources)
    return len(returned) == len(spec.given) and tensors and not drawn


def _form(fed: Mapping[str, Any]) -> list[Hashable]:
    return [
        (name, x if type(x) is Constant else (x.dtype, len(x.shape))) for name, x in fed.items()
    ]


class _Sized(NamedTuple):
    """All that follows from the sizes of a run's inputs."""

    sizes: Sizes
    tables: dict[int, Array]  # by position among the program's inputs
    extent: Extent
    caches: dict[str, KVCacheEntry]


class Continuation:
    """While the device runs one token, it works out the likely sizes and writes of the next."""

    def __init__(
        self, context: Context, variant: Variant, spec: StateSpec, fed: Mapping[str, Any]
    ) -> None:
        template, segment, program = variant.template, variant.segment, variant.linked
        assert template and variant.sizes
        self._context, self._variant, self._form = context, variant, _form(fed)
        self._finder = context.write_finder(variant)
        self._last: list[int] = []
        self._expected: tuple[list[int], _Sized | None] = [], None
        self._expected_writes: tuple[object, list[CacheWrite]] = None, []
        types: dict[str, Any] = dict(template.entry.live)
        alike: dict[Hashable, _Alike] = {}
        for name, result in spec.results.items():
            place, shape = segment.live[result], types[name].shape
            grown = program.appended[place.position].shape if type(place) is CachePlace else shape
            symbols = [template.symbols.get(DimRef(name, axis)) for axis in range(len(shape))]
            alike.setdefault(
                (types[name], grown, *symbols), _Alike([], types[name]._replace(shape=grown))
            ).names.append(name)
        self._alike = list(alike.values())
        self.examples = [names[0] for names, _ in self._alike]
        owners = [*fed, *self.examples]
        self._numbers = [DimRef(x, axis) for x in owners for axis in range(len(types[x].shape))]
        self._template = dataclasses.replace(
            template,
            symbols={n: symbol for n, symbol in template.symbols.items() if n.owner in owners},
            fixed={n: size for n, size in template.fixed.items() if n.owner in owners},
        )
        self._rungs = [(n, *variant.sizes.bucket.ranges[n]) for n in template.used_symbols]
        cached = {cache.position for cache in program.caches}
        self._sources: list[Any] = [x for i, x in enumerate(segment.sources) if i not in cached]
        places: dict[str, Any] = {name: segment.live[name] for name in spec.given}
        self._outputs = {name: sorted(places.values()).index(at) for name, at in places.items()}

    def run(
        self,
        store: KVCacheStore,
        journal: Journal,
        fed: Mapping[str, Any],
        held: Mapping[str, Any],
        to_host: bool,
    ) -> tuple[dict[str, Tensor], dict[str, KVCacheEntry]] | None:
        """The outputs, and the caches as they have grown. None where it does not apply."""
        if _form(fed) != self._form:
            return None
        numbers: list[int] = []
        for x in (*fed.values(), *map(held.__getitem__, self.examples)):
            numbers += x.shape
        sized = self._expected[1] if numbers == self._expected[0] else self._sized(numbers)
        if not sized:
            return None
        context, (sizes, tables, extent, caches) = self._context, sized
        inputs = [tables[i] if i in tables else fed[x.name] for i, x in enumerate(self._sources)]
        operands: list[Array] = []
        key, writes = self._expected_writes
        if self._finder.finds_any:
            operands = [context.device.to_host(inputs[i]) for i in self._finder.operands]
            if key != _key(sizes, operands):
                writes = self._finder.writes(operands, sizes)
        journal.record(writes)

        def expect_next() -> None:
            steps = zip(self._last or numbers, numbers, strict=True)
            likely = [2 * size - last for last, size in steps]
            self._last, self._expected = numbers, (likely, following := self._sized(likely))
            if following and self._finder.finds_any:
                self._expect_writes(operands, following)

        results = context.binding(self._variant, store).run(inputs, to_host, extent, expect_next)
        self._variant.counter.runs += 1
        return {name: results[at] for name, at in self._outputs.items()}, caches

    def _expect_writes(self, operands: Sequence[Array], following: _Sized) -> None:
        """A mask is likely to come again as it is, with ones added."""
        sizes, tables, _, _ = following
        likely = [
            tables[i] if i in tables else _with_ones(x, sizes.shape(value.shape))
            for (i, value), x in zip(self._finder.operands.items(), operands, strict=True)
        ]
        with suppress(InputError):
            self._expected_writes = _key(sizes, likely), self._finder.writes(likely, sizes)

    def _sized(self, numbers: list[int]) -> _Sized | None:
        sizes = self._template.fit(dict(zip(self._numbers, numbers, strict=True)))
        if not sizes or not all(low <= sizes.values[n] <= high for n, low, high in self._rungs):
            return None
        tables = {i: x.at(sizes) for i, x in enumerate(self._sources) if type(x) is Table}
        caches: dict[str, KVCacheEntry] = {}
        for names, grown in self._alike:
            caches |= dict.fromkeys(
                names, KVCacheEntry(grown._replace(shape=sizes.shape(grown.shape)))
            )
        return _Sized(sizes, tables, Extent.of(self._variant.linked, sizes), caches)


def _key(sizes: Sizes, operands: Sequence[Array]) -> object:
    return sizes.values, [x.tobytes() for x in operands]


def _with_ones(x: Array, shape: Shape) -> Array:
    y, common = np.ones(shape, x.dtype), tuple(map(slice, map(min, x.shape, shape)))
    y[common] = x[common]
    return y
