"""What every backend provides."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from onnx2cudnn._device.gpu import Launch
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._options import Tune
from onnx2cudnn._partition.partition import Partition

BackendName: TypeAlias = Literal["cudnn", "cublas", "kernel"]


@dataclass(frozen=True)
class Effort:
    """How much may be spent on building one partition."""

    candidates: int  # plans to offer for timing
    compilations: int  # how many of them cuDNN may compile, at about a second each
    specialise: bool = True  # whether code may be compiled for these very sizes
    most_kernels: int | None = None  # generated variants, where many partitions need them

    def among_many(self) -> Effort:
        """For a generated kernel, one of many. NVRTC parses one source at a time, in 26 ms."""
        return dataclasses.replace(self, candidates=self.most_kernels or self.candidates)


HURRIED = Effort(1, 1, specialise=False)
EFFORTS: dict[Tune, Effort] = {
    "off": Effort(1, 1),
    "quick": Effort(6, 2, most_kernels=3),
    "full": Effort(24, 3),
}


class Declined(Exception):
    """A backend was asked for a plan, and has none. The message says why."""


@dataclass(frozen=True, eq=False)
class Plan:
    """A built way to run any partition of one signature.

    `bind` takes the addresses of the partition's operands, then that of the workspace. `restaged`
    gives, by position, the weights that the plan wants in another layout than they have.
    """

    engine: str
    bind: Callable[[Sequence[int], int], Launch]
    workspace_bytes: int = 0
    restaged: Mapping[int, Layout] = field(default_factory=dict)
    # Gives JSON data from which `Backend.restore` makes this plan again, with no search.
    recipe: Callable[[], Any] = lambda: None
    # Binds a launch that does the same from the end of its tensors to their start.
    bind_backwards: Callable[[Sequence[int], int], Launch] | None = None
    # The position of an operand that the result may be written over.
    overwritable: int | None = None

    def followed_by(self, other: Plan) -> Plan:
        def bind(addresses: Sequence[int], workspace: int) -> Launch:
            return in_turn([plan.bind(addresses, workspace) for plan in (self, other)])

        return dataclasses.replace(self, bind=bind, bind_backwards=None, overwritable=None)


def in_turn(launches: Sequence[Launch]) -> Launch:
    def launch() -> None:
        for each in launches:
            each()

    return launches[0] if len(launches) == 1 else launch


def numbered(plans: Iterable[Plan]) -> list[Plan]:
    """For plans that are cheap to build again, a recipe is a position in the list."""
    return [
        dataclasses.replace(plan, recipe=functools.partial(int, i)) for i, plan in enumerate(plans)
    ]


class Backend(Protocol):
    def build(self, partition: Partition, effort: Effort) -> list[Plan]:
        """At least one plan, likeliest first. Several threads may call this at once."""

    def restore(self, partition: Partition, effort: Effort, recipe: Any) -> Plan:
        """Raises `Declined` or `LookupError` where the recipe no longer holds."""

    def close(self) -> None: ...
