"""Divides a convolution's images into patches, for the kernels that are built on `patch.cuh`."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx2cudnn._backends.kernels.codegen.source import Source
from onnx2cudnn._backends.kernels.gemm.epilogue import declare, write_epilogue
from onnx2cudnn._backends.kernels.gemm.problem import Problem
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir.types import even_share
from onnx2cudnn._program.kernel import Kernel

_MODEST_SHARED_BYTES = 99 << 10


class Tiling(NamedTuple):
    """The constants of `Tiling` in patch.cuh."""

    down: int
    across: int
    columns: int
    slabs: int
    warps: int
    patch_rows: int
    patch_columns: int

    @classmethod
    def of(
        cls, p: Problem, down: int, across: int, columns: int, slabs: int, most_warps: int
    ) -> Tiling:
        rows = (down - 1) * p.stride_h + (p.taps_h - 1) * p.dilation_h + 1
        width = (across - 1) * p.stride_w + (p.taps_w - 1) * p.dilation_w + 1
        warps = even_share(-(-down * across // (16 * slabs)), most_warps)
        return cls(down, across, columns, slabs, warps, rows, width)

    @property
    def pixels(self) -> int:
        return self.patch_rows * self.patch_columns

    def blocks(self, p: Problem) -> int:
        sizes = (
            (p.out_height, self.down),
            (p.out_width, self.across),
            (p.groups * p.n, self.columns),
        )
        return p.planes * math.prod(-(-n // each) for n, each in sizes)


def shared_budget(target: Target) -> int:
    """A block that takes no more leaves room for the next kernel to start."""
    return min(_MODEST_SHARED_BYTES, target.shared_bytes)


def generate(partition: Partition, name: str, p: Problem, t: Tiling, shared_bytes: int) -> Kernel:
    """`name` is that of the kernel's folder, its file and its function."""
    headers = "codegen/mma", "gemm/epilogue", "conv/patch", f"conv/{name}/{name}"
    source = Source(partition, True, *headers)
    source.is_in_order = p.groups == 1 or p.is_3d  # or else a patch spans several signals
    sizes, epilogue = declare(source, p, t._asdict()), write_epilogue(source, 8)
    x, w = map(source.pointer, partition.nodes[0].inputs)
    source.line(f"{name}<Tiling>({sizes}, {x}, {w}, {source.block_index}, {epilogue});")
    channels = f" of {t.columns} channels" if p.groups > 1 else ""
    label = f"{name}, {t.down}x{t.across} pixels{channels}, {t.warps} warps of {16 * t.slabs}"
    variant = f"{name}_{t.down}x{t.across}"
    return source.finish(label, variant, t.blocks(p), 32 * t.warps, shared_bytes, awaits=False)
