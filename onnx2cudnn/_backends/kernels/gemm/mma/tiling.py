"""The ways that the mma kernel can divide a GEMM, and a model of how long each takes."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from onnx2cudnn._backends.kernels.gemm.problem import (
    FLOPS_PER_MULTIPROCESSOR,
    Problem,
    shared_budget,
)
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir.types import round_up

# Rough figures for Hopper, which only order the candidates. Times are in nanoseconds.
_BYTES_PER_MULTIPROCESSOR = 50
_LATENCY = 600
_RESERVED_SHARED_BYTES = 7 << 10  # the driver keeps a kilobyte for each resident block


class Tiling(NamedTuple):
    """The constants of `Tiling` in gemm.cuh."""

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
        tiles = f"{self.rows}x{self.columns} tiles"
        return f"{tiles}, K split {self.split} ways" if self.split > 1 else tiles


def tilings(problem: Problem, target: Target) -> list[Tiling]:
    """Likeliest first."""
    found, budget = [], shared_budget(target)
    depth = min((64, 32, 16), key=lambda d: round_up(problem.k, d) * (1 + 4 / d))
    splits = [split for split in (1, 2, 4, 8) if split <= target.largest_cluster]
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
        deepest = 3 if tiling.blocks(problem) > 3 * target.multiprocessors else 12
        while tiling.stages < min(steps + 1, deepest):
            if (deeper := tiling._replace(stages=tiling.stages + 1)).shared_bytes > budget:
                break
            tiling = deeper
        if tiling.shared_bytes <= budget:
            found.append(tiling)
    return sorted(found, key=functools.partial(_estimate, problem, target))


def _estimate(problem: Problem, target: Target, t: Tiling) -> float:
    length, area, warps = t.steps * t.depth, t.rows * t.columns, t.warps_down * t.warps_across
    loading = (
        (t.rows + t.columns) * length * 2 + area * (4 if t.split > 1 else 2)
    ) / _BYTES_PER_MULTIPROCESSOR
    multiplying = 2 * area * length / FLOPS_PER_MULTIPROCESSOR / min(1, warps / 4)
    round_trips = -(-t.steps // (t.stages - 1))
    if t.split > 1:
        round_trips += 1
    waiting = _LATENCY * round_trips + 90 * t.steps
    each = -(-t.blocks(problem) // target.multiprocessors)
    fitting = max(1, (target.shared_bytes - _RESERVED_SHARED_BYTES) // t.shared_bytes)
    together = min(each, fitting, 65536 // (area + warps * 1500))
    return each * (max(loading, multiplying) + 0.3 * min(loading, multiplying) + waiting / together)
