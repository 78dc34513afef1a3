"""Two products of narrow rows on Hopper, whose hidden rows never leave the registers."""

from __future__ import annotations

from onnx2cudnn._backends.family import NEEDS_EXACT_SIZES, Family, Request
from onnx2cudnn._backends.kernels.gemm.mlp.generator import generate, rows_of, tilings
from onnx2cudnn._backends.kernels.gemm.mlp.matching import match
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._program.kernel import Kernel

_ROWS_TO_FILL_A_MULTIPROCESSOR = 128


def supports(request: Request) -> Declined | None:
    partition, target = request.partition, request.target
    if not (request.effort.specialise or partition.is_prepared):
        return NEEDS_EXACT_SIZES
    if partition.is_packed:
        return Declined("its tokens are packed, and it would compute the padding too")
    if rows_of(partition.at_example) < _ROWS_TO_FILL_A_MULTIPROCESSOR * target.multiprocessors:
        return Declined("its rows are too few to fill the GPU")
    if not tilings(partition, target):
        # Streaming them through a ring is no quicker than two products.
        return Declined("its weights do not fit in shared memory")
    return None


def variants(request: Request) -> list[Kernel]:
    ranked = tilings(request.partition, request.target)[: request.effort.candidates]
    return [generate(request.partition, tiling, request.target) for tiling in ranked]


FAMILY = Family(
    name="mlp",
    group="mlp",
    match=match,
    supports=supports,
    variants=variants,
    sized=True,
    only_proposes=True,
)
