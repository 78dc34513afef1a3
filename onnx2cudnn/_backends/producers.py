"""Finds producers that a kernel can compute where it would have loaded their results."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from onnx2cudnn._compile.analysis.chains import chain, reachable
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import is_resolved
from onnx2cudnn._ir.dims import guess
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.views import axis_before, moving_axes

LOOP_FUSION = "loop_fusion"
_LOOKUPS = ops.Gather, ops.GatherElements, ops.Sample
_MOVES = ops.Concat, ops.Pad, ops.Interpolate
_MOST_NODES = 256


class Producer(NamedTuple):
    """A partition, and the views that lead from its result to a consumer's operand."""

    partition: Partition
    views: Sequence[Node]

    @property
    def nodes(self) -> set[Node]:
        return {*self.partition.nodes, *self.views}


def looks_up(partition: Partition) -> bool:
    """Whether it gathers or samples."""
    return any(isinstance(node.op, _LOOKUPS) for node in partition.anchors)


def is_by_thread(partition: Partition) -> bool:
    """Whether one thread can compute any element of its result, from a few others."""
    if partition.group:
        return partition.group == LOOP_FUSION
    is_cheap = all(isinstance(node.op, (*_LOOKUPS, *_MOVES)) for node in partition.anchors)
    return is_cheap and len(partition.outputs) == 1


def producer_of(graph: PartitionGraph, consumer: Partition, x: Value) -> Producer | None:
    """The writer of one of a consumer's inputs, if nothing else needs what it stores."""
    writer = graph.writer(x)
    if not (writer and is_by_thread(writer) and is_only_reader(graph, consumer, x.root)):
        return None
    views = views_before(x)
    if any(other.root is x.root and other is not x for other in consumer.inputs):
        return None
    if any(isinstance(view.op, ops.Expand) for view in views):
        return None
    # A bad index must be reported even where a slice drops its result.
    is_sliced = any(isinstance(view.op, ops.Slice) for view in views)
    return None if is_sliced and _checks_indices(writer) else Producer(writer, views)


def is_only_reader(graph: PartitionGraph, consumer: Partition, y: Value) -> bool:
    return not graph.must_be_stored(y) and set(graph.readers(y)).issubset(consumer.nodes)


def views_before(x: Value) -> list[Node]:
    """From what is stored to `x`."""
    *views, _ = chain(x, lambda y: y.source if isinstance(y.op, ops.View) else None)
    return [view.node for view in reversed(views) if view.node]


def needed_for(y: Value, partition: Partition, given: Value | None = None) -> list[Value]:
    """`y` and all that a partition computes it from, back to its inputs or to `given`."""
    inside = set(partition.nodes)

    def operands(x: Value) -> Sequence[Value]:
        return x.node.inputs if x is not given and x.node and x.node in inside else ()

    return reachable(y, operands, len(inside))


def _checks_indices(partition: Partition) -> bool:
    gathers = (node for node in partition.anchors if node.op.kind == "gather")
    is_checked = any(not is_resolved(node.inputs[1]) for node in gathers)
    return is_checked or any(node.op.name == "checked_index" for node in partition.nodes)


def with_producers(consumer: Partition, producers: Sequence[Producer]) -> Match:
    """As many of them as one kernel should hold."""
    members, views, count = [consumer], list[Node](), len(consumer.nodes)
    for producer in producers:
        if (count := count + len(producer.nodes)) <= _MOST_NODES:
            members.append(producer.partition)
            views += producer.views
    return Match(members, views)


class Read(NamedTuple):
    """A stored tensor behind a value, and what a step along one axis of that value does there."""

    tensor: Value
    is_adjacent: bool  # the step leads to the next element
    is_table: bool  # that is gathered or sampled


def reads(x: Value, axis: int, inside: Container[Node]) -> Iterator[Read]:
    """Those of the nodes `inside` a kernel, as it computes `x`. Broadcast operands are left out."""
    pending: list[tuple[Value, int | None]] = [(x, axis)]
    seen = set(pending)
    while pending:
        y, along = pending.pop()
        if not y.node or y.node not in inside:
            yield Read(y, along is not None and abs(y.layout.strides[along]) == 1, False)
            continue
        first = y.node.inputs[0]
        if isinstance(y.op, _LOOKUPS):
            along = _axis_in_table(y.node, along)
            yield Read(first, along is not None and first.layout.strides[along] == 1, True)
            continue
        if isinstance(y.op, ops.View):
            steps = [(first, axis_before(y.node, along, 1))]
        else:
            alike = (each for each in y.node.inputs if each.rank == y.rank)
            moving = (each for each in alike if along is None or each.shape[along] != 1)
            steps = [(each, along) for each in moving]
        pending += (step for step in dict.fromkeys(steps) if step not in seen)
        seen.update(steps)


def _axis_in_table(lookup: Node, axis: int | None) -> int | None:
    op, indices = lookup.op, lookup.inputs[1]
    if axis is not None and isinstance(op, ops.Gather) and not 0 <= axis - op.axis < indices.rank:
        return axis if axis < op.axis else axis - indices.rank + 1
    return axis if isinstance(op, ops.Sample) and axis == 1 else None


def is_coalesced(x: Value, axis: int | None, inside: Container[Node]) -> bool:
    """Whether threads that are neighbours along `axis` load neighbours from each large tensor."""
    return axis is None or all(
        read.is_adjacent or (not read.is_table and 4 * guess(read.tensor.size) < guess(x.size))
        for read in reads(x, axis, inside)
    )


def innermost(x: Value) -> int | None:
    return next(reversed(moving_axes(x)), None)
