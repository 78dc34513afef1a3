"""Writes the call into the GEMM on mma."""

from __future__ import annotations

from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.codegen.source import Source
from onnx2cudnn._backends.kernels.gemm.epilogue import call
from onnx2cudnn._backends.kernels.gemm.mma.tiling import Tiling
from onnx2cudnn._backends.kernels.gemm.problem import Problem
from onnx2cudnn._compile.partition.partition import Partition


def generate(partition: Partition, problem: Problem, tiling: Tiling) -> Kernel:
    source = Source(partition, True, "codegen/mma", "gemm/mma/gemm")
    call(source, "gemm", problem, tiling._asdict())
    return finish(source, tiling, f"product, {tiling}", "mma", tiling.blocks(problem))


def finish(
    source: Source, tiling: Tiling, label: str, role: str, blocks: int, prefetches: bool = True
) -> Kernel:
    threads = 32 * tiling.warps_down * tiling.warps_across
    variant = f"{role}_{tiling.rows}x{tiling.columns}"
    if tiling.split > 1:
        variant += f"_splitk{tiling.split}"
    return source.finish(
        label,
        variant,
        blocks,
        threads,
        tiling.shared_bytes,
        tiling.split,
        awaits=False,
        prefetches=prefetches,
    )
