"""Chooses how each partition runs: by rule with no GPU, and by building and timing with one."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import TypeAlias

from onnx2cudnn._backends.base import EFFORTS, HURRIED, Backend, BackendName, Declined, Effort, Plan
from onnx2cudnn._backends.cublas import CublasBackend
from onnx2cudnn._backends.cudnn.backend import CudnnBackend
from onnx2cudnn._backends.kernels.backend import KernelBackend
from onnx2cudnn._backends.timing import Stopwatch
from onnx2cudnn._backends.ways import Way, rank
from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._errors import DeviceError
from onnx2cudnn._options import Options
from onnx2cudnn._partition.partition import Partition

# Called with the number of builds finished, and the number known to be needed.
Progress: TypeAlias = Callable[[int, int], None]

_REMEMBERED_CHOICES = 4096


@dataclass(frozen=True, eq=False)
class Step:
    """A partition and what runs it. There is no plan where no GPU was asked."""

    partition: Partition
    backend: BackendName
    reason: str
    plan: Plan | None = None

    @property
    def workspace_bytes(self) -> int:
        return self.plan.workspace_bytes if self.plan else 0


@dataclass(frozen=True)
class _Choice:
    way: Way
    why_not_cudnn: str
    plans: Sequence[Plan | None] = (None, None)

    def steps(self, partition: Partition) -> list[Step]:
        why = (
            ""
            if self.way.backend == "cudnn" and self.way.length == len(partition.nodes)
            else self.why_not_cudnn
        )
        return [
            Step(piece, backend, "; ".join(filter(None, (why, piece.reason))), plan)
            for (piece, backend), plan in zip(self.way.pieces(partition), self.plans, strict=False)
        ]


def predict(partitions: Sequence[Partition], options: Options, hurried: bool) -> list[Step]:
    steps = []
    for partition in partitions:
        ways, why = rank(partition, options, hurried)
        steps += _Choice(ways[0], why).steps(partition)
    return steps


class _Contest:
    """The ways still open to one partition."""

    def __init__(self, partition: Partition, options: Options, effort: Effort) -> None:
        self.partition = partition
        self.untried, self.why_not_cudnn = rank(partition, options, not effort.specialise)
        self._tuning = effort.candidates > 1

    def next_ways(self) -> list[Way]:
        if not self.untried:
            raise DeviceError(f"nothing can run a {self.partition.kind}: {self.why_not_cudnn}")
        ways = [way for way in self.untried if way.contender and self._tuning] or self.untried[:1]
        self.untried = [way for way in self.untried if way not in ways]
        return ways

    def is_whole_cudnn(self, way: Way) -> bool:
        return way.backend == "cudnn" and way.length == len(self.partition.nodes)


_Job: TypeAlias = tuple[Hashable, BackendName]


class Selector:
    """Equal partitions are built once, within a program and from one input shape to the next."""

    def __init__(self, stream: Stream, options: Options) -> None:
        self._stream, self._options = stream, options
        self.kernels = KernelBackend(stream)
        self._backends: dict[BackendName, Backend] = {
            "kernel": self.kernels,
            "cublas": CublasBackend(stream, options),
            "cudnn": CudnnBackend(stream, options, self.kernels),
        }
        self._choices: OrderedDict[tuple[Hashable, bool], _Choice] = OrderedDict()

    def select(
        self, partitions: Sequence[Partition], hurried: bool, progress: Progress | None
    ) -> list[Step]:
        effort = HURRIED if hurried else EFFORTS[self._options.tune]
        numbers: dict[
            Hashable, int
        ] = {}  # hashing a signature is slow, so each is hashed once here
        kinds = [numbers.setdefault(partition.signature, len(numbers)) for partition in partitions]
        examples = dict(zip(kinds, partitions, strict=True))
        choices = {kind: self._recall(example, hurried) for kind, example in examples.items()}
        open_contests = {
            kind: _Contest(examples[kind], self._options, effort)
            for kind, choice in choices.items()
            if not choice
        }
        with closing(Stopwatch(self._stream)) as stopwatch:
            while open_contests:
                entries = {kind: contest.next_ways() for kind, contest in open_contests.items()}
                jobs = {
                    (piece.signature, backend): piece
                    for kind, ways in entries.items()
                    for way in ways
                    for piece, backend in way.pieces(examples[kind])
                }
                built = self._build(jobs, effort, progress)
                for kind, ways in entries.items():
                    if choice := self._judge(open_contests[kind], ways, built, stopwatch):
                        choices[kind] = self._choices[examples[kind].signature, hurried] = choice
                        del open_contests[kind]
        while len(self._choices) > _REMEMBERED_CHOICES:
            self._choices.popitem(last=False)
        return [
            step
            for kind, partition in zip(kinds, partitions, strict=True)
            if (chosen := choices[kind])
            for step in chosen.steps(partition)
        ]

    def _recall(self, partition: Partition, hurried: bool) -> _Choice | None:
        for key in ((partition.signature, False), (partition.signature, hurried)):
            if choice := self._choices.get(key):
                self._choices.move_to_end(key)
                return choice
        return None

    def _build(
        self, jobs: Mapping[_Job, Partition], effort: Effort, progress: Progress | None
    ) -> dict[_Job, list[Plan] | Declined]:
        def build(job: _Job) -> list[Plan] | Declined:
            with self._stream.gpu:
                try:
                    return self._backends[job[1]].build(jobs[job], effort)
                except Declined as declined:
                    return declined.with_traceback(None)

        if not effort.specialise or len(jobs) == 1:  # too little work to pay for threads
            return {job: build(job) for job in jobs}
        built = {}
        threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16))
        try:
            for job, result in zip(jobs, threads.map(build, jobs), strict=True):
                built[job] = result
                if progress:
                    progress(len(built), len(jobs))
        finally:
            threads.shutdown(cancel_futures=True)
        return built

    def _judge(
        self,
        contest: _Contest,
        ways: list[Way],
        built: Mapping[_Job, list[Plan] | Declined],
        stopwatch: Stopwatch,
    ) -> _Choice | None:
        viable: dict[Way, list[tuple[Partition, list[Plan]]]] = {}
        for way in ways:
            results = [
                (piece, built[piece.signature, backend])
                for piece, backend in way.pieces(contest.partition)
            ]
            if declined := next((r for _, r in results if isinstance(r, Declined)), None):
                if contest.is_whole_cudnn(way) or not contest.why_not_cudnn:
                    contest.why_not_cudnn = str(declined)
            else:
                viable[way] = [(piece, r) for piece, r in results if isinstance(r, list)]
        if not viable:
            return None

        fastest: dict[Way, list[tuple[float, Plan]]] = {}
        for way, pieces in viable.items():
            fastest[way] = [
                min(
                    zip(stopwatch.time(piece, plans), plans, strict=True),
                    key=lambda timed: timed[0],
                )
                if len(viable) > 1 or len(plans) > 1
                else (0, plans[0])
                for piece, plans in pieces
            ]
        seconds = {way: sum(time for time, _ in timed) for way, timed in fastest.items()}
        winner, why = min(seconds, key=seconds.__getitem__), contest.why_not_cudnn
        for way in filter(contest.is_whole_cudnn, seconds):
            why = f"timed at {seconds[winner] * 1e6:.1f} us, against {seconds[way] * 1e6:.1f} us as one cuDNN plan"
        return _Choice(winner, why, [plan for _, plan in fastest[winner]])

    def close(self) -> None:
        self._choices.clear()
        for backend in self._backends.values():
            backend.close()
