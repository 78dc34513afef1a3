"""Dummy prefills and decode steps, at both ends of each bucket that a decoder's ranges touch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from onnx2cudnn._importer.state.spec import StateSpec
from onnx2cudnn._ir.dims import Interval, coarse_rung_of
from onnx2cudnn._ir.types import BOOL, Shape, with_axis
from onnx2cudnn._runtime.decode.state import StateRunner, zeros
from onnx2cudnn._runtime.dry_run import DummyInputs
from onnx2cudnn._runtime.executor import Executor
from onnx2cudnn._runtime.kv_cache.store import KVCacheEntry
from onnx2cudnn._runtime.ranges import Ranges, Shapes, check_bucket_count, greatest, rungs

_TOTAL = object()  # stands for each axis that counts past and new tokens together
_USUAL_LENGTH = 512  # of a cache, where no range gives it


class _Lengths:
    """A decoder's ranges, sorted into new `tokens`, `past` and `total` ones, and `others`."""

    def __init__(self, spec: StateSpec, ranges: Ranges) -> None:
        _, new, total = spec.lengths
        self._names: dict[str, list[Hashable]] = {x.name: [] for x in spec.fed}
        self.others: dict[Hashable, Interval] = {}
        for x in spec.fed:
            for axis, span in enumerate(ranges[x.name]):
                size = x.shape[axis] if x.shape else None
                name = size if isinstance(size, str) else (axis, span)
                self._names[x.name].append(_TOTAL if (x.name, axis) in total else name)
            self.others |= zip(self._names[x.name], ranges[x.name], strict=True)
        self.new = new and self._names[new[0]][new[1]]
        self.tokens = self.others.pop(self.new, (1, 1))
        totals = [self.others.pop(_TOTAL)[1]] if total else []
        pasts = [ranges[x][axis][1] for x, axis in spec.growing.items() if x in ranges]
        self.total = min(totals, default=max(pasts, default=_USUAL_LENGTH) + self.tokens[1])
        self.past = max(pasts, default=self.total - 1)

    @property
    def decode_step(self) -> tuple[int, int]:
        """The fewest new tokens, after the most past ones."""
        return self.tokens[0], max(min(self.past, self.total - self.tokens[0]), 0)

    def steps(self) -> Iterator[tuple[int, int]]:
        """Counts of new and past tokens at both ends of each bucket, from the largest down."""
        for fewest, most in rungs(*self.tokens):
            for low, high in rungs(0, min(self.past, self.total - fewest), coarse_rung_of):
                count = min(most, self.total - low)
                yield from dict.fromkeys([(count, min(high, self.total - count)), (fewest, low)])

    def shapes(self, others: Mapping[Hashable, int], count: int, past: int) -> dict[str, Shape]:
        sizes = {**others, self.new: count, _TOTAL: past + count}
        return {name: tuple(map(sizes.__getitem__, axes)) for name, axes in self._names.items()}


def dummy_steps(
    runner: StateRunner,
    executor: Executor,
    ranges: Ranges,
    dummies_at: Callable[[Shapes], DummyInputs],
    only_decode: bool = False,
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The inputs of each step, largest first: as a plain run takes them, and as a state does.

    It runs a prefill for each batch size, to learn the types of the KV caches.
    """
    spec, lengths = runner.spec, _Lengths(runner.spec, ranges)
    steps = [lengths.decode_step] if only_decode else list(lengths.steps())
    ladders = [[high for _, high in rungs(*span)] for span in lengths.others.values()]
    settings = [dict(zip(lengths.others, x, strict=True)) for x in itertools.product(*ladders)]
    check_bucket_count(len(settings) * -(-len(steps) // 2))

    def fed_at(others: Mapping[Hashable, int], count: int, past: int) -> dict[str, Any]:
        fed: dict[str, Any] = dummies_at(lengths.shapes(others, count, past)).sample()
        flags = (name for name, x in fed.items() if np.size(x) == 1 and x.dtype == BOOL)
        return fed | {name: np.full_like(fed[name], past > 0) for name in flags}

    constant = dummies_at(greatest({x: ranges[x] for x in spec.constant if x in ranges})).sample()
    for others in settings:
        prompt = (
            fed_at(others, min(steps[0][0] if only_decode else lengths.tokens[1], lengths.total), 0)
            | constant
        )
        _, prefilled = runner.results(executor, runner.all_inputs(prompt))
        for count, past in steps:
            fed, caches = fed_at(others, count, past), _at_length(spec, prefilled, past)
            dense = {name: zeros(x.dtype, x.shape) for name, x in caches.items()}
            plain = runner.all_inputs(fed | dense) | fed
            yield plain, runner.all_inputs(fed | (caches if past else constant))


def longest_step(spec: StateSpec, largest: Shapes) -> dict[str, Shape]:
    """The greatest shapes, with the caches cut to what the mask leaves of them."""
    past, new, total = spec.lengths
    shapes = dict(largest)
    if new and total:
        left = max(min(shapes[name][axis] for name, axis in total) - shapes[new[0]][new[1]], 0)
        shapes |= {name: with_axis(shapes[name], axis, left) for name, axis in past}
    return shapes


def _at_length(spec: StateSpec, caches: Mapping[str, Any], past: int) -> dict[str, Any]:
    """The caches as if they held `past` tokens. Their content does not matter to a warm-up."""
    found = {}
    for name, x in caches.items():
        axis = spec.growing.get(name)
        shape = x.shape if axis is None else with_axis(x.shape, axis, past)
        is_stored = isinstance(x, KVCacheEntry)
        found[name] = (
            KVCacheEntry(x.type._replace(shape=shape)) if is_stored else zeros(x.dtype, shape)
        )
    return found
