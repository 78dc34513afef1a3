"""The ways that the mma kernel can divide a GEMM, and a model of how long each takes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnx2cudnn._backends.kernels.gemm.problem import Problem
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir.types import round_up

# Fitted to a sweep of 1,300 tilings on an H200, and used only to order the candidates. Rates are
# for one multiprocessor in a nanosecond, and times are in nanoseconds.
_FLOPS, _FRAGMENT_BYTES, _COPIED_BYTES, _L2_BYTES = 4150, 278, 190, 92
_RESULT_BYTES = {4: 18, 8: 32}  # by the adjacent columns that a thread stores
_START, _LOAD, _BARRIER, _BLOCK_SUM, _CLUSTER_SUM, _FINISH = 2200, 200, 16, 520, 940, 17
_UNSHARED_STEP = 0.57  # the share of a step's time that counts as its block's latency

_LINE_BYTES = 128
_OTHER_REGISTERS = 70  # of a thread, besides its accumulators
_MOST_COPIES = 16  # of inputs, by one thread in one step. It keeps each one's place in registers
_MOST_PATCH_TAPS = 128
_MOST_PADDED = 4 / 3  # times the terms, once they are rounded up to whole steps
_RESERVED_SHARED_BYTES = 1 << 10  # which the driver keeps for each resident block
_WARP_TILES = (
    *((16, 16), (32, 16), (64, 16), (16, 32), (32, 32), (64, 32), (128, 32)),
    *((16, 64), (32, 64), (64, 64), (16, 96), (32, 96), (16, 160)),
)
_ARRANGEMENTS = (1, 1), (2, 1), (1, 2), (4, 1), (2, 2), (8, 1), (4, 2), (2, 4)


class Work(NamedTuple):
    """A GEMM in 16-bit words, with the bytes that its epilogue moves for each result."""

    problem: Problem
    target: Target
    result_bytes: int = 2
    has_prologue: bool = False


class Tiling(NamedTuple):
    """The constants of `Tiling` in gemm.cuh. `patch` is the rows of one, or 0 for windows."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    slices: int
    split: int
    depth: int
    patch: int
    taps: int  # in one step
    steps: int
    stages: int

    @property
    def constants(self) -> dict[str, int]:
        return self._asdict() | {"lanes": self.lanes}

    @property
    def lanes(self) -> int:
        """The adjacent columns that one thread's epilogue takes."""
        return 4 if self.columns // self.warps_across % 32 else 8

    @property
    def warps(self) -> int:
        return self.warps_down * self.warps_across * self.slices

    @property
    def accumulators(self) -> int:
        return self.rows * self.columns // (32 * self.warps_down * self.warps_across)

    @property
    def loaded_rows(self) -> int:
        return (self.patch or self.rows) + self.taps * self.columns

    @property
    def shared_bytes(self) -> int:
        stages = min(self.stages, self.steps) * self.loaded_rows * (self.depth + 8) * 2
        places = -(-self.warps_down * self.warps_across // self.split)
        parts = self.slices * self.split
        partials = places * parts * self.accumulators * 32 * 4 if parts > 1 else 0
        return stages + partials if self.split > 1 else max(stages, partials)

    def blocks(self, p: Problem) -> int:
        return p.matrices * -(-p.m // self.rows) * -(-p.n // self.columns) * self.split

    def __str__(self) -> str:
        tiles = f"{self.rows}x{self.columns}x{self.depth} {'patches' if self.patch else 'tiles'}"
        warps = f"{self.warps_down}x{self.warps_across}x{self.slices} warps"
        split = f", K split {self.split} ways" if self.split > 1 else ""
        return f"{tiles}, {warps}, {self.stages} stages{split}"


@functools.lru_cache(256)
def tilings(work: Work) -> list[Tiling]:
    """Likeliest first. Each size of tile comes once before any comes twice."""
    ranked = sorted(_every_tiling(work), key=functools.partial(_estimate, work))
    best_of_size = {(t.rows, t.columns, t.patch): t for t in reversed(ranked)}
    return sorted(ranked, key=lambda t: t != best_of_size[t.rows, t.columns, t.patch])


def _every_tiling(work: Work) -> Iterator[Tiling]:
    p, target = work.problem, work.target
    for (tall, wide), (down, across) in itertools.product(_WARP_TILES, _ARRANGEMENTS):
        rows, columns = tall * down, wide * across
        if rows >= max(2 * p.m, 32) or columns >= max(2 * p.n, 32):
            continue
        tiles = p.matrices * -(-p.m // rows) * -(-p.n // columns)
        divisions = _divisions(tiles, rows * columns, down * across, target)
        for (slices, split), (depth, patch, taps, steps) in itertools.product(
            divisions, _steps(work, rows)
        ):
            own_steps = -(-steps // split)
            if depth < 16 * slices or own_steps * (split - 1) >= steps:
                continue
            threads, chunk = 32 * down * across * slices, 4 if p.channels % 8 else 8
            if (patch or rows) * depth > _MOST_COPIES * threads * chunk:
                continue
            for stages in (n for n in (2, 3, 4, 6) if n <= max(own_steps + 1, 2)):
                form = rows, columns, down, across, slices, split
                tiling = Tiling(*form, depth, patch, taps, own_steps, stages)
                if tiling.shared_bytes > target.shared_bytes:
                    break
                yield tiling
                if not target.has_async_copies:
                    break


def _divisions(tiles: int, area: int, warps: int, target: Target) -> list[tuple[int, int]]:
    """The slices and the splits of K that are worth trying. None, if such tiles suit no way."""
    count, ways = target.multiprocessors, (2, 4, 8)
    if tiles > 8 * count and warps < 4 and area > 16 * 16:
        return []
    found = [(1, 1), *((n, 1) for n in ways if tiles <= 2 * count and n * warps <= 8)]
    found += [(1, n) for n in ways if n * tiles <= 2 * count and n <= target.largest_cluster]
    return [each for each in found if area <= 32 * 16 or 4 * tiles * each[1] >= count]


@functools.lru_cache(16)
def _steps(work: Work, rows: int) -> list[tuple[int, int, int, int]]:
    """Each way to load tiles of so many rows: its depth, its patch, its taps and its steps."""
    p, found = work.problem, []
    taps = p.taps_h * p.taps_w
    patch = _patch_rows(p, rows) if 1 < taps <= _MOST_PATCH_TAPS and not work.has_prologue else 0
    for depth in (16, 32, 64, 128):
        if depth == 16 or round_up(p.k, depth) <= _MOST_PADDED * p.k:
            found.append((depth, 0, 1, -(-p.k // depth)))
        if patch and round_up(p.channels, depth) <= _MOST_PADDED * p.channels:
            found.append((depth, patch, taps, p.k // (taps * p.channels) * -(-p.channels // depth)))
    return found


def _patch_rows(p: Problem, rows: int) -> int:
    """The most pixels that any tile's patch has, as inputs.cuh lays them out. Or 0, where there are
    too many in all to count in 32 bits."""
    reach_h, reach_w = (p.taps_h - 1) * p.dilation_h, (p.taps_w - 1) * p.dilation_w
    width = (p.out_width - 1) * p.stride_w + reach_w + 1
    height = (p.out_height - 1) * p.stride_h + reach_h + 1
    if p.planes * height * width >= 1 << 31:
        return 0
    period = math.lcm(rows, p.out_width * p.out_height)
    firsts = np.arange(0, min(p.m, period), rows)
    line, column = np.divmod([firsts, np.minimum(firsts + rows, p.m) - 1], p.out_width)
    plane, line = np.divmod(line, p.out_height)
    first, last = (plane * height + line * p.stride_h) * width + column * p.stride_w
    return int((last - first).max()) + reach_h * width + reach_w + 1


def _estimate(work: Work, t: Tiling) -> float:
    """In nanoseconds. Limits that overlap in part are added as squares."""
    target, terms, row_bytes = work.target, t.depth * t.taps, t.depth * 2
    fragment_bytes = (t.warps_across * t.rows + t.warps_down * t.columns) * terms * 2
    copied_bytes = t.loaded_rows * max(row_bytes, _LINE_BYTES)
    if work.has_prologue:
        copied_bytes += 3 * t.rows * row_bytes
    step = math.hypot(
        2 * t.rows * t.columns * terms / _FLOPS,
        fragment_bytes / _FRAGMENT_BYTES + copied_bytes / _COPIED_BYTES,
        t.loaded_rows * row_bytes / _L2_BYTES,
    )
    storing = t.rows * t.columns * work.result_bytes / _RESULT_BYTES[t.lanes] / t.split
    each = -(-t.blocks(work.problem) // target.multiprocessors)
    busy = each * (t.steps * step + storing)

    # A block's own latency, which only the blocks beside it can hide.
    alone = max(step * _UNSHARED_STEP * max(1, 4 / t.warps), _LOAD / (t.stages - 1)) + _BARRIER
    adding_up = _CLUSTER_SUM if t.split > 1 else _BLOCK_SUM * (t.slices > 1)
    latency = _START + t.steps * alone + adding_up + t.accumulators * _FINISH
    registers = min(t.accumulators + _OTHER_REGISTERS, 255) * 32 * t.warps
    room, needed = (n + _RESERVED_SHARED_BYTES for n in (target.shared_bytes, t.shared_bytes))
    return math.hypot(busy, -(-each // min(room // needed, 65536 // registers)) * latency)
