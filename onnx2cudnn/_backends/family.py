"""One way to run a partition, and the family that offers it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Literal, TypeAlias

from onnx2cudnn._backends.effort import Effort
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._compile.options import Options
from onnx2cudnn._compile.partition.partition import Group, Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.ops import Op

Backend: TypeAlias = Literal["cudnn", "cublas", "kernel"]


@dataclass(frozen=True)
class Request:
    """All that a family's answer may depend on."""

    partition: Partition
    target: Target
    options: Options
    effort: Effort

    @property
    def exact(self) -> bool:
        """Whether float32 operands must keep all their bits, which rules out TF32."""
        return self.options.precision == "fp32" or self.partition.exact


class Standing(IntEnum):
    """How likely a candidate is to be the quickest, best first."""

    UNRIVALLED = auto()  # a generated kernel that no library comes near, so none is timed
    FAVOURITE = auto()  # a generated kernel that nearly always wins
    BUILT_IN = auto()  # a library call that takes the whole epilogue, and compiles nothing
    COMPILED = auto()  # a plan that cuDNN takes about a second to compile
    SPLIT = auto()  # a library call, and a generated kernel for the rest of the epilogue
    RIVAL = auto()  # a generated kernel that wins often enough to be timed
    RESERVE = auto()  # tried only when no other can be built


@dataclass(frozen=True)
class Offer:
    """It runs the first `length` nodes, or all of them, and a pointwise kernel runs the rest.

    `reason` says why it goes ahead of cuDNN, where it does.
    """

    standing: Standing
    reason: str = ""
    length: int | None = None


@dataclass(frozen=True)
class Family:
    """A row of the table of candidates.

    It is asked only about partitions whose anchor, or else first op, is one of `anchors`. A family
    of generated kernels has `variants`: those worth timing, likeliest first, with distinct labels.
    Only one that is `sized` is asked about a partition with symbolic sizes. `groups` are those that
    it runs, where None is a partition that is no group.
    """

    name: str
    backend: Backend
    anchors: tuple[type[Op], ...]
    offer: Callable[[Request], Sequence[Offer] | Declined]
    variants: Callable[[Request], Sequence[Kernel]] | None = None
    sized: bool = False
    groups: tuple[Group | None, ...] = (None,)
