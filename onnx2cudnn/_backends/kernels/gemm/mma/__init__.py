"""8-bit and 16-bit convolutions and GEMMs on `mma.sync`, with any epilogue, on every GPU."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.codegen.mma import why_not_on_mma
from onnx2cudnn._backends.kernels.gemm.mma.generator import generate, work_of
from onnx2cudnn._backends.kernels.gemm.mma.tiling import tilings
from onnx2cudnn._backends.kernels.gemm.problem import problem_of, stored_input
from onnx2cudnn._backends.prologues import KIND, match
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._program.kernel import Kernel


def supports(request: Request) -> Declined | None:
    if isinstance(problem := problem_of(request), Declined):
        return problem
    if problem.groups > 1:
        return Declined(f"the convolution has {problem.groups} groups")
    x, w = stored_input(request.partition), request.partition.anchors[0].inputs[1]
    if problem.channels * x.layout.dtype.itemsize % 8:
        return Declined(f"{problem.channels} channels do not fill a multiple of 8 bytes")
    if max(x.layout.reach(x.shape)[1], w.size) >= 1 << 30:
        return Declined("an operand is too large for 32-bit offsets")
    return why_not_on_mma(x.layout.dtype, request.target)


def variants(request: Request) -> list[Kernel]:
    work = work_of(request.partition, request.target)
    ranked = tilings(work)[: request.effort.candidates]
    return [generate(request.partition, work, tiling) for tiling in ranked]


FAMILY = Family(
    name="gemm_mma",
    anchors=(ops.Conv, ops.MatMul),
    group=KIND,
    match=match,
    supports=supports,
    variants=variants,
    only_proposes=True,
)
