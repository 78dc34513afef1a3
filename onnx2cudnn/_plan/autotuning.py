"""Times the candidates for one partition, a round at a time, and picks the quickest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from onnx2cudnn._backends.candidates import Candidate, rank
from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._plan.choice import Choice
from onnx2cudnn._plan.tuning_device import Stopwatch
from onnx2cudnn._program.plan import NoPlan, Plan
from onnx2cudnn._util.errors import DeviceError

# What building gave for a piece of a partition: its plans, and what failed.
Built: TypeAlias = Callable[[Partition, Family], Sequence[Plan | NoPlan]]


class _Timed(NamedTuple):
    candidate: Candidate
    plans: list[Plan]  # the quickest for each piece
    seconds: float

    @property
    def cost(self) -> float:
        """Its time, with a penalty if it is split.

        Pieces timed apart look better than they are: in a model each also costs a launch, and the
        value between them evicts others from the cache.
        """
        return self.seconds if len(self.plans) == 1 else self.seconds * 1.15 + 1e-6


class Tuner:
    """The autotuning of one partition.

    A plan that fails to build or to run is dropped, and its family's entry in `declined` says so.
    Where a whole round fails, the next is tried.
    """

    def __init__(self, request: Request) -> None:
        self.request, ranking = request, rank(request)
        self._rounds = list(ranking.rounds)
        self._declined, self._why_not_cudnn = dict(ranking.declined), ranking.why_not_cudnn

    @property
    def this_round(self) -> Sequence[Candidate]:
        """The candidates of this round."""
        if not self._rounds:
            reasons = "".join(f"\n  {name}: {why}" for name, why in self._declined.items())
            raise DeviceError(f"nothing can run a {self.request.partition.kind}{reasons}")
        return self._rounds[0]

    def pick(self, built: Built, stopwatch: Stopwatch) -> Choice | None:
        """Times this round's candidates and picks one, or gives None if all of them failed."""
        # Libraries go first, so that their numbers are what a generated kernel is held to.
        this_round = sorted(self._rounds.pop(0), key=lambda each: each.family.backend == "kernel")
        viable = {each: pieces for each in this_round if (pieces := self._built(each, built))}
        results = [
            timed
            for candidate, pieces in viable.items()
            if (timed := self._timed(candidate, pieces, stopwatch, alone=len(viable) == 1))
        ]
        if not results:
            return None
        winner = min(results, key=lambda timed: timed.cost)
        why = self._why_not_cudnn
        if fused := next((timed for timed in results if timed.candidate.is_whole_cudnn), None):
            ours, cudnn = winner.seconds * 1e6, fused.seconds * 1e6
            why = f"timed at {ours:.1f} us, against {cudnn:.1f} us as one cuDNN plan"
        return Choice(winner.candidate, winner.plans, why, self._declined)

    def _built(
        self, candidate: Candidate, built: Built
    ) -> list[tuple[Partition, list[Plan]]] | None:
        """The plans for each piece, if every piece has some."""
        pieces = []
        for piece, row in candidate.pieces(self.request.partition):
            plans = []
            for result in built(piece, row.family):
                if isinstance(result, NoPlan):
                    self._drop(candidate, result)
                else:
                    plans.append(result)
            if not plans:
                return None
            pieces.append((piece, plans))
        return pieces

    def _timed(
        self,
        candidate: Candidate,
        pieces: Sequence[tuple[Partition, list[Plan]]],
        stopwatch: Stopwatch,
        alone: bool,
    ) -> _Timed | None:
        quickest, total = [], 0.0
        for piece, plans in pieces:
            if alone and len(plans) == 1:
                quickest.append(plans[0])
                continue
            times: dict[Plan, float] = {}
            for plan, result in zip(plans, stopwatch.time(piece, plans), strict=True):
                if isinstance(result, NoPlan):
                    self._drop(candidate, result)
                else:
                    times[plan] = result
            if not times:
                return None
            quickest.append(min(times, key=times.__getitem__))
            total += times[quickest[-1]]
        return _Timed(candidate, quickest, total)

    def _drop(self, candidate: Candidate, failure: NoPlan) -> None:
        self._declined[candidate.family.name] = str(failure)
        if candidate.is_whole_cudnn:
            self._why_not_cudnn = str(failure)
