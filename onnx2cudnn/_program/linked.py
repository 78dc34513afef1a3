"""A program reduced to what launching it needs: plans, and where their operands are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import Sizes
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import INT64, Array, TensorType
from onnx2cudnn._program.launch import Launch, Span
from onnx2cudnn._program.plan import Plan


class Location(NamedTuple):
    """A span, from one of a list of base addresses. Its first element is `lead` bytes in."""

    base: int
    lead: int
    nbytes: int
    tensor: int

    def at(self, bases: Sequence[int]) -> Span:
        start = bases[self.base]
        return Span(start + self.lead, start, self.nbytes, self.tensor)


class Call(NamedTuple):
    """A launch with no addresses yet."""

    title: str
    plan: Plan
    reads: tuple[Location, ...]
    writes: tuple[Location, ...]
    workspace: Location
    backwards: bool
    sizes: Location | None
    barrier: bool
    live: Location | None
    map_offset: int  # in the table of sizes

    def at(self, bases: Sequence[int]) -> Launch:
        reads = tuple([location.at(bases) for location in self.reads])
        writes = tuple([location.at(bases) for location in self.writes])
        workspace, sizes = self.workspace.at(bases), self.sizes and self.sizes.at(bases)
        manner = self.backwards, sizes, self.barrier, self.live and self.live.at(bases)
        maps = sizes.address + self.map_offset if sizes else 0
        return Launch(self.title, self.plan, reads, writes, workspace, *manner, maps)


class CacheUse(NamedTuple):
    """An input of the graph, by its position, that is a KV cache in a state's memory."""

    position: int
    base: int
    nbytes: int  # with all that is appended to it


@dataclass(frozen=True, eq=False)
class LinkedProgram:
    """A program as launches and offsets alone.

    It refers to no graph, whose thousands of objects would slow Python's collector.

    Every buffer has a base of its own, so that a caller's tensor can stand in for it. The bases are
    the arena's `offsets`, and then the `weights`. `inputs` leave out the `caches`, and `outputs`
    leave out what is `appended` to those.
    """

    calls: list[Call]
    inputs: Sequence[Location]
    outputs: Sequence[Location]
    output_types: Sequence[TensorType]
    offsets: Sequence[int]
    weights: Sequence[tuple[Constant, Layout]]
    arena_bytes: int
    serves_bucket: bool
    size_table: Location | None
    table_sizes: Sequence[int]
    sized_maps: Sequence[tuple[Location, TensorMap]]
    adjacent_bytes: int
    caches: Sequence[CacheUse]
    appended: Mapping[int, TensorType]  # by position among the graph's outputs
    # For each input and then each output, whether a caller's tensor may stand in for its buffer.
    replaceable: Sequence[bool]


class Extent(NamedTuple):
    """One run's true sizes, as a bucket's program needs them."""

    sizes: Sizes
    size_table: Array  # with no tensor maps, which depend on where the program is bound
    output_types: Sequence[TensorType]

    @staticmethod
    def of(program: LinkedProgram, sizes: Sizes) -> Extent:
        types = [TensorType(dtype, sizes.shape(shape)) for dtype, shape in program.output_types]
        return Extent(sizes, np.array(sizes.shape(program.table_sizes), INT64), types)
