"""Attention on Hopper over any number of keys, with any mask."""

from __future__ import annotations

from collections.abc import Iterator

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.attention.heads import inlining_attention, why_not_on_wgmma
from onnx2cudnn._backends.kernels.attention.wgmma_long.generator import generate, tilings
from onnx2cudnn._backends.producers import is_coalesced, producer_of, with_producers
from onnx2cudnn._compile.partition.partition import INLINED
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.dims import guess
from onnx2cudnn._ir.options import Options
from onnx2cudnn._program.kernel import Kernel

_FEW_KEYS = 256  # over which a block is too short to hide the computing of its queries


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    """Pointwise ops that give the queries, such as their rotation."""
    for node, _ in inlining_attention(graph):
        (q, k, *_), partition = node.inputs, graph.owner(node)
        if guess(k.shape[2]) <= _FEW_KEYS or node.inputs.count(q) > 1:
            continue
        found = producer_of(graph, partition, q)
        if found and not found.partition.anchor and len(found.partition.nodes) > 1:
            if is_coalesced(q, 3, found.nodes) and not why_not_on_wgmma(partition):
                yield with_producers(partition, [found])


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
    match=match,
    supports=supports,
    variants=variants,
    sized=True,
    turn=1,
)
