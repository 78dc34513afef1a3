"""Finds small partitions that wait for the same producers, and so can share one launch.

A network's modulations, a recommender's tables and the levels of a pyramid are such siblings.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator, Sequence

from onnx2cudnn._backends.producers import (
    LOOP_FUSION,
    innermost,
    is_by_thread,
    is_coalesced,
    looks_up,
    needed_for,
)
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import guess
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import FLOATS

KIND = "siblings"
# Of one launch: results, which are all alive at once; operands, which are arguments; and nodes.
_LIMITS = 1 << 24, 96, 256


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    if any(isinstance(node.op, ops.TokenOrder) for node in graph.dataflow.nodes):
        return  # each kernel then stops at its last real token
    families: dict[frozenset[Partition], list[Partition]] = {}
    for partition in filter(_can_share, graph.partitions):
        families.setdefault(frozenset(graph.dag.pred[partition]), []).append(partition)
    for family in families.values():
        yield from (Match(batch) for batch in _batches(family) if len(batch) > 1)


def _batches(family: Sequence[Partition]) -> Iterator[list[Partition]]:
    batch: list[Partition] = []
    for partition in family:
        more = [*batch, partition]
        sizes = [(guess(x.outputs[0].size), len(x.operands), len(x.nodes)) for x in more]
        if any(map(operator.gt, map(sum, zip(*sizes, strict=True)), _LIMITS)):
            yield batch
            more = [partition]
        batch = more
    yield batch


def _can_share(partition: Partition) -> bool:
    """A transposing copy has a kernel of its own, which takes it a tile at a time."""
    y = partition.outputs[0]
    if not is_by_thread(partition) or y.dtype not in FLOATS:
        return False
    return looks_up(partition) or is_coalesced(y, innermost(y), partition.nodes)


def members(group: Partition) -> Iterator[Partition]:
    """The nodes of each result, which no two share."""
    for y in group.outputs:
        behind = {x.node for x in needed_for(y, group)}
        nodes = tuple(node for node in group.nodes if node in behind)
        yield dataclasses.replace(group, nodes=nodes, outputs=(y,), group=LOOP_FUSION)
