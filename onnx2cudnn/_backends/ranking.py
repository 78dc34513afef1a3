"""Every family that can run a partition, and the order in which their candidates are tried."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx2cudnn._backends import cublas, cudnn
from onnx2cudnn._backends.family import Family, Request, Standing
from onnx2cudnn._backends.kernels import pointwise
from onnx2cudnn._backends.kernels.table import FAMILIES as KERNEL_FAMILIES
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir.declined import Declined

# Among candidates of equal standing, an earlier family goes first.
FAMILIES = (cudnn.FUSED, cudnn.SPLIT, cublas.FAMILY, *KERNEL_FAMILIES)

_STATIC = Declined("a library's plan cannot read true sizes from the table")
_GROUPED = "one launch does the work of several, which counts for most in a step of one token"
_GATED = "one kernel runs both products, so that neither is stored"
_COMPILING = "cuDNN would take about a second to compile it, and this shape is not being tuned"


@dataclass(frozen=True)
class Candidate:
    """`family` runs the first `length` nodes, and a pointwise kernel any that are left."""

    family: Family
    length: int
    standing: Standing
    reason: str

    @property
    def is_whole_cudnn(self) -> bool:
        return self.family is cudnn.FUSED

    def pieces(self, partition: Partition) -> list[tuple[Partition, Family]]:
        if self.length == len(partition.nodes):
            return [(partition, self.family)]
        first_left = partition.nodes[self.length].op.name
        head, rest = partition.split(self.length, f"split before {first_left}")
        return [(head, self.family), (rest, pointwise.FAMILY)]


@dataclass(frozen=True)
class Ranking:
    """`rounds` are tried in order, until one gives a plan. Those of a round are timed together."""

    rounds: Sequence[Sequence[Candidate]]
    declined: Mapping[str, str]  # each family's reason, by its name
    why_not_cudnn: str  # why one cuDNN plan is not the first candidate

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for entrants in self.rounds for candidate in entrants]


def rank(request: Request) -> Ranking:
    """From rules alone: it needs no GPU."""
    offered, declined = _ask_families(request)
    offered.sort(key=lambda candidate: _precedence(candidate, request))
    fused = next((candidate for candidate in offered if candidate.is_whole_cudnn), None)
    if fused and request.options.prefer == "cudnn":
        first_round = [fused]
        is_transposed = request.partition.kind == "conv_transpose"
        if request.effort.tunes and (fused.standing is Standing.BUILT_IN or is_transposed):
            # Depthwise and transposed convolutions have quicker engines bare than with a bias.
            splits = (each for each in offered if each.family is cudnn.SPLIT)
            first_round += [each for each in splits if each.standing is Standing.SPLIT]
    elif request.effort.tunes:
        first_round = [each for each in offered if _is_worth_timing(each, offered[0], request)]
    else:
        first_round = offered[:1]
    later_rounds = [[candidate] for candidate in offered if candidate not in first_round]

    if not fused:
        why_not_cudnn = declined[cudnn.FUSED.name]
    elif first_round[0] is fused:
        why_not_cudnn = ""
    else:
        why_not_cudnn = first_round[0].reason if first_round[0].standing < fused.standing else ""
        why_not_cudnn = why_not_cudnn or _COMPILING
    return Ranking([first_round, *later_rounds], declined, why_not_cudnn)


def _ask_families(request: Request) -> tuple[list[Candidate], dict[str, str]]:
    partition = request.partition
    leading_op = (partition.anchor or partition.nodes[0]).op
    offered, declined = [], {}
    for family in FAMILIES:
        if not isinstance(leading_op, family.anchors):
            continue
        if partition.group not in family.groups:
            if family is cudnn.FUSED:
                declined[family.name] = _GATED if partition.group == "gated_matmul" else _GROUPED
            continue
        answer = _STATIC if partition.bucket and not family.sized else family.offer(request)
        if isinstance(answer, Declined):
            declined[family.name] = answer.reason
            continue
        for offer in answer:
            length = offer.length or len(partition.nodes)
            offered.append(Candidate(family, length, offer.standing, offer.reason))
    return offered, declined


def _precedence(candidate: Candidate, request: Request) -> tuple[Standing, bool]:
    """A generic program is wanted at once, so what cuDNN must compile goes behind all rivals."""
    if candidate.standing is Standing.COMPILED and not request.effort.specialise:
        return Standing.RIVAL, True
    return candidate.standing, False


def _is_worth_timing(candidate: Candidate, best: Candidate, request: Request) -> bool:
    if candidate is best:
        return True
    if best.standing is Standing.UNRIVALLED or candidate.standing is Standing.RESERVE:
        return False
    if candidate.standing in (Standing.COMPILED, Standing.SPLIT):
        return best.standing >= Standing.COMPILED or request.effort.is_exhaustive
    return True
