"""Checks that partitions compute their graph. A failure here is a bug, never bad input."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Graph, Node


def verify(graph: Graph, partitions: Sequence[Partition]) -> None:
    owner: dict[Node, int] = {}
    for index, partition in enumerate(partitions):
        _check(partition.group or not partition.anchors[1:], f"partition {index} has two anchors")
        _check(partition.reason, f"partition {index} gives no reason for its boundary")
        for node in partition.nodes:
            _check(owner.setdefault(node, index) == index, "a node is in two partitions")
    computing = {n for n in graph.nodes if n in owner or not isinstance(n.op, ops.View | ops.Join)}
    _check(owner.keys() == computing, "the partitions do not cover the graph exactly")

    stored = {y for partition in partitions for y in partition.outputs}
    for value in (*graph.outputs, *(x for partition in partitions for x in partition.inputs)):
        for part in value.parts:
            _check(not part.node or part in stored, "a value is read but never stored")


def _check(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(f"invalid partitioning: {problem}")
