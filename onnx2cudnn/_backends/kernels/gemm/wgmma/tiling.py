"""The ways that the wgmma kernel can divide a GEMM, and a model of how long each takes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from onnx2cudnn._backends.kernels.codegen.wgmma import registers_for
from onnx2cudnn._backends.kernels.gemm.problem import Problem
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir.types import even_share, round_up

_SPARE_REGISTERS = 40  # what a thread needs beside its accumulators
_MOST_TAPS = 49  # in a patch, whose instructions are all written out
_LARGEST_BOX = 256  # that TMA moves, along any axis
_NO_SECOND_TILE = 1 << 28  # as the stride of a cluster that splits K, and so takes only one
_TILE_NS = (32, 64, 96, 128, 160, 192, 256)
# Warpgroups in a consumer, MMAs of 64 rows in a warpgroup, and consumers.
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
    """A problem, what follows its accumulators, and the GPU that runs it."""

    problem: Problem
    residual: bool
    epilogue_cost: int  # instructions for each result
    target: Target
    out_bytes: int = 2  # of an element that leaves by TMA; 0 if threads store their own
    needs_patches: bool = False  # since a phase's results in an image are not evenly spaced rows
    products: int = 1  # which share the problem's columns, and each tile's
    has_room_for_patches: bool = True  # whose rows, with those outside the images, count in 32 bits
    is_line: bool = False  # whether its window slides along one axis

    @property
    def half_of_shared(self) -> int:
        """Leaves room for the next kernel to start, and for the kilobyte that a block costs."""
        return (self.target.shared_bytes - 1024) // 2

    @property
    def tile_k(self) -> int:
        channels = self.problem.channels
        return 32 if round_up(channels, 32) * 1.2 < round_up(channels, 64) else 64

    @property
    def suits_patches(self) -> bool:
        p, taps = self.problem, self.problem.taps_h * self.problem.taps_w
        is_dense = p.stride_h == p.stride_w == 1 and (p.out_height > 1 or self.is_line)
        is_wanted = self.needs_patches or (is_dense and taps > 1 and not p.is_transposed)
        return is_wanted and self.has_room_for_patches and self.out_bytes > 0 and taps <= _MOST_TAPS


class Tiling(NamedTuple):
    """The constants of `Tiling` in gemm.cuh."""

    warpgroups: int
    mmas_m: int
    consumers: int
    tile_n: int
    tile_k: int
    resident: bool
    multicast: int
    split_k: int
    box_n: int
    patch: bool
    strip: int = 8  # the pixels across a patch, less its halo
    clusters: int = 0
    stages: int = 0
    buffers: int = 0
    shared_bytes: int = 0

    @property
    def tile_m(self) -> int:
        return self.warpgroups * self.mmas_m * 64

    @property
    def all_warpgroups(self) -> int:
        return self.warpgroups * self.consumers

    @property
    def registers_at_launch(self) -> int:
        return min(registers_for(self.all_warpgroups + 1), 248)

    @property
    def registers(self) -> int:
        """What each consumer's thread grows to, at the producers' expense; 0 if it need not."""
        even = self.registers_at_launch
        if self.mmas_m * self.tile_n // 2 + _SPARE_REGISTERS <= even:
            return 0
        return (even * (self.all_warpgroups + 1) - 32) // self.all_warpgroups // 8 * 8

    @property
    def threads(self) -> int:
        return self.all_warpgroups * 128 + (128 if self.registers else 64)

    def taps(self, p: Problem) -> int:
        """In one step."""
        return p.taps_h * p.taps_w if self.patch else 1

    def k_tiles(self, p: Problem) -> int:
        """Of one block, for one tile."""
        return p.k // p.channels // self.taps(p) * -(-p.channels // self.tile_k) // self.split_k

    def patch_size(self, p: Problem) -> tuple[int, int]:
        """The pixels that a step loads, across and down."""
        across, down = self.strip, self.tile_m // self.strip
        if not self.patch:
            return across, down
        return across + (p.taps_w - 1) * p.dilation_w, down + (p.taps_h - 1) * p.dilation_h

    def input_bytes(self, p: Problem) -> int:
        return round_up(math.prod(self.patch_size(p)) * self.tile_k * 2, 1024)

    def tiles_n(self, p: Problem) -> int:
        return p.groups * -(-p.n // self.tile_n)

    def rows(self, p: Problem) -> int:
        """With those of patches that reach outside the images."""
        if not self.patch:
            return p.m
        strips = p.planes * -(-p.out_width // self.strip)
        if self.strip == self.tile_m:
            return strips * self.strip * p.out_height
        return strips * round_up(self.strip * p.out_height, self.tile_m)

    def tiles(self, p: Problem) -> int:
        return -(-self.rows(p) // (self.tile_m * self.multicast)) * self.tiles_n(p)

    def __str__(self) -> str:
        notes = [
            f"{self.tile_m}x{self.tile_n} tiles",
            f"{self.consumers} x {self.warpgroups} warpgroups",
            f"{self.stages} stages",
        ]
        if self.patch:
            notes.append(f"patches {self.tile_k} deep")
        if self.resident:
            notes.append("resident weights")
        if self.multicast > 1:
            notes.append("shared weights")
        if self.split_k > 1:
            notes.append(f"K split {self.split_k} ways")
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
    widths = {n for n in (*_TILE_NS, whole) if n <= min(whole, 256)}
    if work.products > 1:  # each fills whole boxes
        widths = {n for n in widths if n % (32 * work.products) == 0}
    loads = [] if work.needs_patches else [(work.tile_k, False)]
    loads += [(tile_k, True) for tile_k in {32, work.tile_k} if work.suits_patches]
    every = itertools.product(_ARRANGEMENTS, widths, loads)
    for (warpgroups, mmas_m, consumers), tile_n, (tile_k, patch) in every:
        results = tile_n // work.products
        box_n = 64 if results % 64 == 0 or results == whole > 32 else 32
        box_n = 32 if work.out_bytes == 4 else box_n
        box_n = 128 if work.out_bytes == 1 and tile_n % 128 == 0 else box_n
        plain = Tiling(warpgroups, mmas_m, consumers, tile_n, tile_k, False, 1, 1, box_n, patch)
        plain = plain._replace(strip=plain.tile_m) if patch and work.is_line else plain
        if mmas_m * tile_n // 2 + _SPARE_REGISTERS > (plain.registers or 255):
            continue
        # One instruction's operands must fit in the registers that a thread starts with.
        if tile_n // 2 + 32 > plain.registers_at_launch or plain.tile_m - 64 >= p.m:
            continue
        if max(plain.patch_size(p)) > _LARGEST_BOX:
            continue
        tiles_n, tiles, k_tiles = plain.tiles_n(p), plain.tiles(p), plain.k_tiles(p)
        if tiles > (consumers - 1) * work.target.multiprocessors:
            yield plain._replace(clusters=min(tiles, work.target.multiprocessors))
            if tiles > work.target.multiprocessors >= tiles_n:
                yield plain._replace(
                    resident=True, clusters=work.target.multiprocessors // tiles_n * tiles_n
                )
            if (
                p.m > plain.tile_m
                and k_tiles * plain.taps(p) > 2
                and work.target.largest_cluster > 1
            ):
                paired = plain._replace(multicast=2)
                yield paired._replace(
                    clusters=min(paired.tiles(p), work.target.multiprocessors // 2)
                )
        for split_k in (2, 3, 4, 6, 8) if consumers == mmas_m == 1 else ():
            most = min(work.target.largest_cluster, work.target.multiprocessors // tiles)
            if k_tiles % split_k == 0 and split_k <= most:
                yield plain._replace(split_k=split_k, clusters=tiles)


def _fitted(work: Work, t: Tiling, budget: int) -> Tiling | None:
    """`t` with as many stages and buffers as fit in `budget` bytes of shared memory."""
    p = work.problem
    k_tiles, rounds = t.k_tiles(p), -(-t.tiles(p) // t.clusters)
    if budget < work.target.shared_bytes and rounds > 1:
        return None
    owners = -(-t.all_warpgroups * 4 // t.split_k)
    boxes = -(-t.tile_n // (work.products * t.box_n)) * t.mmas_m
    weights, buffer = t.taps(p) * t.tile_n * t.tile_k * 2, owners * 16 * t.box_n * work.out_bytes
    if work.residual and work.out_bytes == 1:
        buffer *= 2  # SETS
    streamed, kept = (0, weights * k_tiles) if t.resident else (weights, 0)
    stage = t.input_bytes(p) + streamed
    partials = owners * (t.split_k - 1) * t.mmas_m * 16 * t.tile_n * 4
    fixed = kept + partials + 1024
    least = boxes if work.residual else min(boxes, 2)
    stages = min((budget - fixed - least * buffer) // stage, k_tiles * rounds, 12)
    if stages < min(3, k_tiles * rounds):
        return None
    buffers = min(boxes, (budget - fixed - stages * stage) // max(buffer, 1))
    total = fixed + stages * stage + buffers * buffer
    return t._replace(stages=stages, buffers=buffers, shared_bytes=total)


def for_any_size(work: Work, t: Tiling) -> Tiling:
    """`t`, for a problem that may have many more tiles than the one that it was chosen for."""
    if t.split_k > 1:
        return t._replace(clusters=_NO_SECOND_TILE)
    return t if t.resident else t._replace(clusters=work.target.multiprocessors // t.multicast)


def band(work: Work, t: Tiling) -> int:
    """How many tiles a walk takes downwards before it moves across.

    Weights that overflow L2 are then read from memory once for each band, not for each wave.
    """
    p, room = work.problem, work.target.l2_bytes // 4
    if t.resident or p.groups * p.n * p.k * 2 <= room:
        return 1
    tiles_m = t.tiles(p) // t.tiles_n(p)
    most = max(room // (t.tile_m * t.multicast * p.channels * 2), 1)
    return even_share(tiles_m, most)


def estimate(work: Work, t: Tiling) -> float:
    """In cycles, less what every tiling pays. The constants are fitted to timings on an H200."""
    p = work.problem
    k_tiles, taps = t.k_tiles(p), t.taps(p)
    rounds = -(-t.tiles(p) // t.clusters)
    busy = t.clusters * t.multicast * t.split_k / work.target.multiprocessors
    instructions = k_tiles * taps * t.tile_m / 64 * -(-min(t.tile_k, p.channels) // 16)
    multiplying = instructions * max(t.tile_n / 2, 16 + t.tile_n / 4)
    streamed_columns = 0 if t.resident else t.tile_n / t.multicast
    loaded = k_tiles * (t.input_bytes(p) + taps * streamed_columns * t.tile_k * 2)
    loaded *= 3 if p.groups > 1 and p.channels % 64 and not p.is_transposed else 1  # short rows
    results = t.tile_n / work.products
    stored = t.tile_m * results * (work.out_bytes or 4) * (2 if work.residual else 1) / t.split_k
    rate = min(184, 54 / busy)  # bytes a cycle, for one block
    looping = max(multiplying, loaded / rate, k_tiles * 76 / max(t.stages - 1, 1)) + k_tiles * 40
    issued = t.mmas_m * results / 2 * work.epilogue_cost * 0.92
    finishing = issued * max(t.warpgroups, 1.64)
    if t.split_k > 1:
        finishing += t.tile_m * t.tile_n * 4 / 31
    in_turns = (looping + finishing) / t.consumers
    each = max(looping, in_turns, (loaded + stored) / rate, issued * t.warpgroups) + in_turns / 6
    starting = 210.0 * t.all_warpgroups + (440 if t.shared_bytes > work.half_of_shared else 0)
    if t.patch:  # nothing is multiplied until a large first stage is in
        each += loaded / rate / 8
        starting += (t.input_bytes(p) + taps * t.tile_n * t.tile_k * 2) / rate / 2
    clustering = (340 if t.multicast > 1 else 0) + (1130 * busy if t.split_k > 2 else 0)
    return starting + clustering + looping + finishing + (rounds - 1) * each
