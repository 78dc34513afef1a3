"""The outcome of autotuning, and the steps of a program that it gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from onnx2cudnn._backends.candidates import Candidate
from onnx2cudnn._backends.family import Backend
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._program.plan import Plan

# A step with symbolic sizes either runs at its bucket's capacity, or reads its true sizes.
Serving: TypeAlias = Literal["prefix", "sized"]


@dataclass(frozen=True, eq=False)
class Step:
    """A partition and what runs it. `declined` says why other families do not, by their names."""

    partition: Partition
    backend: Backend
    plan: Plan
    reason: str = ""
    declined: Mapping[str, str] = field(default_factory=dict)
    serves: Serving | None = None


@dataclass(frozen=True, eq=False)
class Choice:
    """A candidate, with a plan for each of its pieces. It suits any partition of one signature."""

    candidate: Candidate
    plans: Sequence[Plan]
    why_not_cudnn: str
    declined: Mapping[str, str]

    def steps(self, partition: Partition, serves: Serving | None = None) -> list[Step]:
        why = "" if self.candidate.is_whole_cudnn else self.why_not_cudnn
        steps = []
        for (piece, row), plan in zip(self.candidate.pieces(partition), self.plans, strict=True):
            is_off_cudnn = why and row.family.backend != "cudnn"
            reason = f"{why}; {piece.reason}" if is_off_cudnn else piece.reason
            steps.append(Step(piece, row.family.backend, plan, reason, self.declined, serves))
        return steps
