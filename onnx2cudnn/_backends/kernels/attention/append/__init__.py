"""Appends new keys and values to their KV caches, and rotates the queries, in one launch."""

from __future__ import annotations

from collections.abc import Iterator

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.attention.append.generator import generate
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import grows_in_place
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.options import Options
from onnx2cudnn._program.kernel import Kernel

_MOST_IN_A_STEP = 16  # appends in one launch. A prompt's rows are too many to keep past their layer
_LONGEST_KEPT_ROW = 8192  # elements


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    """The appends before one attention with its queries' rotation, and then those to pools."""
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
    left = [x for x in graph.dataflow.nodes if grows_in_place(x.output)]
    unread = [graph.owner(x) for x in left if _can_wait(graph, x)]
    attentions = (x.output for x in graph.dataflow.nodes if isinstance(x.op, ops.Attention))
    count = _MOST_IN_A_STEP if any(y.shape[2] == 1 for y in attentions) else 2
    for first in range(0, len(unread), count):
        yield Match(unread[first : first + count])
    for node in left:
        if not graph.owner(node).group:
            yield Match([graph.owner(node)])


def _can_wait(graph: PartitionGraph, append: Node) -> bool:
    """Whether only later runs read it, and its new rows are small enough to keep for a while."""
    y = append.output
    is_small = not is_symbolic(y.shape) and y.size // y.shape[0] <= _LONGEST_KEPT_ROW
    return is_small and not (graph.owner(append).group or graph.readers(y))


def variants(request: Request) -> list[Kernel]:
    return [generate(request.partition, request.effort.specialise)]


FAMILY = Family(name="append", group="append", match=match, variants=variants, sized=True)
