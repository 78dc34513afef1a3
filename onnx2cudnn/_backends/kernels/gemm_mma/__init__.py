"""16-bit convolutions and matrix multiplications too small or too thin for the libraries."""

from __future__ import annotations

from onnx2cudnn._backends.candidate import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels import gemm_wgmma, stem
from onnx2cudnn._backends.kernels.codegen import gemm
from onnx2cudnn._backends.kernels.gemm_mma.generator import generate
from onnx2cudnn._backends.kernels.gemm_mma.tiling import tilings
from onnx2cudnn._declined import Declined
from onnx2cudnn._ir import ops


def offer(request: Request) -> list[Offer] | Declined:
    if isinstance(problem := gemm.flat_problem(gemm.problem_of(request)), Declined):
        return problem
    if not isinstance(stem.offer(request), Declined):
        return Declined("the stem kernel suits an image of four channels better")
    if isinstance(gemm_wgmma.offer(request), Declined):
        return [Offer(Standing.RIVAL if gemm.could_win(problem, request) else Standing.RESERVE)]
    if gemm_wgmma.spare_variants(problem, request):
        return [Offer(Standing.RIVAL)]
    return Declined("the wgmma kernel is likelier to be the quickest")


def variants(request: Request) -> list[Kernel]:
    problem = gemm.problem_of(request)
    assert not isinstance(problem, Declined)
    if isinstance(gemm_wgmma.offer(request), Declined):
        count = -(-request.effort.candidates // 2)
    else:
        count = gemm_wgmma.spare_variants(problem, request)
    ranked = tilings(problem, request.target)
    return [generate(request.partition, problem, tiling) for tiling in ranked[:count]]


FAMILY = Family("gemm_mma", "kernel", (ops.Conv, ops.MatMul), offer, variants)
