"""The interface of a segment: a run of nodes that compiles to one graph, with no host sync."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.tables import Table
from onnx2cudnn._ir.types import Array, DType, TensorType

# All that tracing may know of an item. A list of them, frozen, is a sequence.
Signature: TypeAlias = (
    TensorType | CacheType | Constant | Table | tuple[TensorType | Constant, ...] | None
)
# The numbers that a node asked for, by the ordinals of its questions.
Answers: TypeAlias = tuple[tuple[int, Constant | Table], ...]


class Incoming(NamedTuple):
    """A tensor from before the segment: a named one, or an element of a named sequence."""

    name: str
    element: int | None


@dataclass(frozen=True, eq=False)
class Draw:
    """A key that the host draws for each run. As an input, it is never folded or captured."""

    TYPE = TensorType(np.dtype(np.uint64), ())

    generator: np.random.Generator

    def key(self) -> Array:
        return np.asarray(self.generator.integers(1 << 64, dtype=np.uint64))


class CachePlace(NamedTuple):
    """An output of the graph that a state keeps, with `axis` outermost."""

    position: int
    dtype: DType
    axis: int


# Where a tensor is once the segment has run. An int is a position in the graph's outputs.
Place: TypeAlias = Constant | Table | Incoming | CachePlace | int
# The symbolic sizes of live names: each name, an axis of it or an element, and what to call that.
Symbolic: TypeAlias = tuple[tuple[str, int, str], ...]


@dataclass(frozen=True, eq=False)
class Segment:
    """How a traced graph joins what comes before and after it."""

    computes: bool  # whether the graph has any output
    sources: tuple[Incoming | Draw | Table, ...]  # one for each input of the graph
    live: Mapping[str, Place | list[Place] | None]  # the names that later nodes read
    end: int  # the position of the first node that is not in the segment
    answers: Answers  # what that node has been told so far
    questions: Mapping[int, Place]  # and what it needs next
    symbolic: Symbolic
