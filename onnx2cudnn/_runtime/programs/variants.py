"""The program that runs a segment at given shapes, and a bounded cache of those."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from onnx2cudnn._backends.effort import Effort
from onnx2cudnn._compile.generalise import DimRef, SymbolicTemplate
from onnx2cudnn._compile.pipeline import Entry
from onnx2cudnn._importer.tracing.segment import Segment, Symbolic
from onnx2cudnn._ir.dims import Pin, Sizes
from onnx2cudnn._plan.linking import Extent, LinkedProgram
from onnx2cudnn._plan.program import Program
from onnx2cudnn._runtime.programs.policy import HOT_RUNS

Key: TypeAlias = tuple[Entry, Symbolic]

_MOST_OF_A_KIND = 512


@dataclass(eq=False)
class RunCounter:
    """Counts the runs of one segment, whatever their shapes."""

    runs: int = 0
    has_first: bool = False  # whether any shape has been run or prepared


@dataclass(eq=False)
class Variant:
    """A segment at one set of shapes: a program for just those, or a bucket's and its `sizes`.

    Generic programs for exact sizes can come by the hundred, and their graphs would make Python's
    collector pause for longer than a run. So on a GPU one keeps its `program` only on request.
    """

    entry: Entry
    segment: Segment
    effort: Effort
    linked: LinkedProgram
    program: Program | None
    counter: RunCounter
    pins: Mapping[DimRef, Pin]  # the sizes that could not be symbols
    template: SymbolicTemplate | None = None
    sizes: Sizes | None = None  # the values of the template's symbols
    recent_runs: deque[int] = field(default_factory=lambda: deque(maxlen=HOT_RUNS))
    was_hot: bool = False  # whether tuning it has been tried

    @cached_property
    def extent(self) -> Extent | None:
        return Extent.of(self.linked, self.sizes) if self.sizes else None


class VariantCache:
    """An LRU cache. A bucket's variants are cheap to make again, so they evict no exact one."""

    def __init__(self) -> None:
        self._exact: OrderedDict[Key, Variant] = OrderedDict()
        self._in_buckets: OrderedDict[Key, Variant] = OrderedDict()

    def __iter__(self) -> Iterator[Variant]:
        yield from self._exact.values()
        yield from self._in_buckets.values()

    def get(self, key: Key) -> Variant | None:
        for kind in (self._in_buckets, self._exact):
            if variant := kind.get(key):
                kind.move_to_end(key)
                return variant
        return None

    def keep(self, key: Key, variant: Variant) -> None:
        self._exact.pop(key, None)
        self._in_buckets.pop(key, None)
        kind = self._in_buckets if variant.template else self._exact
        kind[key] = variant
        if len(kind) > _MOST_OF_A_KIND:
            kind.popitem(last=False)

    def forget_buckets(self) -> None:
        self._in_buckets.clear()

    def clear(self) -> None:
        self._exact.clear()
        self._in_buckets.clear()
