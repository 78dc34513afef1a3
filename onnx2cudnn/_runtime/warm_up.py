"""Prepares a decoder for ranges of prompts, and for the generations that follow them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np

from onnx2cudnn._importer.model import Block
from onnx2cudnn._importer.state.spec import StateSpec
from onnx2cudnn._ir.dims import Interval, coarse_rung_of
from onnx2cudnn._ir.types import BOOL, Shape, with_axis
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.decode.state import StateRunner, zeros
from onnx2cudnn._runtime.dry_run import DummyInputs, TrackingExecutor
from onnx2cudnn._runtime.executor import Executor, entry_of
from onnx2cudnn._runtime.kv_cache.store import KVCacheEntry
from onnx2cudnn._runtime.programs.engine import Purpose
from onnx2cudnn._runtime.programs.policy import RUNS_UNTIL_CAPTURED
from onnx2cudnn._runtime.ranges import Ranges, Shapes, check_bucket_count, rungs
from onnx2cudnn._util.errors import InputError, ModelError

_TOTAL = object()
_USUAL_LENGTH = 512  # of a cache, where no range gives it


class _Spans:
    """The sizes that vary on their own, by a name, and which of them count tokens."""

    def __init__(self, spec: StateSpec, ranges: Ranges) -> None:
        _, new, total = spec.lengths
        self._names: dict[str, list[Hashable]] = {x.name: [] for x in spec.fed}
        self.spans: dict[Hashable, Interval] = {}
        for x in spec.fed:
            for axis, span in enumerate(ranges[x.name]):
                size = x.shape[axis] if x.shape else None
                name = size if isinstance(size, str) else (axis, span)
                self._names[x.name].append(_TOTAL if (x.name, axis) in total else name)
            self.spans |= zip(self._names[x.name], ranges[x.name], strict=True)
        self.new = new and self._names[new[0]][new[1]]
        self.tokens = self.spans.pop(self.new, (1, 1))
        totals = [self.spans.pop(_TOTAL)[1]] if total else []
        pasts = [ranges[x][axis][1] for x, axis in spec.growing.items() if x in ranges]
        self.total = min(totals, default=max(pasts, default=_USUAL_LENGTH) + self.tokens[1])
        self.past = max(pasts, default=self.total - 1)

    def steps(self) -> Iterator[tuple[int, int]]:
        """Counts of new and past tokens at both ends of each bucket, from the largest down."""
        for fewest, most in rungs(*self.tokens):
            for low, high in rungs(0, min(self.past, self.total - fewest), coarse_rung_of):
                count = min(most, self.total - low)
                yield from dict.fromkeys([(count, min(high, self.total - count)), (fewest, low)])

    def shapes(self, others: Mapping[Hashable, int], count: int, past: int) -> dict[str, Shape]:
        sizes = {**others, self.new: count, _TOTAL: past + count}
        return {name: tuple(map(sizes.__getitem__, axes)) for name, axes in self._names.items()}


def cover_generations(
    context: Context,
    spec: StateSpec,
    ranges: Ranges,
    request_at: Callable[[Shapes], DummyInputs],
) -> None:
    """Builds what a state needs. If `ranges` has the caches too, also what a plain run needs."""
    lengths = _Spans(spec, ranges)
    steps = list(lengths.steps())
    ladders = [[high for _, high in rungs(*span)] for span in lengths.spans.values()]
    settings = [dict(zip(lengths.spans, each, strict=True)) for each in itertools.product(*ladders)]
    check_bucket_count(len(settings) * -(-len(steps) // 2))

    def fed_at(others: Mapping[Hashable, int], count: int, past: int) -> dict[str, Any]:
        fed: dict[str, Any] = request_at(lengths.shapes(others, count, past)).sample()
        flags = (name for name, x in fed.items() if np.size(x) == 1 and x.dtype == BOOL)
        return fed | {name: np.full_like(fed[name], past > 0) for name in flags}

    with closing(StateRunner(context, spec, None)) as runner:
        executor = TrackingExecutor(context, Purpose.PREPARE_RANGE, store=runner.store)
        plain, stateful = [], []
        for others in settings:
            given = {x: ranges[x] for x in spec.constant if x in ranges}
            constant = request_at({x: tuple(high for _, high in given[x]) for x in given}).sample()
            prompt = runner.live(
                fed_at(others, min(lengths.tokens[1], lengths.total), 0) | constant
            )
            _, caches = runner.results(executor, prompt)
            for count, past in steps:
                fed, held = fed_at(others, count, past), _at_length(spec, caches, past)
                stateful.append(runner.live(fed | (held if past else constant)))
                plain.append(runner.live(fed | _dense(held)) | fed)
        if not spec.growing.keys().isdisjoint(ranges):
            _rehearse(
                TrackingExecutor(context, Purpose.PREPARE_RANGE), context.engine.model.main, plain
            )
        _rehearse(executor, spec.block, stateful)


def longest_step(spec: StateSpec, greatest: Shapes) -> dict[str, Shape]:
    """The greatest shapes, with the caches cut to what the mask leaves of them."""
    past, new, total = spec.lengths
    shapes = dict(greatest)
    if new and total:
        left = max(min(shapes[name][axis] for name, axis in total) - shapes[new[0]][new[1]], 0)
        shapes |= {name: with_axis(shapes[name], axis, left) for name, axis in past}
    return shapes


def _at_length(spec: StateSpec, caches: Mapping[str, Any], past: int) -> dict[str, Any]:
    """As if so many tokens had come. What a store holds matters to no warm_up."""
    found = {}
    for name, x in caches.items():
        axis = spec.growing.get(name)
        shape = x.shape if axis is None else with_axis(x.shape, axis, past)
        is_held = isinstance(x, KVCacheEntry)
        found[name] = (
            KVCacheEntry(x.type._replace(shape=shape)) if is_held else zeros(x.dtype, shape)
        )
    return found


def _dense(caches: Mapping[str, Any]) -> dict[str, Any]:
    return {name: zeros(x.dtype, x.shape) for name, x in caches.items()}


def _rehearse(executor: Executor, block: Block, runs: Sequence[dict[str, Any]]) -> None:
    """Runs each often enough that no request has to bind or capture it."""
    context, entries = executor.context, []
    for live in runs:
        with suppress(ModelError, InputError):  # not every length need suit the model
            context.engine.templates.fit(entry := entry_of(block, live), ())
            entries.append(entry)
    context.with_room(context.engine.choose_ahead, entries)
    for live in runs:
        with suppress(ModelError, InputError):
            for _ in range(RUNS_UNTIL_CAPTURED if context.engine.selector else 1):
                executor.run(block, live)
        context.device.abandon()
