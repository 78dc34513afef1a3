"""FlashAttention on `mma.sync`, for any length, which can take its sizes as arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.attention.mma.generator import (
    empty_row_filler,
    generate,
    tilings,
)
from onnx2cudnn._backends.kernels.codegen.mma import why_not_on_mma
from onnx2cudnn._backends.producers import producer_of, with_producers
from onnx2cudnn._compile.partition.partition import INLINED, Partition
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import FLOAT32, NARROW_FLOATS
from onnx2cudnn._program.kernel import Kernel

__all__ = ["FAMILY", "empty_row_filler", "why_not_these_heads"]

# Wider heads would not fit in registers. Their two products are near their floors unfused.
_WIDEST_HEAD, _WIDEST_IN_TF32 = 256, 128


def why_not_these_heads(widths: Sequence[int], in_tf32: bool) -> Declined | None:
    widest = _WIDEST_IN_TF32 if in_tf32 else _WIDEST_HEAD
    for width in widths:
        if is_symbolic([width]) or not 0 < width <= widest:
            return Declined(f"heads are {width} wide, and a kernel takes a fixed 1 to {widest}")
    return None


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    """A bias with an entry for each score, such as a gathered one or a sum of two small tensors."""
    for node in graph.dataflow.nodes:
        op, y = node.op, node.output
        if not (isinstance(op, ops.Attention) and op.raw_mask) or op.packed:
            continue
        if y.layout.dtype not in NARROW_FLOATS or y.shape[2] == 1:
            continue
        q, k, _, mask, _, _ = op.operands(node.inputs)
        scores, partition = (*q.shape[:3], k.shape[2]), graph.owner(node)
        biases = [(partition, x) for x in mask if x.shape == scores and node.inputs.count(x) == 1]
        producers = []
        for reader, x in biases:  # which grow by the terms of each
            if found := producer_of(graph, reader, x):
                producers.append(found)
                biases += ((found.partition, term) for term in _terms(found.partition))
        if producers:
            yield with_producers(partition, producers)


def _terms(partition: Partition) -> list[Value]:
    """The inputs that only pointwise ops read, each element once."""
    taken = {x for node in partition.anchors for x in node.inputs}
    size = partition.outputs[0].size
    return [x for x in partition.inputs if x.size == size and x not in taken]


def supports(request: Request) -> Declined | None:
    node = request.partition.nodes[-1]
    assert isinstance(node.op, ops.Attention)
    is_one_query = not node.op.packed and request.partition.most(node.output.shape[2]) == 1
    if node.output.layout.dtype == FLOAT32 and is_one_query:
        return Declined("the kernel for one query is exact in float32")
    return why_not_on_mma(node.output.layout.dtype, request.target)


def variants(request: Request) -> list[Kernel]:
    partition, effort = request.partition, request.effort
    ranked = tilings(request)[: effort.candidates]
    return [generate(partition, effort.specialise, tiling) for tiling in ranked]


FAMILY = Family(
    name="attention",
    anchors=(ops.Attention,),
    group=INLINED,
    match=match,
    supports=supports,
    variants=variants,
    sized=True,
    turn=1,
)
