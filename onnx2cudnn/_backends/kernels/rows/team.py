"""How a team of threads walks a row, or one part of it, and combines what it finds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from onnx2cudnn._backends.kernels.codegen.inlining import InlinedLanes
from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, place, runs, vector_width
from onnx2cudnn._backends.kernels.codegen.source import Source, register_type
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import Shape, compute_dtype, extremes
from onnx2cudnn._ir.views import moving_axes

_MOST_HELD = 64  # elements that a thread keeps in registers between passes
_THREADS_TO_FILL_A_GPU = 1 << 16
_PART_THREADS = 256


class TeamShape(NamedTuple):
    size: int  # threads
    stride: int  # how far apart they are in their block


def _power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def identity(source: Source, function: str, x: Value) -> str:
    lowest, highest = extremes(x.dtype)
    return source.number({"add": 0, "mul": 1, "max": lowest, "min": highest}[function], x.dtype)


def combiner(function: str, x: Value) -> str:
    kind = register_type(x)
    return f"[]({kind} a, {kind} b) {{ return fn_{function}(a, b); }}"


class Team:
    """Shares a row of `x`, which runs along `axes`. Lanes follow the axis that is innermost.

    If that axis is part of the row, a team is adjacent threads and lanes are combined at the end.
    Otherwise each lane is a row of its own, and adjacent threads take adjacent rows.
    """

    def __init__(
        self, source: Source, x: Value, axes: Shape, shape: TeamShape | None = None
    ) -> None:
        self.source, self.x, self.kind = source, x, register_type(x)
        order = moving_axes(x)
        operands = None if source.partition.group else source.partition.operands
        self._within = runs(x.shape, (i for i in order if i in axes), operands)
        self._across = runs(x.shape, (i for i in order if i not in axes), operands)
        self.lanes_in_row = not order or order[-1] in axes
        self._axis: int | None
        innermost = (self._within if self.lanes_in_row else self._across)[-1:]
        self._axis, self.width = (
            (innermost[0].axis, vector_width(source, innermost[0].size)) if innermost else (None, 1)
        )
        self.length = math.prod(run.size for run in self._within)
        self.row_lanes = 1 if self.lanes_in_row else self.width
        self.steps = self.length // (self.width // self.row_lanes)
        self.rows = math.prod(run.size for run in self._across) // self.row_lanes
        self.shape = shape or self._usual_shape()
        self.threads = max(128, self.shape.size * self.shape.stride)
        self._items = self._count_items()
        self._held: str | None = None
        self._invariants: dict[Value, str] = {}

    @property
    def exchanged_bytes(self) -> int:
        """What the warps of a block pass each other through shared memory."""
        return self.threads * self.row_lanes * compute_dtype(self.x.dtype).itemsize

    @property
    def row_blocks(self) -> int:
        """The blocks that it takes to give each row one team."""
        return -(-self.rows // (self.threads // self.shape.size))

    def _usual_shape(self) -> TeamShape:
        knows, steps = self.source.knows, self.source.partition.most(self.steps)
        if self.lanes_in_row:
            few = knows(self.rows) and self.rows * 32 < _THREADS_TO_FILL_A_GPU
            size = _power_of_two_from(-(-steps // (1 if few else 4)))
            least = min(32, _power_of_two_from(steps)) if knows(self.steps) else 32
            return TeamShape(min(max(size, least), 1024), 1)
        columns = 8 if steps >= 32 else 64
        stride = min(columns, _power_of_two_from(self.rows)) if knows(self.rows) else columns
        return TeamShape((512 if steps >= 512 else 256) // stride, stride)

    def _count_items(self) -> int:
        """The most steps that one thread takes."""
        items = -(-self.source.partition.most(self.steps) // self.shape.size) or 1
        return items if self.source.knows(self.steps) else max(4, _power_of_two_from(items))

    def enter(self) -> None:
        """Finds this thread's `row`, and which `member` of its team it is."""
        source, (size, stride) = self.source, self.shape
        slot, member = f"threadIdx.x / {size}", f"threadIdx.x % {size}"
        if not self.lanes_in_row:
            slot, member = f"threadIdx.x % {stride}", f"threadIdx.x / {stride}"
        self.member = source.let(member)
        # Threads past the last row repeat it, since every thread must reach each barrier.
        wanted = source.let(f"{self._row_block()} * {self.threads // size} + {slot}")
        self._row_index = source.let(f"min({wanted}, {source.size(self.rows - 1)})")
        self._coordinates = ["0"] * self.x.rank
        place(source, self._coordinates, self._row_index, self._across, self.row_lanes)
        axis = None if self.lanes_in_row else self._axis
        self.row = Lanes(source, self._coordinates, axis, self.row_lanes)

    def load_invariants(self) -> None:
        """Reads once what is the same all along a row, such as a channel's gain."""
        along = [run.axis for run in self._within]
        for x in () if self.lanes_in_row else self.source.partition.inputs:
            if not any(x.layout.broadcast(self.x.rank).strides[axis] for axis in along):
                self._invariants[x] = self.row.get(x)

    def _row_block(self) -> str:
        return self.source.block_index

    def _loop(self, unrolled: bool) -> str:
        if unrolled:
            return self._unrolled_loop(self.member, self.shape.size * self._items)
        steps = self.source.size(self.steps)
        first = f"Index step = {self.member}"
        return f'_Pragma("unroll 4") for ({first}; step < {steps}; step += {self.shape.size})'

    def _unrolled_loop(self, first: str, steps_in_a_block: int, may_repeat: bool = False) -> str:
        step, test = f"{first} + item * {self.shape.size}", "true"
        if not (self.source.knows(self.steps) and self.steps) or self.steps % steps_in_a_block:
            if may_repeat:
                step = f"min({step}, {self.source.size(self.steps - 1)})"
            else:
                test = f"step < {self.source.size(self.steps)}"
        return f"EACH(item, {self._items}) if (const Index step = {step}; {test})"

    @contextmanager
    def elements(self, unrolled: bool = False) -> Iterator[InlinedLanes]:
        """Loops over this thread's share."""
        with self.source.block(self._loop(unrolled or self._held is not None)):
            coordinates = self._coordinates.copy()
            place(self.source, coordinates, "step", self._within, self.width // self.row_lanes)
            lanes = InlinedLanes(self.source, coordinates, self._axis, self.width)
            lanes.known |= self._invariants
            if self._held:
                lanes.known[self.x] = f"{self._held}[item]"
            yield lanes

    def hold(self) -> None:
        """Reads that share into registers, if it fits, so that later passes do not touch memory."""
        words = self._items * self.width * compute_dtype(self.x.dtype).itemsize // 4
        if words <= _MOST_HELD * 256 // max(256, self.threads // 2):
            self.source.line(f"{self.kind} held[{self._items}][{self.width}];")
            with self.elements(unrolled=True) as lanes:
                lanes.assign("held[item]", f"{lanes.get(self.x)}[l]")
            self._held = "held"

    def combine(self, function: str, term: Callable[[str], str] = str) -> str:
        """One pass of the whole team. Gives an expression for lane `l` of the total."""
        x = self.x
        partial = self.each_lane(identity(self.source, function, x))
        with self.elements() as lanes:
            lanes.assign(partial, f"fn_{function}({partial}[l], {term(f'{lanes.get(x)}[l]')})")
        return self.total(function, partial)

    def each_lane(self, expression: str) -> str:
        """An array with one number for each of a thread's lanes."""
        return Lanes(self.source, (), None, self.width).declare(self.kind, expression)

    def total(self, function: str, partial: str) -> str:
        """Combines such arrays of the whole team. Gives an expression for lane `l`."""
        source, total, combine = self.source, partial, combiner(function, self.x)
        if self.lanes_in_row:
            total = self.row.declare(self.kind)
            source.line(f"lane_combine({partial}, {total}, {combine});")
        size, stride = self.shape
        source.line(f"team_combine<{size}, {stride}, {self.threads}>({total}, {combine});")
        return self._lane_of(total)

    def per_row(self, expression: str) -> str:
        """Computes it once, and not for each element."""
        return self._lane_of(self.row.declare(self.kind, expression))

    def _lane_of(self, array: str) -> str:
        return f"{array}[{0 if self.lanes_in_row else 'l'}]"


class PartTeam(Team):
    """Shares one part of a row, and other blocks take the other parts.

    In each of its `rounds`, a thread holds so many `items` in registers. If it `may_repeat` the
    row's last step in place of those beyond, it needs no branches, and so fewer registers.
    """

    def __init__(
        self,
        source: Source,
        x: Value,
        axes: Shape,
        items: int,
        rounds: int = 1,
        may_repeat: bool = False,
    ) -> None:
        self._items, self._rounds, self._may_repeat = items, rounds, may_repeat
        super().__init__(source, x, axes)

    @contextmanager
    def each_round(self) -> Iterator[None]:
        with self.source.block(f"NO_UNROLL for (int round = 0; round < {self._rounds}; ++round)"):
            self.hold()
            yield

    @property
    def parts(self) -> int:
        return -(-self.steps // self._part_steps)

    @property
    def blocks(self) -> int:
        return self.row_blocks * self.parts

    @property
    def row_number(self) -> str:
        """That of lane `l`. Rows are counted as they lie in memory."""
        return f"({self._row_index} * {self.row_lanes} + l)"

    @property
    def part_length(self) -> str:
        """In elements. A row's last part may be short."""
        left = f"{self.source.size(self.steps)} - {self.part} * {self._part_steps}"
        return f"(min(Index({self._part_steps}), {left}) * {self.width // self.row_lanes})"

    @property
    def _part_steps(self) -> int:
        return self.shape.size * self._items * self._rounds

    def _usual_shape(self) -> TeamShape:
        rows = self.source.partition.most(self.rows)
        stride = 1 if self.lanes_in_row else min(8, _power_of_two_from(rows))
        return TeamShape(_PART_THREADS // stride, stride)

    def _count_items(self) -> int:
        return self._items

    def enter(self) -> None:
        source = self.source
        grid = self.parts, self.row_blocks
        self.part, self._block = source.unravel(source.let(source.block_index), grid)
        super().enter()

    def _row_block(self) -> str:
        return self._block

    def _loop(self, unrolled: bool) -> str:
        earlier = f" + round * {self.shape.size * self._items}" if self._rounds > 1 else ""
        first = f"{self.part} * {self._part_steps} + {self.member}{earlier}"
        return self._unrolled_loop(first, self._part_steps, self._may_repeat)
