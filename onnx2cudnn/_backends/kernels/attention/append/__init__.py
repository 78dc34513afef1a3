"""Appends new keys and values to their KV caches, and rotates the queries, in one launch."""

from __future__ import annotations

from collections.abc import Iterator

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.attention.append.generator import generate
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import grows_in_place
from onnx2cudnn._ir.options import Options
from onnx2cudnn._program.kernel import Kernel


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    """The appends before one attention with its queries' rotation, and then any that are left."""
    for node in graph.dataflow.nodes:
        if not isinstance(node.op, ops.Attention):
            continue
        q, k, v = node.inputs[:3]
        members = [p for x in (k, v) if grows_in_place(x.root) and (p := graph.writer(x))]
        if members and (rotation := graph.writer(q)) and not rotation.anchor:
            members.append(rotation)
        members = [*dict.fromkeys(member for member in members if not member.group)]
        written = {y for member in members for y in member.outputs}
        if len(members) > 1 and written.isdisjoint(x.root for p in members for x in p.inputs):
            yield Match(members)
    for node in graph.dataflow.nodes:
        if grows_in_place(node.output) and not graph.owner(node).group:
            yield Match([graph.owner(node)])


def variants(request: Request) -> list[Kernel]:
    return [generate(request.partition, request.effort.specialise)]


FAMILY = Family(name="append", group="append", match=match, variants=variants, sized=True)
