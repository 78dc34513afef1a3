"""16-bit convolutions and matrix multiplications too small or too thin for the libraries."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.gemm.mma.generator import generate
from onnx2cudnn._backends.kernels.gemm.mma.tiling import tilings
from onnx2cudnn._backends.kernels.gemm.problem import flat_problem, problem_of
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined


def supports(request: Request) -> Declined | None:
    problem = flat_problem(problem_of(request))
    if isinstance(problem, Declined):
        return problem
    x, w = request.partition.nodes[0].inputs
    if max(x.layout.reach(x.shape)[1], w.size) >= 1 << 30:
        return Declined("an operand is too large for 32-bit offsets")
    return None


def variants(request: Request) -> list[Kernel]:
    problem = problem_of(request)
    assert not isinstance(problem, Declined)
    ranked = tilings(problem, request.target)[: request.effort.candidates]
    return [generate(request.partition, problem, tiling) for tiling in ranked]


FAMILY = Family(
    name="gemm_mma", anchors=(ops.Conv, ops.MatMul), supports=supports, variants=variants
)
