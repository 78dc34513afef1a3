"""A generated kernel as data: its code, its grid and its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir.layout import Layout


class Operand(NamedTuple):
    """An argument that is the address of one of the partition's operands, or a map of it."""

    position: int
    map: TensorMap | None = None


# An operand, the bits of a number, or what is known only when a launch is bound.
Setting: TypeAlias = Literal[
    "fault", "workspace", "sizes", "tensor_maps", "live_rows", "repetition", "backwards"
]
Argument: TypeAlias = Operand | int | Setting


@dataclass(frozen=True)
class Kernel:
    name: str  # of the function in `code`, as a profiler shows it
    label: str  # tells a family's variants apart, in reports and in compiled models
    code: str
    blocks: int
    threads: int
    shared_bytes: int  # dynamic shared memory
    arguments: tuple[Argument, ...]
    restaged: Mapping[int, Layout]  # by position, the weights that it wants in another layout
    workspace_bytes: int
    earlier: tuple[Kernel, ...] = ()  # kernels to launch first, on the same workspace
    turned: bool = False  # whether it runs the other way from those, to find their last reads in L2
    repetitions: int = 1
    overwritable: int | None = None  # the position of an operand that the result may replace
    admits_early: bool = False  # whether it lets its successor start before it has waited itself
    # Maps whose sizes are symbolic. Each run writes them behind its table of sizes.
    sized_maps: tuple[tuple[int, TensorMap], ...] = ()  # each with its operand's position
