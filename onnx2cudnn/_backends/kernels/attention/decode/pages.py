"""Finds attention that can read its past from a pool of slots, with no gathered copy.

gather(pool, slots), the new token after that, and attention for one query  ->  `paged_attention`
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import Cache
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import INT32

KIND = "paged_attention"
_HEADS_OUTSIDE = ops.Transpose((0, 2, 1, 3))


class Paged(NamedTuple):
    """Keys or values. `starts` gives each row's place for its `new` token, if that is not last."""

    pool: Value
    slots: Value
    new: Value
    starts: Value | None
    nodes: tuple[Node, Node, Node]  # the gather, its transpose and the append


def paged(x: Value) -> Paged | None:
    op = x.op
    if not (x.node and isinstance(op, ops.Concat | ops.Append) and op.axis == 2):
        return None
    past, *others = x.node.inputs
    if len(others) != (1 if isinstance(op, ops.Concat) else 2) or others[0].shape[2] != 1:
        return None
    if not (past.node and past.op == _HEADS_OUTSIDE and (gather := past.source.node)):
        return None
    if gather.op != ops.Gather(0) or gather.inputs[1].rank != 2:
        return None
    pool, slots = gather.inputs
    is_alike = pool.layout.dtype == x.layout.dtype and others[0].rank == 4 and slots.dtype == INT32
    starts = others[1] if others[1:] else None
    return Paged(pool, slots, others[0], starts, (gather, past.node, x.node)) if is_alike else None


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    """A pool is a generator's own, so that its slots need no check."""
    for node in graph.dataflow.nodes:
        if not isinstance(node.op, ops.Attention) or node.output.shape[2] != 1 or node.op.packed:
            continue
        found = [x for x in map(paged, node.inputs[1:3]) if x and isinstance(x.pool, Cache)]
        computing = [each for x in found for each in x.nodes[::2]]
        if len(found) == 2 and all(map(graph.is_private, computing)):
            members = [*map(graph.owner, (*computing, node))]
            yield Match(members, views=[x.nodes[1] for x in found])
