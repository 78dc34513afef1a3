"""The ways that the wgmma kernel can divide a GEMM, and a model of how long each takes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from onnx2cudnn._backends.kernels.gemm.problem import Problem
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir.types import round_up

_SPARE_REGISTERS = 40  # what a thread needs beside its sums
_MOST_TAPS = 49  # in a patch, whose instructions are all written out
_LARGEST_BOX = 256  # that TMA moves, along any axis
_COLUMNS = (32, 64, 96, 128, 160, 192, 256)
# Warpgroups in a consumer, slabs of 64 rows in a warpgroup, and consumers.
_ARRANGEMENTS = (
    (1, 1, 1),
    (2, 1, 1),
    (3, 1, 1),
    (2, 2, 1),
    (1, 1, 2),
    (1, 2, 2),
    (1, 1, 3),
    (2, 1, 2),
)


class Work(NamedTuple):
    """A problem, what follows its sums, and the GPU that runs it."""

    problem: Problem
    residual: bool
    epilogue_cost: int  # instructions for each result
    target: Target
    result_bytes: int = 2  # of an element that leaves by TMA; 0 if threads store their own
    needs_patches: bool = False  # since a phase's results in an image are not evenly spaced rows
    products: int = 1  # which share the problem's columns, and each tile's

    @property
    def half_of_shared(self) -> int:
        """Leaves room for the next kernel to start, and for the kilobyte that a block costs."""
        return (self.target.shared_bytes - 1024) // 2

    @property
    def depth(self) -> int:
        channels = self.problem.channels
        return 32 if round_up(channels, 32) * 1.2 < round_up(channels, 64) else 64

    @property
    def suits_patches(self) -> bool:
        p, taps = self.problem, self.problem.taps_down * self.problem.taps_across
        is_dense = p.groups == p.stride_down == p.stride_across == 1 and p.out_height > 1
        is_wanted = self.needs_patches or (is_dense and taps > 1)
        return is_wanted and self.result_bytes > 0 and taps <= _MOST_TAPS


class Tiling(NamedTuple):
    """The constants of `Tiling` in gemm.cuh."""

    warpgroups: int
    slabs: int
    consumers: int
    columns: int
    depth: int
    resident: bool
    multicast: int
    split: int
    box: int
    patch: bool
    clusters: int = 0
    stages: int = 0
    buffers: int = 0
    shared_bytes: int = 0

    @property
    def rows(self) -> int:
        return self.warpgroups * self.slabs * 64

    @property
    def all_warpgroups(self) -> int:
        return self.warpgroups * self.consumers

    @property
    def registers_at_launch(self) -> int:
        return min(512 // (self.all_warpgroups + 1) // 8 * 8, 248)

    @property
    def registers(self) -> int:
        """What each consumer's thread grows to, at the producers' expense; 0 if it need not."""
        even = self.registers_at_launch
        if self.slabs * self.columns // 2 + _SPARE_REGISTERS <= even:
            return 0
        return (even * (self.all_warpgroups + 1) - 32) // self.all_warpgroups // 8 * 8

    @property
    def threads(self) -> int:
        return self.all_warpgroups * 128 + (128 if self.registers else 64)

    def taps(self, p: Problem) -> int:
        """In one step."""
        return p.taps_down * p.taps_across if self.patch else 1

    def steps(self, p: Problem) -> int:
        """Of one block, for one tile."""
        return p.k // p.channels // self.taps(p) * -(-p.channels // self.depth) // self.split

    def patch_size(self, p: Problem) -> tuple[int, int]:
        """The pixels that a step loads, across and down."""
        if not self.patch:
            return 8, self.rows // 8
        halo = (p.taps_across - 1) * p.dilation_across, (p.taps_down - 1) * p.dilation_down
        return 8 + halo[0], self.rows // 8 + halo[1]

    def input_bytes(self, p: Problem) -> int:
        return round_up(math.prod(self.patch_size(p)) * self.depth * 2, 1024)

    def tiles_across(self, p: Problem) -> int:
        return p.groups * -(-p.n // self.columns)

    def tiles(self, p: Problem) -> int:
        rows = p.m
        if self.patch:
            strips = p.m // (p.out_width * p.out_height) * -(-p.out_width // 8)
            rows = strips * round_up(8 * p.out_height, self.rows)
        return -(-rows // (self.rows * self.multicast)) * self.tiles_across(p)

    def __str__(self) -> str:
        notes = [
            f"{self.rows}x{self.columns} tiles",
            f"{self.consumers} x {self.warpgroups} warpgroups",
            f"{self.stages} stages",
        ]
        if self.patch:
            notes.append(f"patches {self.depth} deep")
        if self.resident:
            notes.append("resident weights")
        if self.multicast > 1:
            notes.append("shared weights")
        if self.split > 1:
            notes.append(f"K split {self.split} ways")
        return ", ".join(notes)


@functools.lru_cache(256)
def tilings(work: Work) -> list[Tiling]:
    """Likeliest first."""
    found = {
        str(fitted): fitted
        for outline in _outlines(work)
        for budget in (work.target.shared_bytes, work.half_of_shared)
        if (fitted := _fitted(work, outline, budget))
    }
    return sorted(found.values(), key=lambda tiling: (estimate(work, tiling), tiling))


def _outlines(work: Work) -> Iterator[Tiling]:
    p = work.problem
    whole = round_up(p.n, 16)
    widths = {n for n in (*_COLUMNS, whole) if n <= min(whole, 256)}
    if work.products > 1:  # each fills whole boxes
        widths = {n for n in widths if n % (32 * work.products) == 0}
    loads = [] if work.needs_patches else [(work.depth, False)]
    loads += [(depth, True) for depth in {32, work.depth} if work.suits_patches]
    every = itertools.product(_ARRANGEMENTS, widths, loads)
    for (warpgroups, slabs, consumers), columns, (depth, patch) in every:
        results = columns // work.products
        box = 64 if results % 64 == 0 or results == whole > 32 else 32
        box = 32 if work.result_bytes == 4 else box
        box = 128 if work.result_bytes == 1 and columns % 128 == 0 else box
        plain = Tiling(warpgroups, slabs, consumers, columns, depth, False, 1, 1, box, patch)
        if slabs * columns // 2 + _SPARE_REGISTERS > (plain.registers or 255):
            continue
        # One instruction's operands must fit in the registers that a thread starts with.
        if columns // 2 + 32 > plain.registers_at_launch or plain.rows - 64 >= p.m:
            continue
        if max(plain.patch_size(p)) > _LARGEST_BOX:
            continue
        across, tiles, steps = plain.tiles_across(p), plain.tiles(p), plain.steps(p)
        if tiles > (consumers - 1) * work.target.multiprocessors:
            yield plain._replace(clusters=min(tiles, work.target.multiprocessors))
            if tiles > work.target.multiprocessors >= across:
                yield plain._replace(
                    resident=True, clusters=work.target.multiprocessors // across * across
                )
            if p.m > plain.rows and steps * plain.taps(p) > 2 and work.target.largest_cluster > 1:
                paired = plain._replace(multicast=2)
                yield paired._replace(
                    clusters=min(paired.tiles(p), work.target.multiprocessors // 2)
                )
        for split in (2, 3, 4, 6, 8) if consumers == slabs == 1 else ():
            most = min(work.target.largest_cluster, work.target.multiprocessors // tiles)
            if steps % split == 0 and split <= most:
                yield plain._replace(split=split, clusters=tiles)


def _fitted(work: Work, t: Tiling, budget: int) -> Tiling | None:
    """`t` with as many stages and buffers as fit in `budget` bytes of shared memory."""
    p = work.problem
    steps, rounds = t.steps(p), -(-t.tiles(p) // t.clusters)
    if budget < work.target.shared_bytes and rounds > 1:
        return None
    owners = -(-t.all_warpgroups * 4 // t.split)
    boxes = -(-t.columns // (work.products * t.box)) * t.slabs
    weights, buffer = t.taps(p) * t.columns * t.depth * 2, owners * 16 * t.box * work.result_bytes
    if work.residual and work.result_bytes == 1:
        buffer *= 2  # SETS
    streamed, kept = (0, weights * steps) if t.resident else (weights, 0)
    stage = t.input_bytes(p) + streamed
    partials = owners * (t.split - 1) * t.slabs * 16 * t.columns * 4
    fixed = kept + partials + 1024
    least = boxes if work.residual else min(boxes, 2)
    stages = min((budget - fixed - least * buffer) // stage, steps * rounds, 12)
    if stages < min(3, steps * rounds):
        return None
    buffers = min(boxes, (budget - fixed - stages * stage) // max(buffer, 1))
    total = fixed + stages * stage + buffers * buffer
    return t._replace(stages=stages, buffers=buffers, shared_bytes=total)


def band(work: Work, t: Tiling) -> int:
    """How many tiles a walk takes downwards before it moves across.

    Weights that overflow L2 are then read from memory once for each band, not for each wave.
    """
    p, room = work.problem, work.target.l2_bytes // 4
    if t.resident or p.groups * p.n * p.k * 2 <= room:
        return 1
    down = t.tiles(p) // t.tiles_across(p)
    most = max(room // (t.rows * t.multicast * p.channels * 2), 1)
    return -(-down // -(-down // most))


def estimate(work: Work, t: Tiling) -> float:
    """In cycles, less what every tiling pays. The constants are fitted to timings on an H200."""
    p = work.problem
    steps, taps = t.steps(p), t.taps(p)
    rounds = -(-t.tiles(p) // t.clusters)
    busy = t.clusters * t.multicast * t.split / work.target.multiprocessors
    instructions = steps * taps * t.rows / 64 * t.depth / 16
    multiplying = instructions * max(t.columns / 2, 16 + t.columns / 4)
    streamed_columns = 0 if t.resident else t.columns / t.multicast
    loaded = steps * (t.input_bytes(p) + taps * streamed_columns * t.depth * 2)
    results = t.columns / work.products
    stored = t.rows * results * (work.result_bytes or 4) * (2 if work.residual else 1) / t.split
    rate = min(184, 54 / busy)  # bytes a cycle, for one block
    looping = max(multiplying, loaded / rate, steps * 76 / max(t.stages - 1, 1)) + steps * 40
    issued = t.slabs * results / 2 * work.epilogue_cost * 0.92
    finishing = issued * max(t.warpgroups, 1.64)
    if t.split > 1:
        finishing += t.rows * t.columns * 4 / 31
    in_turns = (looping + finishing) / t.consumers
    each = max(looping, in_turns, (loaded + stored) / rate, issued * t.warpgroups) + in_turns / 6
    starting = 210.0 * t.all_warpgroups + (440 if t.shared_bytes > work.half_of_shared else 0)
    if t.patch:  # nothing is multiplied until a large first stage is in
        each += loaded / rate / 8
        starting += (t.input_bytes(p) + taps * t.columns * t.depth * 2) / rate / 2
    clustering = (340 if t.multicast > 1 else 0) + (1130 * busy if t.split > 2 else 0)
    return starting + clustering + looping + finishing + (rounds - 1) * each
