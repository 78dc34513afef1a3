"""Writes the call into the GEMM on mma."""

from __future__ import annotations

from onnx2cudnn._backends.kernels.codegen.source import Source
from onnx2cudnn._backends.kernels.gemm.epilogue import declare, write_epilogue, write_prologue
from onnx2cudnn._backends.kernels.gemm.mma.tiling import Tiling, Work
from onnx2cudnn._backends.kernels.gemm.problem import in_16_bit_words, stored_input
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._program.kernel import Kernel

HEADERS = "codegen/mma", "codegen/cluster", "gemm/epilogue", "gemm/mma/inputs", "gemm/mma/gemm"


def work_of(partition: Partition, target: Target) -> Work:
    shape = partition.anchors[0].output.shape
    moved = sum(x.layout.dtype.itemsize for x in partition.epilogue_operands if x.shape == shape)
    return Work(in_16_bit_words(partition), target, moved, bool(partition.prologue))


def generate(partition: Partition, work: Work, tiling: Tiling) -> Kernel:
    source, w = Source(partition, True, *HEADERS), partition.anchors[0].inputs[1]
    arguments = (
        declare(source, work.problem, tiling.constants),
        *map(source.pointer, (stored_input(partition), w)),
        source.block_index,
        write_epilogue(source, tiling.lanes),
        *([write_prologue(source)] if work.has_prologue else ()),
    )
    if not isinstance(w, Weight):
        source.line("await_predecessor();")
    source.line(f"gemm<Tiling>({', '.join(arguments)});")
    role = "mma_patch" if tiling.patch else "mma"
    return finish(source, tiling, f"mma, {tiling}", role, tiling.blocks(work.problem))


def finish(
    source: Source, tiling: Tiling, label: str, role: str, blocks: int, prefetches: bool = True
) -> Kernel:
    variant = f"{role}_{tiling.rows}x{tiling.columns}"
    if tiling.split > 1:
        variant += f"_splitk{tiling.split}"
    return source.finish(
        label,
        variant,
        blocks,
        32 * tiling.warps,
        tiling.shared_bytes,
        tiling.split,
        awaits=False,
        prefetches=prefetches,
    )
