"""Products of a few rows at the speed of memory, with their norm, gate and residual."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.gemm.matvec import tiled
from onnx2cudnn._backends.kernels.gemm.matvec.generator import generate, tilings
from onnx2cudnn._backends.kernels.gemm.matvec.matching import match
from onnx2cudnn._backends.kernels.gemm.matvec.operands import is_tiled, products_of
from onnx2cudnn._program.kernel import Kernel


def variants(request: Request) -> list[Kernel]:
    if is_tiled(products_of(request.partition)[0]):
        chosen = tiled.tilings(request)[: request.effort.candidates]
        return [tiled.generate(request, tiling) for tiling in chosen]
    ranked = tilings(request.partition, request.target)[: request.effort.candidates]
    return [generate(request, tiling) for tiling in ranked]


FAMILY = Family(name="matvec", group="matvec", match=match, variants=variants, sized=True)
