"""Convolutions and matrix products that are too small or too thin for the libraries."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from onnx2cudnn._backends.kernels.lanes import Lanes, place, runs
from onnx2cudnn._backends.kernels.source import Generated, Source
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.types import NARROW_FLOATS, round_up, with_rank
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn._passes.layout import matrix_strides

# Rough figures for Hopper, which only order the candidates. Times are in nanoseconds.
_MULTIPROCESSORS = 132
_BYTES_PER_MULTIPROCESSOR = 50
_FLOPS_PER_MULTIPROCESSOR = 3000
_MEMORY_BYTES = 3000
_LATENCY = 600
_SHARED_BYTES = 99 << 10  # leaves room for the next kernel to start, and fits every recent GPU


class Problem(NamedTuple):
    """The constants of `Problem` in product.cuh."""

    m: int
    n: int
    k: int
    channels: int
    pixel_stride: int
    width: int
    out_width: int
    height: int = 1
    out_height: int = 1
    taps_across: int = 1
    stride_down: int = 1
    stride_across: int = 1
    dilation_down: int = 1
    dilation_across: int = 1
    pad_top: int = 0
    pad_left: int = 0
    padded: int = 0
    interleaved: int = 1

    @property
    def is_matrix(self) -> bool:
        return (
            self.k == self.channels
            and self.width == self.out_width == self.m
            and self.height == 1
            and not self.padded
        )


class Tiling(NamedTuple):
    """The constants of `Tiling` in product.cuh."""

    rows: int
    columns: int
    depth: int
    split: int
    steps: int
    stages: int
    warps_down: int
    warps_across: int

    @property
    def shared_bytes(self) -> int:
        tiles = min(self.stages, self.steps) * (self.rows + self.columns) * (self.depth + 8) * 2
        partials = self.rows * (self.columns + 8) * 4
        return tiles + partials if self.split > 1 else max(tiles, partials)

    def blocks(self, problem: Problem) -> int:
        return -(-problem.m // self.rows) * -(-problem.n // self.columns) * self.split

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} tiles" + f", K split {self.split} ways" * (
            self.split > 1
        )

    def finish(self, source: Source, label: str, blocks: int, prefetches: bool = True) -> Generated:
        threads = 32 * self.warps_down * self.warps_across
        return source.finish(
            label,
            blocks,
            threads,
            self.shared_bytes,
            self.split,
            awaits=False,
            prefetches=prefetches,
        )


def problem_of(node: Node) -> Problem | None:
    """None where the kernel cannot run `node`."""
    op, y = node.op, node.output
    if not isinstance(op, ops.Conv | ops.MatMul) or y.layout.dtype not in NARROW_FLOATS:
        return None
    x, w = node.inputs
    if not isinstance(w, Weight) or max(x.layout.reach(x.shape)[1], y.size, w.size) >= 1 << 30:
        return None
    if isinstance(op, ops.MatMul):
        (k, n), strides = w.shape[-2:], matrix_strides(x, True)
        if w.rank > 2 or k % 8 or n % 8 or not strides or strides[2] != 1 or strides[1] % 8:
            return None
        return Problem(y.size // n, n, k, k, strides[1], y.size // n, y.size // n)
    (n, channels), window = w.shape[:2], op.window
    if op.groups > 1 or window.rank > 2 or n % 8 or channels % 4:
        return None
    m, k, padded = y.size // n, w.size // n, any(window.before + window.after)
    if k == channels and x.shape[2:] == y.shape[2:] and not padded:
        return Problem(m, n, k, k, k, m, m)
    (height, width), (out_height, out_width) = (with_rank(v.shape[2:], 2) for v in (x, y))
    sizes = m, n, k, channels, channels, width, out_width, height, out_height, window.size[-1]
    spacing = *with_rank(window.strides, 2), *with_rank(window.dilations, 2)
    return Problem._make((*sizes, *spacing, *(0, *window.before)[-2:], int(padded), 1))


def could_win(partition: Partition) -> bool:
    """Whether arithmetic is a small part of the work. The libraries multiply twice as fast."""
    if not (p := problem_of(partition.nodes[0])):
        return False
    arithmetic = 2 * p.m * p.n * p.k / (_MULTIPROCESSORS * _FLOPS_PER_MULTIPROCESSOR)
    memory = partition.moved_bytes / _MEMORY_BYTES
    return arithmetic < max(memory, 4000) or p.channels < 32


def tilings(problem: Problem, clusters: bool) -> list[Tiling]:
    """Likeliest first."""
    found = []
    depth = min((64, 32, 16), key=lambda d: round_up(problem.k, d) * (1 + 4 / d))
    splits = (1, 2, 4, 8) if clusters else (1,)
    for rows, columns, split in itertools.product(
        (16, 32, 64, 128, 256), (16, 32, 48, 64, 96, 128), splits
    ):
        steps = -(-problem.k // (depth * split))
        if (
            rows * columns > 128 * 128
            or rows >= 2 * problem.m > 16
            or columns >= 2 * problem.n > 16
        ):
            continue
        if split > 1 and (steps * depth * (split - 1) >= problem.k or rows * columns > 64 * 128):
            continue
        warps = min(8 if rows * columns > 64 * 64 else 4, rows * columns // 256)
        arrangements = [
            (d, a)
            for d in (1, 2, 4, 8)
            for a in (1, 2, 4, 8)
            if d * a <= warps and rows % (16 * d) == 0 == columns % (16 * a)
        ]
        down, across = min(arrangements, key=lambda w: (-w[0] * w[1], rows / w[0] + columns / w[1]))
        tiling = Tiling(rows, columns, depth, split, steps, 2, down, across)
        # With many blocks to a multiprocessor they hide each other's latency, and few stages do.
        deepest = 3 if tiling.blocks(problem) > 3 * _MULTIPROCESSORS else 12
        while tiling.stages < min(steps + 1, deepest):
            if (deeper := tiling._replace(stages=tiling.stages + 1)).shared_bytes > _SHARED_BYTES:
                break
            tiling = deeper
        if tiling.shared_bytes <= _SHARED_BYTES:
            found.append(tiling)
    return sorted(found, key=functools.partial(_estimate, problem))


def _estimate(problem: Problem, t: Tiling) -> float:
    length, area, warps = t.steps * t.depth, t.rows * t.columns, t.warps_down * t.warps_across
    loading = (
        (t.rows + t.columns) * length * 2 + area * (4 if t.split > 1 else 2)
    ) / _BYTES_PER_MULTIPROCESSOR
    multiplying = 2 * area * length / _FLOPS_PER_MULTIPROCESSOR / min(1, warps / 4)
    waiting = _LATENCY * (-(-t.steps // (t.stages - 1)) + (t.split > 1)) + 90 * t.steps
    each = -(-t.blocks(problem) // _MULTIPROCESSORS)
    together = min(each, (220 << 10) // t.shared_bytes, 65536 // (area + warps * 1500))
    return each * (max(loading, multiplying) + 0.3 * min(loading, multiplying) + waiting / together)


def channel_axis(node: Node) -> int:
    return node.output.rank - 1 if isinstance(node.op, ops.MatMul) else 1


def lanes_at_result(source: Source, width: int) -> Lanes:
    """The lanes from row `m` and column `n` of the product on."""
    partition = source.partition
    y, axis = partition.nodes[0].output, channel_axis(partition.nodes[0])
    coordinates = ["n" if i == axis else "0" for i in range(y.rank)]
    rows = runs(y.shape, (i for i in range(y.rank) if i != axis), partition.tail_operands)
    place(source, coordinates, "m", rows, 1)
    return Lanes(source, coordinates, axis, width)


def call(source: Source, function: str, problem: Problem, tiling: Mapping[str, int]) -> None:
    """Calls a kernel that hands its sums to the tail eight channels at a time."""
    node = source.partition.nodes[0]
    source.constants("Problem", problem._asdict())
    source.constants("Tiling", tiling)
    with source.block("auto finish = [&](Index m, Index n, float (&sums)[8])", "};"):
        lanes = lanes_at_result(source, 8)
        lanes.known[node.output] = "sums"
        lanes.store(source.partition.outputs[0])
    x, w = map(source.pointer, node.inputs)
    source.line(f"{function}<Problem, Tiling>({x}, {w}, {source.block_index}, finish);")


def generate(partition: Partition, problem: Problem, tiling: Tiling) -> Generated:
    source = Source(partition, True, "mma", "product")
    call(source, "product", problem, tiling._asdict())
    return tiling.finish(source, f"product, {tiling}", tiling.blocks(problem))
