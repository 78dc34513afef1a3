"""The program that runs a segment at given shapes, and a bounded cache of those."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from onnx2cudnn._backends.effort import Effort
from onnx2cudnn._compile.generalise import SymbolicTemplate
from onnx2cudnn._compile.pipeline import Entry
from onnx2cudnn._importer.model import Block
from onnx2cudnn._ir.dims import Pin
from onnx2cudnn._ir.segment import Symbolic
from onnx2cudnn._plan.program import Program
from onnx2cudnn._program.domain import DimRef
from onnx2cudnn._runtime.executable import Executable
from onnx2cudnn._runtime.programs.policy import HOT_RUNS

Key: TypeAlias = tuple[Entry, Symbolic]

_MOST_OF_A_KIND = 512


@dataclass(eq=False)
class Variant(Executable):
    """A segment at one set of shapes, with what the compiler knows of it.

    Generic programs for exact sizes can come by the hundred, and their graphs would make Python's
    collector pause for longer than a run. So on a GPU one keeps its `program` only on request.
    One from a compiled model has none.
    """

    entry: Entry
    effort: Effort
    program: Program | None
    pins: Mapping[DimRef, Pin]  # the sizes that could not be symbols
    recent_runs: deque[int] = field(default_factory=lambda: deque(maxlen=HOT_RUNS))
    was_hot: bool = False  # whether tuning it has been tried

    @property
    def template(self) -> SymbolicTemplate | None:
        return self.domain if isinstance(self.domain, SymbolicTemplate) else None

    def spans(self, block: Block) -> bool:
        """Whether its segment is all of `block`."""
        entry = self.entry
        is_first = entry.block is block and not entry.position and not entry.answers
        return is_first and self.segment.end == len(block.nodes)

    @property
    def captures(self) -> Collection[str]:
        return self.entry.block.captures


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
        kind = self._in_buckets if variant.domain else self._exact
        kind[key] = variant
        if len(kind) > _MOST_OF_A_KIND:
            kind.popitem(last=False)

    def forget_buckets(self) -> None:
        self._in_buckets.clear()

    def clear(self) -> None:
        self._exact.clear()
        self._in_buckets.clear()
