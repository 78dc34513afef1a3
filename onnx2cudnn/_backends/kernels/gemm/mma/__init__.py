"""16-bit convolutions and matrix multiplications too small or too thin for the libraries."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.conv import stem
from onnx2cudnn._backends.kernels.gemm import wgmma
from onnx2cudnn._backends.kernels.gemm.mma.generator import generate
from onnx2cudnn._backends.kernels.gemm.mma.tiling import tilings
from onnx2cudnn._backends.kernels.gemm.problem import could_win, flat_problem, problem_of
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined


def offer(request: Request) -> list[Offer] | Declined:
    if isinstance(problem := flat_problem(problem_of(request)), Declined):
        return problem
    if not isinstance(stem.offer(request), Declined):
        return Declined("the stem kernel suits an image of four channels better")
    if isinstance(wgmma.offer(request), Declined):
        return [Offer(Standing.RIVAL if could_win(problem, request) else Standing.RESERVE)]
    if wgmma.spare_variants(problem, request):
        return [Offer(Standing.RIVAL)]
    return Declined("the wgmma kernel is likelier to be the quickest")


def variants(request: Request) -> list[Kernel]:
    problem = problem_of(request)
    assert not isinstance(problem, Declined)
    if isinstance(wgmma.offer(request), Declined):
        count = -(-request.effort.candidates // 2)
    else:
        count = wgmma.spare_variants(problem, request)
    ranked = tilings(problem, request.target)
    return [generate(request.partition, problem, tiling) for tiling in ranked[:count]]


FAMILY = Family("gemm_mma", "kernel", (ops.Conv, ops.MatMul), offer, variants)
