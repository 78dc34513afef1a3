"""Products of a few rows at the speed of memory, with their norm, gate and residual."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.gemm.matvec.generator import generate, tilings
from onnx2cudnn._ir import ops


def offer(request: Request) -> list[Offer]:
    return [Offer(Standing.UNRIVALLED)]


def variants(request: Request) -> list[Kernel]:
    ranked = tilings(request.partition, request.target)[: -(-request.effort.candidates // 2)]
    return [generate(request.partition, tiling) for tiling in ranked]


FAMILY = Family("matvec", "kernel", (ops.MatMul,), offer, variants, sized=True, groups=("matvec",))
