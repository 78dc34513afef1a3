"""A family is a library, or a kind of generated kernel: what it fuses, takes and builds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from onnx2cudnn._backends.effort import Effort
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.ops import Op
from onnx2cudnn._ir.options import Options
from onnx2cudnn._program.kernel import Kernel
from onnx2cudnn._program.plan import Plan

Backend: TypeAlias = Literal["cudnn", "cublas", "kernel"]
Matcher: TypeAlias = Callable[[PartitionGraph, Options, Target], Iterable[Match]]

NEEDS_EXACT_SIZES = Declined("it is compiled for exact sizes, and this shape is not being tuned")


@dataclass(frozen=True)
class Request:
    """A partition to run, with all else that a family's answer may depend on."""

    partition: Partition
    target: Target
    options: Options
    effort: Effort
    is_favourite: bool = True  # whether no other family is likelier to win

    @property
    def exact(self) -> bool:
        """Whether float32 operands must keep all their bits, which rules out TF32."""
        return self.options.precision == "fp32" or self.partition.exact


@dataclass(frozen=True, kw_only=True)
class Family:
    """It knows its own kernels and nothing of its rivals: `ranking.py` sets them in order.

    Attributes:
        anchors: It is asked about a partition whose anchor, or else first op, is one of these.
        group: It is also asked about the groups of this kind, which its `match` finds.
        supports: Why it cannot run a partition, or None if it can.
        variants: For generated kernels, the tilings worth timing: likeliest first, with distinct
            labels, and about as many as the request's effort has `candidates`.
        lengths: For a library, how many of the partition's nodes it could run, best first. A
            pointwise kernel runs the rest.
        sized: Whether its kernels read their sizes at run time, and so can take symbolic ones.
        only_proposes: Whether its groups stay apart in a program where it does not support them, or
            is not likely to win. That always holds unless it is `sized`. Otherwise it must run
            every group that it matches.
        turn: When its groups are found. A later one can take in the groups of an earlier.
    """

    name: str
    backend: Backend = "kernel"
    anchors: tuple[type[Op], ...] = ()
    group: str | None = None
    match: Matcher | None = None
    supports: Callable[[Request], Declined | None] = lambda request: None
    variants: Callable[[Request], Sequence[Kernel]] | None = None
    lengths: Callable[[Request], Sequence[int]] = lambda request: [len(request.partition.nodes)]
    sized: bool = False
    only_proposes: bool = False
    turn: int = 0


class Library(Protocol):
    """cuDNN or cuBLASLt. Several threads may build at once."""

    def build(self, request: Request) -> list[Plan]:
        """Builds at least one plan, likeliest first, or else raises `NoPlan`."""

    def restore(self, request: Request, recipe: Any) -> Plan:
        """Rebuilds a cached plan, or raises `NoPlan` or `LookupError` if its recipe is stale."""
