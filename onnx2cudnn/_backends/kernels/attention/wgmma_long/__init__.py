"""Attention on Hopper over any number of keys, with any mask."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.attention.heads import why_not_on_wgmma
from onnx2cudnn._backends.kernels.attention.wgmma_long.generator import generate, tilings
from onnx2cudnn._compile.partition.partition import INLINED
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._program.kernel import Kernel


def supports(request: Request) -> Declined | None:
    partition = request.partition
    if declined := why_not_on_wgmma(partition):
        return declined
    if partition.most(partition.nodes[-1].output.shape[2]) == 1 and not partition.group:
        return Declined("there is only one query")
    return None


def variants(request: Request) -> list[Kernel]:
    partition, target = request.partition, request.target
    ranked = tilings(partition, target)[: request.effort.candidates]
    return [generate(partition, request.effort.specialise, tiling, target) for tiling in ranked]


FAMILY = Family(
    name="long_attention",
    anchors=(ops.Attention,),
    group=INLINED,
    supports=supports,
    variants=variants,
    sized=True,
)
