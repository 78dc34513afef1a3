"""What cuDNN offers for a partition: one plan for all of it, or one for a convolution's start."""

from __future__ import annotations

from onnx2cudnn._backends.cudnn import rules
from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._compile.analysis.magnitudes import is_8_bit
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined


def _offer_fused(request: Request) -> list[Offer] | Declined:
    if objection := rules.objection(request.partition, request.exact):
        return Declined(objection)
    return [Offer(Standing.BUILT_IN if _is_precompiled(request) else Standing.COMPILED)]


def _is_precompiled(request: Request) -> bool:
    partition = request.partition
    op = partition.nodes[0].op
    if isinstance(op, ops.Conv | ops.ConvTranspose) and not is_8_bit(partition.nodes[0]):
        return rules.precompiled_epilogue(partition).length == len(partition.nodes)
    return isinstance(op, ops.Recurrent)


def _offer_split(request: Request) -> list[Offer] | Declined:
    """The convolution with as much as precompiled engines take, and in reserve with nothing."""
    partition = request.partition
    if len(partition.nodes) == 1 or is_8_bit(partition.nodes[0]):
        return []
    candidates: list[Offer] = []
    objection = None
    for length in dict.fromkeys((rules.precompiled_epilogue(partition).length, 1)):
        if length == len(partition.nodes):
            continue
        head, _ = partition.split(length, "")
        if objection := rules.objection(head, request.exact):
            continue
        has_rival = rules.has_compiled_rival(partition, request.exact)
        in_reserve = candidates or (_is_precompiled(request) and not has_rival)
        standing = Standing.RESERVE if in_reserve else Standing.SPLIT
        candidates.append(Offer(standing, length=length))
    return Declined(objection) if objection and not candidates else candidates


FUSED = Family("cudnn", "cudnn", (ops.Op,), _offer_fused)
SPLIT = Family("cudnn_split", "cudnn", (ops.Conv, ops.ConvTranspose), _offer_split)
