"""Kernels for reductions, softmax and norms, in which a team of threads shares each row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, place, runs, vector_width
from onnx2cudnn._backends.kernels.codegen.source import Source, register_type
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.types import FLOATS, compute_dtype, extremes

_MOST_EXCHANGED = 48 << 10  # all the static shared memory that CUDA allows a block on any GPU
_MOST_HELD = 64  # elements that a thread keeps in registers between passes
_THREADS_TO_FILL_A_GPU = 1 << 16


def _power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def generate(partition: Partition, specialised: bool, most: int) -> list[Kernel]:
    """Likeliest first. Teams of other sizes are worth timing only on large tensors."""
    first = _RowKernel(partition, specialised)
    kernels = [first]
    if (
        specialised
        and first.x.size >= 1 << 19
        and all(x.dtype in FLOATS or x.dtype.itemsize == 1 for x in partition.operands)
    ):
        if first.lanes_in_row:
            teams = (first.team // 2, first.team * 2, first.team // 4, first.team // 8)
            shapes = [(team, 1) for team in teams if 2 <= team <= 1024]
        else:
            shapes = [(256, 2), (256, 4), (128, 4), (64, 4), (16, 16), (8, 32), (4, 32), (2, 64)]
            # About eight steps a thread keep its loads in flight, and leave enough blocks.
            shapes.sort(key=lambda shape: abs(math.log(first.steps / shape[0] / 8)))
        others = [shape for shape in shapes if shape != (first.team, first.stride)]
        kernels += [_RowKernel(partition, True, shape) for shape in others[: most * 2 // 3]]
    return [kernel.generate() for kernel in kernels if kernel.exchanged_bytes <= _MOST_EXCHANGED]


class _RowKernel:
    """Lanes follow the axis that is innermost in memory.

    If that axis is part of the row, a team is adjacent threads and lanes are combined at the end.
    Otherwise each lane is a row of its own, and adjacent threads take adjacent rows.
    """

    def __init__(
        self, partition: Partition, specialised: bool, team: tuple[int, int] | None = None
    ) -> None:
        assert partition.anchor and isinstance(partition.anchor.op, ops.RowOp)
        self.node, self.op = partition.anchor, partition.anchor.op
        self.source = source = Source(partition, specialised, "rows/team")
        self.x = x = self.node.inputs[0]
        self.kind = register_type(x)
        order = [axis for axis in x.layout.order if x.shape[axis] != 1]
        self.within = runs(x.shape, (i for i in order if i in self.op.axes), partition.operands)
        self.across = runs(x.shape, (i for i in order if i not in self.op.axes), partition.operands)
        self.lanes_in_row = not order or order[-1] in self.op.axes
        self.axis: int | None
        innermost = (self.within if self.lanes_in_row else self.across)[-1:]
        self.axis, self.width = (
            (innermost[0].axis, vector_width(source, innermost[0].size)) if innermost else (None, 1)
        )
        self.length = math.prod(run.size for run in self.within)
        self.row_lanes = 1 if self.lanes_in_row else self.width
        self.steps = self.length // (self.width if self.lanes_in_row else 1)
        self.rows = math.prod(run.size for run in self.across) // self.row_lanes
        self.most_steps = partition.most(self.steps)
        self.team, self.stride = team or self._usual_team()
        self.threads = max(128, self.team * self.stride)
        items = -(-self.most_steps // self.team)
        self.items = items if specialised else max(4, _power_of_two_from(items))
        self.held: str | None = None

    @property
    def exchanged_bytes(self) -> int:
        """What the warps of a block pass each other through shared memory."""
        return self.threads * self.row_lanes * compute_dtype(self.x.dtype).itemsize

    def _usual_team(self) -> tuple[int, int]:
        """How many threads share a row, and how far apart they are in their block."""
        specialised, steps = self.source.specialised, self.most_steps
        if self.lanes_in_row:
            few = specialised and self.rows * 32 < _THREADS_TO_FILL_A_GPU
            team = _power_of_two_from(-(-steps // (1 if few else 4)))
            least = min(32, _power_of_two_from(steps)) if specialised else 32
            return min(max(team, least), 1024), 1
        columns = 8 if steps >= 32 else 64
        stride = min(columns, _power_of_two_from(self.rows)) if specialised else columns
        return (512 if steps >= 512 else 256) // stride, stride

    def generate(self) -> Kernel:
        source, rows_per_block = self.source, self.threads // self.team
        slot, member = f"threadIdx.x / {self.team}", f"threadIdx.x % {self.team}"
        if not self.lanes_in_row:
            slot, member = f"threadIdx.x % {self.stride}", f"threadIdx.x / {self.stride}"
        self.member = source.let(member)
        # Threads past the last row repeat it, since every thread must reach each barrier.
        wanted = source.let(f"{source.block_index} * {rows_per_block} + {slot}")
        row = source.let(f"min({wanted}, {source.size(self.rows - 1)})")
        self.coordinates = ["0"] * self.x.rank
        place(source, self.coordinates, row, self.across, self.row_lanes)
        self.row = Lanes(
            source, self.coordinates, None if self.lanes_in_row else self.axis, self.row_lanes
        )

        if isinstance(self.op, ops.Reduce):
            self._reduce(self.op)
        else:
            self._hold()
            result = self._softmax() if isinstance(self.op, ops.Softmax) else self._norm()
            with self._elements() as lanes:
                lanes.known[self.node.output] = lanes.declare(
                    self.kind, result(*(f"{lanes.get(x)}[l]" for x in self.node.inputs))
                )
                for y in source.partition.outputs:
                    if y not in self.node.outputs[1:]:
                        lanes.store(y)
        label, variant = f"{self.op.name}, {self.team} threads a row", f"team{self.team}"
        if self.stride > 1:
            label, variant = f"{label}, {self.stride} apart", f"{variant}x{self.stride}"
        return source.finish(label, variant, -(-self.rows // rows_per_block), self.threads)

    @contextmanager
    def _elements(self, unrolled: bool = False) -> Iterator[Lanes]:
        """Loops over this thread's share of the row."""
        source, steps = self.source, self.source.size(self.steps)
        if self.held or unrolled:
            step = f"const Index step = {self.member} + item * {self.team}"
            loop = f"EACH(item, {self.items}) if ({step}; step < {steps})"
        else:
            step = f"Index step = {self.member}"
            loop = f'_Pragma("unroll 4") for ({step}; step < {steps}; step += {self.team})'
        with source.block(loop):
            coordinates = self.coordinates.copy()
            place(source, coordinates, "step", self.within, self.width // self.row_lanes)
            lanes = Lanes(source, coordinates, self.axis, self.width)
            if self.held:
                lanes.known[self.x] = f"{self.held}[item]"
            yield lanes

    def _hold(self) -> None:
        """Reads the row into registers, if it fits, so that later passes do not touch memory."""
        words = self.items * self.width * compute_dtype(self.x.dtype).itemsize // 4
        if words <= _MOST_HELD * 256 // max(256, self.threads // 2):
            self.source.line(f"{self.kind} held[{self.items}][{self.width}];")
            with self._elements(unrolled=True) as lanes:
                lanes.assign("held[item]", f"{lanes.get(self.x)}[l]")
            self.held = "held"

    def _combine(self, function: str, term: Callable[[str], str] = str) -> str:
        """One pass over the row. Gives an expression for lane `l` of the total."""
        source, (lowest, highest) = self.source, extremes(self.x.dtype)
        identity = source.number(
            {"add": 0, "mul": 1, "max": lowest, "min": highest}[function], self.x.dtype
        )
        partial = Lanes(source, (), None, self.width).declare(self.kind, identity)
        with self._elements() as lanes:
            lanes.assign(partial, f"fn_{function}({partial}[l], {term(f'{lanes.get(self.x)}[l]')})")
        combine = f"[]({self.kind} a, {self.kind} b) {{ return fn_{function}(a, b); }}"
        total = partial
        if self.lanes_in_row:
            source.line(
                f"lane_combine({partial}, {(total := self.row.declare(self.kind))}, {combine});"
            )
        source.line(
            f"team_combine<{self.team}, {self.stride}, {self.threads}>({total}, {combine});"
        )
        return self._lane_of(total)

    def _lane_of(self, array: str) -> str:
        return f"{array}[{0 if self.lanes_in_row else 'l'}]"

    def _per_row(self, expression: str) -> str:
        return self._lane_of(self.row.declare(self.kind, expression))

    def _mean(self, term: Callable[[str], str] = str) -> str:
        return self._per_row(f"{self._combine('add', term)} / {self.source.size(self.length)}")

    def _reduce(self, op: ops.Reduce) -> None:
        function = {"sum": "add", "prod": "mul"}.get(op.function, op.function)
        total = self._mean() if function == "mean" else self._combine(function)
        with self.source.block(f"if ({self.member} == 0)"):
            self.row.known[self.node.output] = self.row.declare(self.kind, total)
            self.row.store(self.source.partition.outputs[0])

    def _softmax(self) -> Callable[..., str]:
        peak = self._combine("max")
        total = self._combine("add", lambda x: f"quick_exp({x} - {peak})")
        factor = self._per_row(f"1 / {total}")
        return lambda x: f"quick_exp({x} - {peak}) * {factor}"

    def _norm(self) -> Callable[..., str]:
        op = self.op
        assert isinstance(op, ops.Norm | ops.NormWithStatistics)
        mean = "0" if op.name == "rmsnorm" else self._mean()
        variance = self._mean(lambda x: f"({x} - {mean}) * ({x} - {mean})")
        factor = self._per_row(
            f"rsqrt({variance} + {self.source.number(op.epsilon, self.x.dtype)})"
        )
        if isinstance(op, ops.Norm):
            return lambda x: f"({x} - {mean}) * {factor}"
        with self.source.block(f"if ({self.member} == 0)"):
            for y, statistic in zip(self.node.outputs[1:], (mean, factor), strict=True):
                self.row.known[y] = self.row.declare(self.kind, statistic)
                self.row.store(y)
        return lambda x, scale, bias: f"({x} - {mean}) * {factor} * {scale} + {bias}"
