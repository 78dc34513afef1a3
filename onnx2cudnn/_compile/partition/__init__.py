"""Divides a graph into partitions, each of which runs as one step.

Each anchor first takes the pointwise ops around it. The backends' fusions then join partitions
into groups of several anchors.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx2cudnn._compile.partition.dataflow import Dataflow
from onnx2cudnn._compile.partition.live_rows import packed_values, with_live_rows
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.partitioner import grow_partitions
from onnx2cudnn._compile.partition.quotient import Fusion, PartitionGraph
from onnx2cudnn._compile.partition.verifier import verify
from onnx2cudnn._ir.graph import Graph


class Partitioning(NamedTuple):
    """`proposals` are the optional groups, each with the `partitions` that it would replace."""

    partitions: Sequence[Partition]
    proposals: Mapping[Partition, Sequence[Partition]]


def partition_graph(graph: Graph, fusions: Sequence[Fusion]) -> Partitioning:
    dataflow = Dataflow(graph)
    quotient = PartitionGraph(dataflow, grow_partitions(dataflow))
    for fusion in (each for each in fusions if not each.is_optional):
        for match in fusion.match(quotient):
            quotient.fuse(match, fusion.kind)
    verify(graph, partitions := quotient.partitions)

    # Proposals are fused here too. As all of them together leave no cycle, any few leave none.
    proposals: dict[Partition, Sequence[Partition]] = {}
    for fusion in (each for each in fusions if each.is_optional):
        for match in fusion.match(quotient):
            if group := quotient.fuse(match, fusion.kind):
                proposals[group] = [
                    x for each in match.members for x in proposals.pop(each, [each])
                ]
    packed = packed_values(graph)
    new = {each: with_live_rows(each, packed) for each in (*partitions, *proposals)}
    return Partitioning(
        [new[each] for each in partitions],
        {new[group]: [new[each] for each in members] for group, members in proposals.items()},
    )
