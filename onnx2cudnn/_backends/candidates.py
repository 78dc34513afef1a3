"""Asks an architecture's families about one partition, and orders their answers for tuning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx2cudnn._backends import cudnn
from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.ranking import POINTWISE, Priority, Row, table_for
from onnx2cudnn._compile.partition.partition import INLINED, Partition
from onnx2cudnn._ir.declined import Declined

_STATIC = Declined(
    "its sizes vary, and a library would need a plan and padded copies for each bucket"
)
_GROUPED = "one launch does the work of several, and stores less between them"
_COMPILING = "cuDNN would take about a second to compile it, and this shape is not being tuned"


@dataclass(frozen=True)
class Candidate:
    """One way to run a partition.

    The family of `row` runs the first `length` nodes, and a pointwise kernel any others.
    """

    row: Row
    length: int
    priority: Priority

    @property
    def family(self) -> Family:
        return self.row.family

    @property
    def is_whole_cudnn(self) -> bool:
        return self.family is cudnn.FUSED

    def pieces(self, partition: Partition) -> list[tuple[Partition, Row]]:
        if self.length == len(partition.nodes):
            return [(partition, self.row)]
        first_left = partition.nodes[self.length].op.name
        head, rest = partition.split(
            self.length, f"ends here: the {first_left} that follows runs in a kernel of its own"
        )
        return [(head, self.row), (rest, POINTWISE)]


@dataclass(frozen=True)
class Ranking:
    """A partition's candidates in the order that tuning tries them.

    `rounds` are tried in order, until one gives a plan. Those of a round are timed together.
    """

    rounds: Sequence[Sequence[Candidate]]
    declined: Mapping[str, str]  # each family's reason, by its name
    why_not_cudnn: str  # why one cuDNN plan is not the first candidate

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for together in self.rounds for candidate in together]


def rank(request: Request) -> Ranking:
    """Orders a partition's candidates, from rules alone. It needs no GPU."""
    offered, declined = _ask_families(request)
    offered.sort(key=lambda candidate: _precedence(candidate, request))
    fused = next((candidate for candidate in offered if candidate.is_whole_cudnn), None)
    if fused and request.options.prefer == "cudnn":
        first_round = [fused]
        is_transposed = request.partition.kind == "conv_transpose"
        if request.effort.tunes and (fused.priority is Priority.BUILT_IN or is_transposed):
            # Depthwise and transposed convolutions have quicker engines bare than with a bias.
            splits = (each for each in offered if each.family is cudnn.SPLIT)
            first_round += [each for each in splits if each.priority is Priority.SPLIT]
    elif request.effort.tunes:
        first_round = [each for each in offered if _is_worth_timing(each, offered[0], request)]
    else:
        first_round = offered[:1]
    later_rounds = [[candidate] for candidate in offered if candidate not in first_round]

    if not fused:
        why_not_cudnn = declined[cudnn.FUSED.name]
    elif (best := first_round[0]) is fused:
        why_not_cudnn = ""
    else:
        why_not_cudnn = (best.priority < fused.priority and best.row.reason) or _COMPILING
    return Ranking([first_round, *later_rounds], declined, why_not_cudnn)


def why_not_fused(request: Request) -> str | None:
    """A group cannot be timed against its members, so its kernel must nearly always win."""
    offered, declined = _ask_families(request)
    if request.options.prefer == "cudnn" and not any(x.is_whole_cudnn for x in offered):
        return "cuDNN is preferred, and does not take it"
    if any(each.priority <= Priority.LIKELY for each in offered):
        return None
    reasons = (why for name, why in declined.items() if name != cudnn.FUSED.name)
    return next(reasons, "it would seldom be quicker")


def _ask_families(request: Request) -> tuple[list[Candidate], dict[str, str]]:
    partition = request.partition
    leading_op = (partition.anchor or partition.nodes[0]).op
    offered: list[Candidate] = []
    declined = {} if partition.group in (None, cudnn.FUSED.group) else {cudnn.FUSED.name: _GROUPED}
    for family, rows in table_for(request.target.architecture).items():
        if partition.group not in (None, family.group):
            continue
        if partition.group in (None, INLINED) and not isinstance(leading_op, family.anchors):
            continue
        if why := _STATIC if partition.bucket and not family.sized else family.supports(request):
            declined[family.name] = why.reason
            continue
        rivals = {None, *(each.family.name for each in offered)}
        row = next(x for x in rows if x.beside in rivals and (not x.when or x.when(request)))
        if row.priority is Priority.NEVER:
            declined[family.name] = row.reason
            continue
        for position, length in enumerate(family.lengths(request)):
            offered.append(Candidate(row, length, Priority.FALLBACK if position else row.priority))
    return offered, declined


def _precedence(candidate: Candidate, request: Request) -> tuple[Priority, bool]:
    """The key that candidates are sorted by.

    A generic program is wanted at once, so what cuDNN must compile goes behind all rivals.
    """
    if candidate.priority is Priority.COMPILED and not request.effort.specialise:
        return Priority.RIVAL, True
    return candidate.priority, False


def _is_worth_timing(candidate: Candidate, best: Candidate, request: Request) -> bool:
    if candidate is best:
        return True
    if best.priority is Priority.ALWAYS or candidate.priority is Priority.FALLBACK:
        return False
    # At a bucket's capacity a library may look quicker, but it also computes all the spare rows.
    is_library = candidate.family.backend != "kernel"
    if is_library and best.priority is Priority.LIKELY and request.partition.is_capacity:
        return request.effort.is_exhaustive
    if candidate.priority in (Priority.COMPILED, Priority.SPLIT):
        return best.priority >= Priority.COMPILED or request.effort.is_exhaustive
    return True
