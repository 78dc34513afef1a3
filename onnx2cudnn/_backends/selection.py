"""Chooses how each partition runs: by rule with no GPU, and by building and timing with one."""

from __future__ import annotations

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TypeAlias, TypeVar

from onnx2cudnn._backends.base import EFFORTS, HURRIED, Backend, BackendName, Declined, Effort, Plan
from onnx2cudnn._backends.choice import Choice, SavedChoices, Step
from onnx2cudnn._backends.cublas import CublasBackend
from onnx2cudnn._backends.cudnn.backend import CudnnBackend
from onnx2cudnn._backends.direction import alternate_directions
from onnx2cudnn._backends.kernels.backend import KernelBackend
from onnx2cudnn._backends.timing import Stopwatch
from onnx2cudnn._backends.ways import Way, rank
from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._errors import DeviceError
from onnx2cudnn._options import Options
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn._threads import COMPILING, thread_pool

# Called with the number of builds finished, and the number known to be needed.
Progress: TypeAlias = Callable[[int, int], None]

T = TypeVar("T")
R = TypeVar("R")

_REMEMBERED_CHOICES = 4096
_FEW_KERNELS = 20


def predict(partitions: Sequence[Partition], options: Options, hurried: bool) -> list[Step]:
    steps = []
    choices: dict[Hashable, Choice] = {}
    for partition in partitions:
        if (choice := choices.get(partition.signature)) is None:
            ways, why = rank(partition, options, hurried)
            choice = choices[partition.signature] = Choice(ways[0], why)
        steps += choice.steps(partition)
    return steps


def _handicapped(seconds: float, pieces: int) -> float:
    """Pieces timed apart look better than they are: in a model each also costs a launch, and the
    value between them evicts others from the cache."""
    return seconds if pieces == 1 else seconds * 1.15 + 1e-6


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
        self._saved = SavedChoices(stream.gpu, options, self._backends)
        self._choices: OrderedDict[tuple[Hashable, bool], Choice] = OrderedDict()

    def select(
        self, partitions: Sequence[Partition], hurried: bool, progress: Progress | None
    ) -> list[Step]:
        # Hashing a signature is slow, so each gets a number.
        numbers: dict[Hashable, int] = {}
        kinds = [numbers.setdefault(partition.signature, len(numbers)) for partition in partitions]
        examples = dict(zip(kinds, partitions, strict=True))
        choices = {
            kind: found for kind, p in examples.items() if (found := self._recall(p, hurried))
        }
        unknown = {kind: p for kind, p in examples.items() if kind not in choices}
        for kind, choice in self._choose(
            unknown, HURRIED if hurried else EFFORTS[self._options.tune], progress
        ):
            choices[kind] = self._choices[examples[kind].signature, hurried] = choice
        while len(self._choices) > _REMEMBERED_CHOICES:
            self._choices.popitem(last=False)
        return alternate_directions(
            step
            for kind, p in zip(kinds, partitions, strict=True)
            for step in choices[kind].steps(p)
        )

    def _choose(
        self, partitions: Mapping[int, Partition], effort: Effort, progress: Progress | None
    ) -> Iterator[tuple[int, Choice]]:
        restored = (
            self._each(partitions.values(), self._saved.load, None) if effort.specialise else []
        )
        found = {kind: choice for kind, choice in zip(partitions, restored, strict=False) if choice}
        yield from found.items()
        contests = {
            kind: _Contest(p, self._options, effort)
            for kind, p in partitions.items()
            if kind not in found
        }
        with closing(Stopwatch(self._stream)) as stopwatch:
            while contests:
                entries = {kind: contest.next_ways() for kind, contest in contests.items()}
                jobs = {
                    (piece.signature, backend): (piece, backend)
                    for kind, ways in entries.items()
                    for way in ways
                    for piece, backend in way.pieces(partitions[kind])
                }
                many = sum(backend == "kernel" for _, backend in jobs) > _FEW_KERNELS
                build = functools.partial(self._build, effort, many)
                # A hurried build is too little work to pay for threads.
                results = (
                    self._each(jobs.values(), build, progress)
                    if effort.specialise
                    else map(build, jobs.values())
                )
                built = dict(zip(jobs, results, strict=True))
                for kind, ways in entries.items():
                    if choice := self._judge(contests[kind], ways, built, stopwatch):
                        del contests[kind]
                        if effort.specialise:
                            self._saved.store(partitions[kind], choice)
                        yield kind, choice

    def _recall(self, partition: Partition, hurried: bool) -> Choice | None:
        for key in ((partition.signature, False), (partition.signature, hurried)):
            if choice := self._choices.get(key):
                self._choices.move_to_end(key)
                return choice
        return None

    def _build(
        self, effort: Effort, many_kernels: bool, job: tuple[Partition, BackendName]
    ) -> list[Plan] | Declined:
        partition, backend = job
        if many_kernels and backend == "kernel":
            effort = effort.among_many()
        try:
            return self._backends[backend].build(partition, effort)
        except Declined as declined:
            return declined.with_traceback(None)

    def _each(
        self, items: Collection[T], work: Callable[[T], R], progress: Progress | None
    ) -> list[R]:
        """Works on threads, each of which needs the GPU's context."""

        def in_context(item: T) -> R:
            with self._stream.gpu:
                return work(item)

        results: list[R] = []
        threads = thread_pool(COMPILING)
        try:
            for result in threads.map(in_context, items):
                results.append(result)
                if progress:
                    progress(len(results), len(items))
        finally:
            threads.shutdown(cancel_futures=True)
        return results

    def _judge(
        self,
        contest: _Contest,
        ways: list[Way],
        built: Mapping[_Job, list[Plan] | Declined],
        stopwatch: Stopwatch,
    ) -> Choice | None:
        viable: dict[Way, list[tuple[Partition, list[Plan]]]] = {}
        # Libraries go first, so that their numbers are what a generated kernel is held to.
        for way in sorted(ways, key=lambda way: way.backend == "kernel"):
            results = [
                (piece, built[piece.signature, backend])
                for piece, backend in way.pieces(contest.partition)
            ]
            if declined := next((r for _, r in results if isinstance(r, Declined)), None):
                if way.is_whole_cudnn(contest.partition) or not contest.why_not_cudnn:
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
        winner = min(seconds, key=lambda way: _handicapped(seconds[way], len(viable[way])))
        why = contest.why_not_cudnn
        if seconds[winner] == math.inf:
            return None
        for way in (way for way in seconds if way.is_whole_cudnn(contest.partition)):
            ours, cudnn = seconds[winner] * 1e6, seconds[way] * 1e6
            why = f"timed at {ours:.1f} us, against {cudnn:.1f} us as one cuDNN plan"
        return Choice(winner, why, [plan for _, plan in fastest[winner]])

    def close(self) -> None:
        self._choices.clear()
        for backend in self._backends.values():
            backend.close()
