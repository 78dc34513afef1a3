"""Chooses how each partition runs: by rule with no GPU, and by building and timing with one."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from onnx2cudnn._backends.candidates import rank
from onnx2cudnn._backends.effort import GENERIC
from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.ranking import Priority
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._plan.autotuning import Tuner
from onnx2cudnn._plan.choice import Choice
from onnx2cudnn._plan.tuning_cache import TuningCache
from onnx2cudnn._plan.tuning_device import TuningDevice, build_tasks
from onnx2cudnn._plan.work import Work
from onnx2cudnn._program.plan import NoPlan, Plan
from onnx2cudnn._util.threads import COMPILING, thread_pool

# Called with the number of builds finished, and the number known to be needed.
Progress: TypeAlias = Callable[[int, int], None]

_Task: TypeAlias = Callable[[], Sequence[Plan | NoPlan]]

T = TypeVar("T")

_REMEMBERED_CHOICES = 4096


def predict(requests: Sequence[Request]) -> list[Choice]:
    """The likeliest candidate for each partition, with plans for the CPU executor."""
    choices: dict[Hashable, Choice] = {}
    for request in requests:
        if (partition := request.partition).signature not in choices:
            best = (ranking := rank(request)).candidates[0]
            plans = [Plan("NumPy", (piece,)) for piece, _ in best.pieces(partition)]
            choice = Choice(best, plans, ranking.why_not_cudnn, ranking.declined)
            choices[partition.signature] = choice
    return [choices[request.partition.signature] for request in requests]


class Selector:
    """Builds, times and remembers the choice for each partition.

    Equal partitions are built once, within a program and from one input shape to the next.
    """

    def __init__(
        self,
        tuning_device: TuningDevice,
        bundled: Mapping[str, Any],
        progress: Progress | None,
    ) -> None:
        self._device, self._progress = tuning_device, progress
        self.saved = TuningCache(tuning_device, bundled)
        # By signature, and by whether they are specialised to their sizes.
        self._remembered: OrderedDict[tuple[Hashable, bool], Choice] = OrderedDict()

    def select(self, requests: Sequence[Request]) -> Work[list[Choice]]:
        # Hashing a signature is slow, so the first request of each stands for it.
        firsts: dict[Hashable, Request] = {}
        examples = [firsts.setdefault(each.partition.signature, each) for each in requests]
        choices = {x.partition: found for x in firsts.values() if (found := self._recall(x))}
        wanted = [each for each in firsts.values() if each.partition not in choices]
        choices |= yield from self._choose(wanted)
        for each in wanted:
            key = each.partition.signature, each.effort.specialise
            self._remembered[key] = choices[each.partition]
        while len(self._remembered) > _REMEMBERED_CHOICES:
            self._remembered.popitem(last=False)
        return [choices[example.partition] for example in examples]

    def clear(self) -> None:
        self._remembered.clear()

    def _recall(self, request: Request) -> Choice | None:
        signature = request.partition.signature
        for key in ((signature, True), (signature, request.effort.specialise)):
            if choice := self._remembered.get(key):
                self._remembered.move_to_end(key)
                return choice
        return None

    def _choose(self, requests: Sequence[Request]) -> Work[dict[Partition, Choice]]:
        chosen = {}
        if kept := [each for each in requests if each.effort != GENERIC]:
            loads = (functools.partial(self.saved.load, request) for request in kept)
            saved = zip(kept, (yield from self._on_threads(loads)), strict=True)
            chosen = {request.partition: choice for request, choice in saved if choice}
        tuners = [Tuner(request) for request in requests if request.partition not in chosen]

        with closing(self._device.stopwatch()) as stopwatch:
            while tuners:
                built = yield from self._build_round(tuners)
                for tuner in tuners:
                    if choice := tuner.pick(built.of, stopwatch):
                        chosen[tuner.request.partition] = choice
                        if tuner.request.effort != GENERIC:
                            self.saved.store(tuner.request, choice)
                    yield None
                tuners = [each for each in tuners if each.request.partition not in chosen]
        return chosen

    def _build_round(self, tuners: Sequence[Tuner]) -> Work[_Round]:
        jobs = {
            (piece.signature, row.family.name): (
                row,
                replace(tuner.request, partition=piece, is_favourite=not place),
            )
            for tuner in tuners
            for place, candidate in enumerate(tuner.this_round)
            for piece, row in candidate.pieces(tuner.request.partition)
        }
        generated = {
            signature
            for (signature, _), (row, request) in jobs.items()
            if row.family.variants and request.effort.tunes
        }
        every: list[tuple[tuple[Hashable, str], _Task]] = []
        firsts: dict[Hashable, _Task] = {}

        def first_tasks() -> Iterator[_Task]:
            """Side by side, those with one kernel in common would each compile it."""
            for job, (row, request) in jobs.items():
                if row.family.variants:
                    request = replace(request, effort=request.effort.among(len(generated)))
                for compiled, build in build_tasks(self._device, row, request):
                    every.append((job, task := functools.partial(_attempt, build)))
                    if firsts.setdefault(compiled, task) is task:
                        yield task

        # Generic kernels and precompiled engines are too quick to be worth a progress bar.
        compiles = any(each.priority is Priority.COMPILED for c in tuners for each in c.this_round)
        is_slow = compiles or any(each.request.effort != GENERIC for each in tuners)
        progress = self._progress if is_slow else None
        results = yield from self._on_threads(first_tasks(), progress)
        done = dict(zip(firsts.values(), results, strict=True))
        built = _Round({job: [] for job in jobs})
        for job, task in every:
            built[job] += done[task] if task in done else task()
            yield None
        return built

    def _on_threads(
        self, tasks: Iterable[Callable[[], T]], progress: Progress | None = None
    ) -> Work[list[T]]:
        def on_device(task: Callable[[], T]) -> T:
            with self._device:
                return task()

        results: list[T] = []
        threads = thread_pool(COMPILING)
        try:
            futures = []
            for task in tasks:
                futures.append(threads.submit(on_device, task))
                yield None
            for future in futures:
                yield future
                results.append(future.result())
                if progress:
                    progress(len(results), len(futures))
        finally:
            threads.shutdown(cancel_futures=True)
        return results


class _Round(dict[tuple[Hashable, str], list[Plan | NoPlan]]):
    """What was built, by a piece's signature and a family's name."""

    def of(self, piece: Partition, family: Family) -> list[Plan | NoPlan]:
        return self[piece.signature, family.name]


def _attempt(task: Callable[[], list[Plan]]) -> Sequence[Plan | NoPlan]:
    try:
        return task()
    except NoPlan as failure:
        return [failure.with_traceback(None)]
