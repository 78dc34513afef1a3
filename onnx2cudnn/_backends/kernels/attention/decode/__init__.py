"""Attention for one query, with its keys split among blocks."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.attention.decode.generator import generate
from onnx2cudnn._backends.kernels.attention.decode.pages import KIND, match
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._program.kernel import Kernel


def supports(request: Request) -> Declined | None:
    node = request.partition.nodes[-1]
    assert isinstance(node.op, ops.Attention)
    if node.op.packed or request.partition.most(node.output.shape[2]) > 1:
        return Declined("there is more than one query")
    return None


def variants(request: Request) -> list[Kernel]:
    return [generate(request.partition, request.effort.specialise, request.target)]


FAMILY = Family(
    name="decode_attention",
    anchors=(ops.Attention,),
    group=KIND,
    match=match,
    supports=supports,
    variants=variants,
    sized=True,
)
