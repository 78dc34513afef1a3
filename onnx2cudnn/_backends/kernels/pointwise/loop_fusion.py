"""Finds gathered or sampled values that a thread can compute where it would have loaded them.

gather, a sum over each bag, and a concatenation of many such  ->  one `loop_fusion`
samples at several scales, stacked, weighted and summed        ->  one `loop_fusion`
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator

from onnx2cudnn._backends.kernels.pointwise.inlining import axis_before
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import FLOATS

KIND = "loop_fusion"
_LOOKUPS = ops.Gather, ops.GatherElements, ops.Sample
_MOST_NODES = 256
_MOST_TERMS = 128  # of a reduction that one thread takes alone


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    """Each element of a producer is read once, so fusing repeats none of its work."""
    for consumer in graph.partitions:
        members, views, count = [consumer], list[Node](), len(consumer.nodes)
        for x in consumer.inputs if _can_consume(consumer) else ():
            producer = graph.writer(x)
            if not (producer and _is_producer(graph, producer)):
                continue
            readers, between = graph.readers(producer.outputs[0]), _views_before(x)
            if between is None or len(readers) > 1 or not _reads_once(consumer, readers[0], x):
                continue
            if _stays_coalesced(consumer, x, {*producer.nodes, *between}):
                if (count := count + len(producer.nodes) + len(between)) <= _MOST_NODES:
                    members.append(producer)
                    views += between
        if len(members) > 1:
            yield Match(members, views)


def _views_before(x: Value) -> list[Node] | None:
    """Those from what is stored to `x`. None unless they take each element once."""
    views = []
    while x.node and isinstance(x.op, ops.View):
        if not isinstance(x.op, ops.Reshape | ops.Transpose):
            return None
        views.append(x.node)
        x = x.source
    return views


def _is_producer(graph: PartitionGraph, partition: Partition) -> bool:
    op = partition.anchor and partition.anchor.op
    is_lookup = partition.group == KIND or (not partition.group and isinstance(op, _LOOKUPS))
    return (
        is_lookup and len(partition.outputs) == 1 and not graph.must_be_stored(*partition.outputs)
    )


def _can_consume(partition: Partition) -> bool:
    anchor = partition.anchor
    if partition.group or len(partition.outputs) > 1:
        return False
    if not (anchor and isinstance(anchor.op, ops.Reduce)):
        return not anchor or isinstance(anchor.op, (ops.Concat, *_LOOKUPS))
    x = anchor.inputs[0]
    terms = math.prod(x.shape[axis] for axis in anchor.op.axes)
    return not is_symbolic([terms]) and terms <= _MOST_TERMS and x.dtype in FLOATS


def _reads_once(consumer: Partition, reader: Node, x: Value) -> bool:
    if not isinstance(reader.op, ops.Elementwise):
        return isinstance(reader.op, ops.Concat | ops.Reduce) and reader.inputs.count(x) == 1
    is_prologue = reader in consumer.prologue
    walked = consumer.anchors[0].inputs[0] if is_prologue else consumer.outputs[0]
    return x.shape == reader.output.shape == walked.shape


def _stays_coalesced(consumer: Partition, x: Value, inside: Container[Node]) -> bool:
    """Whether neighbouring threads can still look up neighbours."""
    y = consumer.outputs[0]
    if _innermost(x) == _innermost(y):
        return True
    return any(y.shape[axis] != 1 and _runs_along_table(x, axis, inside) for axis in range(y.rank))


def _innermost(x: Value) -> int | None:
    return next((axis for axis in reversed(x.layout.order) if x.shape[axis] != 1), None)


def _runs_along_table(x: Value, axis: int | None, inside: Container[Node]) -> bool:
    """Whether a step along `axis` is one to the next element of what is gathered or sampled."""
    if axis is None or not x.node or x.node not in inside or x.shape[axis] == 1:
        return False
    op, (table, *others) = x.op, x.node.inputs
    if isinstance(op, ops.Sample):
        return axis == 1 and table.layout.strides[1] == 1
    if isinstance(op, ops.Gather):
        own = axis if axis < op.axis else axis - others[0].rank + 1
        return not 0 <= axis - op.axis < others[0].rank and table.layout.strides[own] == 1
    if isinstance(op, ops.View):
        return _runs_along_table(table, axis_before(x.node, axis, 1), inside)
    alike = (each for each in dict.fromkeys(x.node.inputs) if each.rank == x.rank)
    return any(_runs_along_table(each, axis, inside) for each in alike)


def walking_order(group: Partition) -> list[int]:
    """That of its result's axes, but with any that runs along its tables last.

    It takes a concatenation's pieces one after another, so that only one table is in the cache.
    """
    y, inside, anchor = group.outputs[0], set(group.nodes), group.anchors[-1]
    order = sorted(y.layout.order, key=lambda axis: _runs_along_table(y, axis, inside))
    if isinstance(anchor.op, ops.Concat) and anchor.output.shape == y.shape:
        order[:-1] = sorted(order[:-1], key=anchor.op.axis.__ne__)
    return order
