"""What a candidate becomes when it is built: the kernels and library calls that run a partition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._program.kernel import Kernel
from onnx2cudnn._program.libraries import LibraryCall


class NoPlan(Exception):
    """A library was asked for a plan, and has none. The message says why."""


class Evaluated(Protocol):
    """A partition, which stands for its own evaluation in NumPy."""

    @property
    def kind(self) -> str: ...


Routine: TypeAlias = Kernel | LibraryCall | Evaluated


@dataclass(frozen=True, eq=False)
class Plan:
    """A candidate once it is built.

    Runs any partition of one signature, as `routines` in turn on one workspace.

    `restaged` gives, by position among the operands, the weights that it wants in another layout.
    `overwritable` is the position of an operand that the result may be written over.
    """

    engine: str
    routines: tuple[Routine, ...]
    workspace_bytes: int = 0
    restaged: Mapping[int, Layout] = field(default_factory=dict)
    overwritable: int | None = None

    @staticmethod
    def of_kernel(kernel: Kernel) -> Plan:
        return Plan(
            kernel.label,
            (*kernel.earlier, kernel),
            kernel.workspace_bytes,
            kernel.restaged,
            kernel.overwritable,
        )

    @property
    def kernels(self) -> list[Kernel]:
        return [routine for routine in self.routines if isinstance(routine, Kernel)]

    @property
    def sized_maps(self) -> Sequence[tuple[int, TensorMap]]:
        """Only its last routine may have any."""
        return last.sized_maps if isinstance(last := self.routines[-1], Kernel) else ()

    @property
    def is_reversible(self) -> bool:
        """Whether it can take its tiles in reverse order, from the end of its tensors."""
        first, last = self.routines[0], self.routines[-1]
        generated = isinstance(first, Kernel) and isinstance(last, Kernel)
        return generated and "backwards" in self.kernels[-1].arguments

    def recipe(self) -> Any:
        """What tells it from the other plans of its family, as JSON data."""
        first = self.routines[0]
        return first.recipe() if isinstance(first, LibraryCall) else self.engine
