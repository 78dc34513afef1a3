"""Replays a decode step as its KV caches grow, for as long as its sizes stay in one bucket."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from onnx2cudnn._importer.state.spec import CacheSpec
from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import Sizes
from onnx2cudnn._ir.segment import CachePlace, Incoming
from onnx2cudnn._ir.types import Array, Shape
from onnx2cudnn._program.domain import DimRef
from onnx2cudnn._program.linked import Extent
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.devices.base import Tensor
from onnx2cudnn._runtime.kv_cache.journal import Journal
from onnx2cudnn._runtime.kv_cache.store import KVCacheEntry, KVCacheStore
from onnx2cudnn._runtime.kv_cache.writes import CacheWrite, WriteFinder
from onnx2cudnn._runtime.programs.variants import Variant
from onnx2cudnn._runtime.replay import Replay, find_replay
from onnx2cudnn._util.errors import InputError


class _CacheGroup(NamedTuple):
    """KV caches of one type that grow together, so that the first can stand for all."""

    names: list[str]
    grown: CacheType  # their symbolic type after a step


class _Sized(NamedTuple):
    """All that follows from the sizes of a step's inputs."""

    sizes: Sizes
    tables: dict[int, Array]
    extent: Extent
    caches: dict[str, KVCacheEntry]  # after the step


def find_decode_step(
    context: Context, variant: Variant, spec: CacheSpec, fed: Mapping[str, Any]
) -> DecodeStep | None:
    """None unless a bucket's program was the whole run, and left each KV cache in its place."""
    types = dict(variant.entry.live)
    is_whole = variant.domain and variant.spans(spec.block)
    if not (is_whole and (replay := find_replay(variant, spec.given))):
        return None
    if any(x is None or type(x) is tuple for x in types.values()):  # an optional or a sequence
        return None
    for name, result in spec.results.items():
        place = variant.segment.live.get(result)
        is_appended = type(place) is CachePlace and place.position in variant.linked.appended
        if type(types[name]) is not CacheType or not (is_appended or type(place) is Incoming):
            return None
    return DecodeStep(context, replay, context.engine.write_finder(variant), spec, fed)


class DecodeStep:
    """A `Replay` whose sizes change from run to run.

    While the device computes one token, the host works out the likely sizes and writes of the next.
    """

    def __init__(
        self,
        context: Context,
        replay: Replay,
        finder: WriteFinder,
        spec: CacheSpec,
        fed: Mapping[str, Any],
    ) -> None:
        variant = replay.variant
        domain, segment, program = variant.domain, variant.segment, variant.linked
        assert domain and variant.sizes
        self.spec = spec
        self._context, self._replay, self._form = context, replay, _form(fed)
        self._finder = finder
        self._last: list[int] = []
        self._expected: tuple[list[int], _Sized | None] = [], None
        self._expected_writes: tuple[object, list[CacheWrite]] = None, []
        types: dict[str, Any] = dict(domain.live)
        groups: dict[Hashable, _CacheGroup] = {}
        for name, result in spec.results.items():
            place, shape = segment.live[result], types[name].shape
            grown = program.appended[place.position].shape if type(place) is CachePlace else shape
            symbols = [domain.symbols.get(DimRef(name, axis)) for axis in range(len(shape))]
            groups.setdefault(
                (types[name], grown, *symbols), _CacheGroup([], types[name]._replace(shape=grown))
            ).names.append(name)
        self._groups = list(groups.values())
        # Only one cache of each group is looked at, so a step's cost does not grow with the layers.
        self.representatives = [names[0] for names, _ in self._groups]
        owners = [*fed, *self.representatives]
        self._dims = [DimRef(x, axis) for x in owners for axis in range(len(types[x].shape))]
        self._domain = dataclasses.replace(
            domain,
            symbols={dim: n for dim, n in domain.symbols.items() if dim.owner in owners},
            fixed={dim: size for dim, size in domain.fixed.items() if dim.owner in owners},
        )
        self._bucket = [(n, *variant.sizes.bucket.ranges[n]) for n in domain.used_symbols]

    def run(
        self,
        store: KVCacheStore,
        journal: Journal,
        fed: Mapping[str, Any],
        carried: Mapping[str, Any],
        to_host: bool,
    ) -> tuple[dict[str, Tensor], dict[str, KVCacheEntry]] | None:
        """The outputs, and the caches as they have grown. None if the inputs do not suit it."""
        if _form(fed) != self._form:
            return None
        dims: list[int] = []
        for x in (*fed.values(), *map(carried.__getitem__, self.representatives)):
            dims += x.shape
        sized = self._expected[1] if dims == self._expected[0] else self._sized(dims)
        if not sized:
            return None
        context, replay, (sizes, tables, extent, caches) = self._context, self._replay, sized
        inputs: dict[Any, Any] = {**fed, **tables}
        operands: list[Array] = []
        key, writes = self._expected_writes
        if self._finder.groups:
            read, sources = context.device.to_host, replay.sources
            operands = [read(inputs[sources[i]]) for i in self._finder.operands]
            if key != _key(sizes, operands):
                writes = self._finder.writes(operands, sizes)
        journal.record(writes)

        def expect_next() -> None:
            steps = zip(self._last or dims, dims, strict=True)
            likely = [2 * size - last for last, size in steps]
            self._last, self._expected = dims, (likely, following := self._sized(likely))
            if following and self._finder.groups:
                self._expect_writes(operands, following)

        return replay.run(context, inputs, to_host, extent, store, expect_next), caches

    def _expect_writes(self, operands: Sequence[Array], following: _Sized) -> None:
        """Predicts the next step's writes: its mask is likely to be this one, with ones added."""
        sizes, tables, _, _ = following
        likely = [
            tables[i] if i in tables else _with_ones(x, sizes.shape(shape))
            for (i, shape), x in zip(self._finder.operands.items(), operands, strict=True)
        ]
        with suppress(InputError):
            self._expected_writes = _key(sizes, likely), self._finder.writes(likely, sizes)

    def _sized(self, dims: list[int]) -> _Sized | None:
        sizes = self._domain.fit(dict(zip(self._dims, dims, strict=True)))
        if not sizes or not all(low <= sizes.values[n] <= high for n, low, high in self._bucket):
            return None
        caches: dict[str, KVCacheEntry] = {}
        for names, grown in self._groups:
            entry = KVCacheEntry(grown._replace(shape=sizes.shape(grown.shape)))
            caches |= dict.fromkeys(names, entry)
        replay = self._replay
        return _Sized(
            sizes, replay.tables_at(sizes), Extent.of(replay.variant.linked, sizes), caches
        )


def _form(fed: Mapping[str, Any]) -> list[Hashable]:
    """All about the inputs but their sizes and data."""
    return [
        (name, x if type(x) is Constant else (x.dtype, len(x.shape))) for name, x in fed.items()
    ]


def _key(sizes: Sizes, operands: Sequence[Array]) -> object:
    return sizes.values, [x.tobytes() for x in operands]


def _with_ones(x: Array, shape: Shape) -> Array:
    y, common = np.ones(shape, x.dtype), tuple(map(slice, map(min, x.shape, shape)))
    y[common] = x[common]
    return y
