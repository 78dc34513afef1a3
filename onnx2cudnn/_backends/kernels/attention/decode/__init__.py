"""Attention for one query, with its keys split among the blocks of a cluster."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.attention.decode.generator import generate
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined

_REASON = "one query leaves tensor cores idle, and a generated kernel spreads its keys over the GPU"


def offer(request: Request) -> list[Offer] | Declined:
    if request.partition.most(request.partition.nodes[0].output.shape[2]) > 1:
        return Declined("there is more than one query")
    return [Offer(Standing.FAVOURITE, _REASON)]


def variants(request: Request) -> list[Kernel]:
    return [generate(request.partition, request.effort.specialise, request.target)]


FAMILY = Family("decode_attention", "kernel", (ops.Attention,), offer, variants, sized=True)
