"""The kernels that split a long row among blocks. `split.cuh` has the picture."""

from __future__ import annotations

import dataclasses
import itertools
import math

from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, place, runs
from onnx2cudnn._backends.kernels.codegen.source import Source, register_type
from onnx2cudnn._backends.kernels.rows.team import PartTeam, combiner, identity
from onnx2cudnn._backends.kernels.rows.whole import (
    combining_function,
    exponential,
    store_normalised,
)
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import Shape, compute_dtype
from onnx2cudnn._ir.views import moving_axes
from onnx2cudnn._program.kernel import Kernel

FEWEST_PARTS = 4  # of a row that is worth splitting
_CACHE_LINE_BYTES = 128
_MERGING_THREADS, _WARP = 256, 32
_SUMMARY_FIELDS = 3
_SUMMARISED_ITEMS, _NORMALISED_ITEMS = 8, 4  # vectors that a thread loads at once
_MOST_ROUNDS, _ENOUGH_BLOCKS = 8, 1024


def _strand_axes(x: Value, axes: Shape) -> list[int]:
    """The row's innermost axes, if other rows come between before they fill a cache line."""
    inner = [*itertools.takewhile(axes.__contains__, reversed(moving_axes(x)))]
    count = math.prod(x.shape[axis] for axis in inner)
    is_interleaved = any(axis in axes and axis not in inner for axis in moving_axes(x))
    if is_interleaved and not is_symbolic([count]):
        return inner if count * x.layout.dtype.itemsize < _CACHE_LINE_BYTES else []
    return []


class SplitRows:
    """With channels last, a group norm's row has a few channels of each pixel. Each channel is
    then walked as a row of its own, a strand, so that a warp's loads are adjacent. The merge joins
    a row's strands as it joins their parts.
    """

    def __init__(self, partition: Partition, specialised: bool) -> None:
        assert partition.anchor and isinstance(partition.anchor.op, ops.RowOp)
        self._partition, self._specialised = partition, specialised
        self._node, self._op = partition.anchor, partition.anchor.op
        self._x = x = self._node.inputs[0]
        strand_axes = _strand_axes(x, self._op.axes)
        self._walked_axes = tuple(axis for axis in self._op.axes if axis not in strand_axes)
        self.strands = math.prod(x.shape[axis] for axis in strand_axes)
        self.parts = self._summarising_team().parts  # of a strand
        self._rows = math.prod(self._op.reduced(x.shape))

    def generate(self) -> Kernel:
        kernels = [self._summarise(), self._merge()]
        if not isinstance(self._op, ops.Reduce):
            kernels.append(self._normalise())
        return dataclasses.replace(kernels[-1], earlier=tuple(kernels[:-1]))

    def _source(self) -> Source:
        return Source(self._partition, self._specialised, "rows/team", "rows/split")

    def _summarising_team(self) -> PartTeam:
        """Once the GPU is full, a norm's blocks take longer parts, which leaves less to merge."""

        def team(rounds: int) -> PartTeam:
            return PartTeam(self._source(), self._x, self._walked_axes, _SUMMARISED_ITEMS, rounds)

        short = team(1)
        if not (self._specialised and isinstance(self._op, ops.Norm)):
            return short
        rounds = min(short.blocks // _ENOUGH_BLOCKS, short.parts // FEWEST_PARTS, _MOST_ROUNDS)
        return team(1 << max(rounds.bit_length() - 1, 0))

    def _finish(self, source: Source, stage: str, blocks: int, threads: int) -> Kernel:
        return source.finish(f"{self._op.name}, split among blocks", stage, blocks, threads)

    def _row_summaries(self, source: Source) -> str:
        """They start the workspace, and those of the parts follow."""
        count = self._rows * (1 + self.strands * self.parts)
        nbytes = count * _SUMMARY_FIELDS * compute_dtype(self._x.dtype).itemsize
        return f"((Summary<{register_type(self._x)}>*){source.workspace(nbytes)})"

    def _part_summaries(self, source: Source) -> str:
        """By row, strand and part."""
        return f"({self._row_summaries(source)} + {source.size(self._rows)})"

    def _summarise(self) -> Kernel:
        op, team = self._op, self._summarising_team()
        source = team.source
        team.enter()
        if isinstance(op, ops.Norm):
            fields = self._moments(team, op.centred)
        elif isinstance(op, ops.Reduce):
            team.hold()
            fields = [team.combine(combining_function(op))]
        else:
            team.hold()
            fields = [row_max := team.combine("max"), team.combine("add", exponential(row_max))]
        slot = f"{team.row_number} * {source.size(self.parts)} + {team.part}"
        with source.block(f"if ({team.member} == 0) EACH(l, {team.row_lanes})"):
            source.line(f"{self._part_summaries(source)}[{slot}] = {{{', '.join(fields)}}};")
        return self._finish(source, "summarise", team.blocks, team.threads)

    def _moments(self, team: PartTeam, centred: bool) -> list[str]:
        """A part's mean, its sum of squares about that, and its length."""
        source = team.source
        source.line(f"Moments<{team.kind}, {team.width}> moments;")
        with team.each_round(), team.elements() as lanes:
            source.line(f"moments.take({lanes.get(self._x)}, round == 0 && item == 0);")
        mean = "0"
        if centred:
            total = team.total("add", team.each_lane("moments.sum(l)"))
            mean = team.per_row(f"{total} / {team.part_length}")
        squares = team.total("add", team.each_lane(f"moments.squares_about(l, {mean})"))
        return [mean, squares, f"{team.kind}({team.part_length})"]

    def _merge(self) -> Kernel:
        op, x, source = self._op, self._x, self._source()
        count = self.strands * self.parts
        size = _WARP if self._partition.most(count) <= _MERGING_THREADS else _MERGING_THREADS
        teams, kind = _MERGING_THREADS // size, register_type(x)
        wanted = source.let(f"{source.block_index} * {teams} + threadIdx.x / {size}")
        row = source.let(f"min({wanted}, {source.size(self._rows - 1)})")
        each = source.size(count)
        parts = source.let(
            f"{{{self._part_summaries(source)} + {row} * {each}, {each}}}",
            f"Parts<{size}, {_MERGING_THREADS}, {kind}, Index>",
        )
        merged = source.let(self._merged(source, parts), "auto")
        with source.block(f"if (threadIdx.x % {size} == 0)"):
            if isinstance(op, ops.Reduce):
                self._store_reduced(source, row, merged)
            else:
                source.line(f"{self._row_summaries(source)}[{row}] = {merged};")
        return self._finish(source, "merge", -(-self._rows // teams), _MERGING_THREADS)

    def _merged(self, source: Source, parts: str) -> str:
        op, x = self._op, self._x
        if isinstance(op, ops.Softmax):
            return f"{parts}.softmax()"
        if isinstance(op, ops.Norm):
            length = source.size(op.length(x.shape))
            return f"{parts}.norm({length}, {source.number(op.epsilon, x.dtype)})"
        assert isinstance(op, ops.Reduce)
        function = combining_function(op)
        total = f"{parts}.reduced({identity(source, function, x)}, {combiner(function, x)})"
        return f"{total} / {source.size(op.length(x.shape))}" if op.function == "mean" else total

    def _store_reduced(self, source: Source, row: str, total: str) -> None:
        x, coordinates = self._x, ["0"] * self._x.rank
        across = (axis for axis in moving_axes(x) if axis not in self._op.axes)
        place(source, coordinates, row, runs(x.shape, across, None), 1)
        lanes = Lanes(source, coordinates, None, 1)
        lanes.known[self._node.output] = lanes.declare(register_type(x), total)
        lanes.store(self._partition.outputs[0])

    def _normalise(self) -> Kernel:
        source = self._source()
        source.turned = True
        team = PartTeam(source, self._x, self._walked_axes, _NORMALISED_ITEMS, may_repeat=True)
        team.enter()
        team.hold()
        row = f"{self._row_summaries(source)}[{team.row_number} / {source.size(self.strands)}]"
        store_normalised(team, team.per_row(f"{row}.centre"), team.per_row(f"{row}.spread"))
        return self._finish(source, "normalise", team.blocks, team.threads)
