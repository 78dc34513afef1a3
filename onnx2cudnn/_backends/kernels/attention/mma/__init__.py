"""Attention of any length on mma, which can take its sizes as arguments."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.attention import wgmma_short
from onnx2cudnn._backends.kernels.attention.mma.generator import (
    empty_row_filler,
    generate,
    warp_counts,
)
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.types import FLOAT32

__all__ = ["FAMILY", "empty_row_filler"]


def offer(request: Request) -> list[Offer] | Declined:
    if not request.target.has_async_mma:
        return Declined(f"needs Ampere or newer, and this is {request.target}")
    (node,) = request.partition.nodes
    if node.output.layout.dtype == FLOAT32 and request.partition.most(node.output.shape[2]) == 1:
        return Declined("the kernel for one query is exact in float32")
    if isinstance(wgmma_short.offer(request), Declined):
        return [Offer(Standing.RIVAL)]
    return [Offer(Standing.RESERVE)]


def variants(request: Request) -> list[Kernel]:
    partition, effort = request.partition, request.effort
    counts = warp_counts(partition.nodes[0], effort.specialise)[: effort.candidates]
    return [generate(partition, effort.specialise, warps) for warps in counts]


FAMILY = Family("attention", "kernel", (ops.Attention,), offer, variants, sized=True)
