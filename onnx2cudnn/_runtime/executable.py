"""A linked program at one set of shapes, which is all that a run needs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from onnx2cudnn._ir.dims import Sizes
from onnx2cudnn._ir.segment import Segment
from onnx2cudnn._program.domain import Domain
from onnx2cudnn._program.linked import Extent, LinkedProgram

MOST_EAGER_RUNS = 2


@dataclass(eq=False)
class RunCounter:
    """Counts the runs of one segment, whatever their shapes."""

    runs: int = 0
    has_first: bool = False  # whether any shape has been run or prepared


@dataclass(eq=False)
class Executable:
    """A program for just these shapes, or a bucket's with the `sizes` of its `domain`'s symbols."""

    segment: Segment
    linked: LinkedProgram
    is_generic: bool  # whether it was built at once, with no tuning
    counter: RunCounter
    domain: Domain | None
    sizes: Sizes | None

    @cached_property
    def extent(self) -> Extent | None:
        return Extent.of(self.linked, self.sizes) if self.sizes else None

    @property
    def captures(self) -> Collection[str]:
        """The names that it may read from the graphs around its own."""
        return ()

    @property
    def eager_runs(self) -> int:
        """How often it is launched step by step, before its CUDA graph is built.

        At least once, as libraries load their kernels when they first launch them.
        """
        return MOST_EAGER_RUNS if self.is_generic else 1
