"""8-bit and 16-bit convolutions and GEMMs on Hopper's wgmma and TMA, with any epilogue."""

from __future__ import annotations

from onnx2cudnn._backends.candidate import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.codegen import reasons
from onnx2cudnn._backends.kernels.codegen.gemm import Problem
from onnx2cudnn._backends.kernels.gemm_wgmma.generator import generate, work_of
from onnx2cudnn._backends.kernels.gemm_wgmma.tiling import tilings
from onnx2cudnn._compile.passes.magnitudes import is_8_bit
from onnx2cudnn._declined import Declined
from onnx2cudnn._ir import ops

_TOO_SMALL = 1 << 25  # multiply-adds, below which setting up the pipeline may not pay


def offer(request: Request) -> list[Offer] | Declined:
    if isinstance(work := work_of(request), Declined):
        return work
    if is_8_bit(request.partition.nodes[0]):
        return [Offer(Standing.UNRIVALLED, reasons.EIGHT_BITS)]
    return [Offer(Standing.FAVOURITE, reasons.QUICKER_ON_HOPPER)]


def spare_variants(problem: Problem, request: Request) -> int:
    """How many of the effort's candidates are better spent on a kernel that starts sooner."""
    small = problem.m * problem.n * problem.k <= _TOO_SMALL
    return request.effort.candidates // 3 if small else 0


def variants(request: Request) -> list[Kernel]:
    work = work_of(request)
    assert not isinstance(work, Declined)
    own = request.effort.candidates
    if not is_8_bit(request.partition.nodes[0]):  # the kernel on mma takes its share
        own = -(-(own - spare_variants(work.problem, request)) * 2 // 3)
    return [generate(request.partition, work, tiling) for tiling in tilings(work)[:own]]


FAMILY = Family("gemm_wgmma", "kernel", (ops.Conv, ops.MatMul), offer, variants)
