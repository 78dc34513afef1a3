"""The first convolution of an image model, whose input has four channels."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from onnx2cudnn._backends.kernels import product
from onnx2cudnn._backends.kernels.product import Problem
from onnx2cudnn._backends.kernels.source import Generated, Source
from onnx2cudnn._partition.partition import Partition

_MOST_TAPS = 128
_SHARED_BYTES = 99 << 10
_WIDEST = 128
_BLOCKS_TO_FILL_A_GPU = 900


class Tiling(NamedTuple):
    """The constants of `Tiling` in stem.cuh."""

    down: int
    across: int
    columns: int
    slabs: int
    warps: int
    patch_rows: int
    patch_columns: int

    def blocks(self, p: Problem) -> int:
        sizes = (p.out_height, self.down), (p.out_width, self.across), (p.n, self.columns)
        return p.m // (p.out_height * p.out_width) * math.prod(-(-n // each) for n, each in sizes)

    def shared_bytes(self, p: Problem) -> int:
        return -(-p.k // 16) * 32 * self.columns + self.patch_rows * self.patch_columns * 8


def tilings(p: Problem) -> list[Tiling]:
    """Likeliest first, and none where the kernel does not apply."""
    if p.channels != 4 or p.k > 4 * _MOST_TAPS:
        return []
    across = -(-p.out_width // -(-p.out_width // _WIDEST))
    patch_columns = (across - 1) * p.stride_across + (p.taps_across - 1) * p.dilation_across + 1
    taps_down, columns = p.k // 4 // p.taps_across, 32 if p.n <= 32 else 64
    found = set()
    for rows, slabs, most in itertools.product((1, 2, 4, 8), (1, 2), (4, 8)):
        down = min(rows, p.out_height)
        shares = -(-down * across // (16 * slabs))
        warps = -(-shares // -(-shares // most))
        patch_rows = (down - 1) * p.stride_down + (taps_down - 1) * p.dilation_down + 1
        found.add(Tiling(down, across, columns, slabs, warps, patch_rows, patch_columns))

    def unlikeliness(t: Tiling) -> tuple[float, ...]:
        many = t.blocks(p) > _BLOCKS_TO_FILL_A_GPU / 4
        distance = abs(math.log(t.blocks(p) / _BLOCKS_TO_FILL_A_GPU))
        return distance + (t.slabs != 1 + many), -t.warps, *t

    return sorted((t for t in found if t.shared_bytes(p) <= _SHARED_BYTES), key=unlikeliness)


def generate(partition: Partition, problem: Problem, tiling: Tiling) -> Generated:
    source = Source(partition, True, "mma", "stem")
    product.call(source, "stem", problem, tiling._asdict())
    label = (
        f"stem, {tiling.down}x{tiling.across} pixels, {tiling.warps} warps of {16 * tiling.slabs}"
    )
    return source.finish(
        label, tiling.blocks(problem), 32 * tiling.warps, tiling.shared_bytes(problem), awaits=False
    )
