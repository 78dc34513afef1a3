"""Products of a few rows at the speed of memory, with their norm, gate and residual."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.gemm.matvec.generator import generate, tilings
from onnx2cudnn._backends.kernels.gemm.matvec.matching import match
from onnx2cudnn._program.kernel import Kernel


def variants(request: Request) -> list[Kernel]:
    ranked = tilings(request.partition, request.target)[: request.effort.candidates]
    return [generate(request, tiling) for tiling in ranked]


FAMILY = Family(name="matvec", group="matvec", match=match, variants=variants, sized=True)
