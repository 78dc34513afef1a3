"""Divides a stem's image into patches, and writes the call into its kernel."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from onnx2cudnn._backends.kernels.codegen.source import Source
from onnx2cudnn._backends.kernels.gemm.epilogue import declare, write_epilogue
from onnx2cudnn._backends.kernels.gemm.problem import Problem
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import H100, Target
from onnx2cudnn._program.kernel import Kernel

_WIDEST = 128
_BLOCKS_TO_FILL_AN_H100 = 900
# A block that takes no more shared memory than this leaves room for the next kernel to start.
_MODEST_SHARED_BYTES = 99 << 10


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
        return p.planes * math.prod(-(-n // each) for n, each in sizes)

    def shared_bytes(self, p: Problem) -> int:
        return -(-p.k // 16) * 32 * self.columns + self.patch_rows * self.patch_columns * 8


def tilings(p: Problem, target: Target) -> list[Tiling]:
    """Those that fit in shared memory, likeliest first."""
    across = -(-p.out_width // -(-p.out_width // _WIDEST))
    patch_columns = (across - 1) * p.stride_w + (p.taps_w - 1) * p.dilation_w + 1
    taps_h, columns = p.k // 4 // p.taps_w, 32 if p.n <= 32 else 64
    enough = _BLOCKS_TO_FILL_AN_H100 * target.multiprocessors / H100.multiprocessors
    found, budget = set(), min(_MODEST_SHARED_BYTES, target.shared_bytes)
    for rows, slabs, most in itertools.product((1, 2, 4, 8), (1, 2), (4, 8)):
        down = min(rows, p.out_height)
        shares = -(-down * across // (16 * slabs))
        warps = -(-shares // -(-shares // most))
        patch_rows = (down - 1) * p.stride_h + (taps_h - 1) * p.dilation_h + 1
        found.add(Tiling(down, across, columns, slabs, warps, patch_rows, patch_columns))

    def unlikeliness(t: Tiling) -> tuple[float, ...]:
        usual_slabs = 2 if t.blocks(p) > enough / 4 else 1
        distance = abs(math.log(t.blocks(p) / enough))
        return distance + (0 if t.slabs == usual_slabs else 1), -t.warps, *t

    return sorted((t for t in found if t.shared_bytes(p) <= budget), key=unlikeliness)


def generate(partition: Partition, problem: Problem, tiling: Tiling) -> Kernel:
    source = Source(partition, True, "codegen/mma", "gemm/epilogue", "conv/stem/stem")
    source.is_in_order = True
    sizes, epilogue = declare(source, problem, tiling._asdict()), write_epilogue(source, 8)
    x, w = map(source.pointer, partition.nodes[0].inputs)
    source.line(f"stem<Tiling>({sizes}, {x}, {w}, {source.block_index}, {epilogue});")
    label = (
        f"stem, {tiling.down}x{tiling.across} pixels, {tiling.warps} warps of {16 * tiling.slabs}"
    )
    return source.finish(
        label,
        f"stem_{tiling.down}x{tiling.across}",
        tiling.blocks(problem),
        32 * tiling.warps,
        tiling.shared_bytes(problem),
        awaits=False,
    )
