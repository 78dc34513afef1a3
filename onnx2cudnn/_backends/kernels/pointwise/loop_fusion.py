"""Joins partitions that one thread can compute, so that nothing is stored between them.

gather, a sum over each bag, and a concatenation of many such  ->  one `loop_fusion`
samples at several scales, stacked, weighted and summed        ->  one `loop_fusion`
padding, and then a copy into windows                          ->  one `loop_fusion`
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator

from onnx2cudnn._backends.producers import (
    Producer,
    innermost,
    is_by_thread,
    is_coalesced,
    looks_up,
    producer_of,
    reads,
    with_producers,
)
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import FLOATS

_MOST_TERMS = 128  # of a reduction that one thread takes alone
_MOST_TAPS = 2  # of an interpolation that computes each of them anew


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    """cuDNN has no lookups, so where it is preferred only those are fused."""
    for consumer in graph.partitions:
        producers = [
            producer
            for x in (consumer.inputs if _can_consume(consumer) else ())
            if (producer := producer_of(graph, consumer, x))
            and (looks_up(producer.partition) or options.prefer != "cudnn")
            and all(_repeats_little(consumer, each, x, producer) for each in graph.readers(x.root))
            and _stays_coalesced(consumer, x, producer)
        ]
        if len((found := with_producers(consumer, producers)).members) > 1:
            yield found


def _can_consume(partition: Partition) -> bool:
    anchor = partition.anchor
    if partition.group or len(partition.outputs) > 1:
        return False
    if not (anchor and isinstance(anchor.op, ops.Reduce)):
        return is_by_thread(partition)
    x = anchor.inputs[0]
    terms = math.prod(x.shape[axis] for axis in anchor.op.axes)
    return not is_symbolic([terms]) and terms <= _MOST_TERMS and x.dtype in FLOATS


def _repeats_little(consumer: Partition, reader: Node, x: Value, producer: Producer) -> bool:
    """Whether the reader takes each element once, or is the second axis of a linear resize."""
    op, anchor = reader.op, consumer.anchor
    if anchor and isinstance(anchor.op, ops.Reduce) and not looks_up(producer.partition):
        return False  # a team of threads reduces what is stored more quickly
    if isinstance(op, ops.Interpolate):
        nodes = reader, *producer.partition.nodes
        is_resize = all(isinstance(node.op, ops.Interpolate) for node in nodes) and len(nodes) == 2
        is_image = x is reader.inputs[0]
        return is_resize and is_image and all(n.inputs[1].shape[1] <= _MOST_TAPS for n in nodes)
    if isinstance(op, ops.Pad):
        return x is reader.inputs[0]
    if not isinstance(op, ops.Elementwise):
        return isinstance(op, ops.Concat | ops.Reduce) and reader.inputs.count(x) == 1
    walked = anchor.inputs[0] if anchor and reader in consumer.prologue else consumer.outputs[0]
    return x.shape == reader.output.shape == walked.shape


def _stays_coalesced(consumer: Partition, x: Value, producer: Producer) -> bool:
    """Whether neighbouring threads can still load neighbours."""
    y, inside = consumer.outputs[0], producer.nodes
    if not looks_up(producer.partition):
        return is_coalesced(y, innermost(y), inside.union(consumer.nodes))
    if innermost(x) == innermost(y):
        return True
    return any(y.shape[axis] != 1 and _runs_along_table(x, axis, inside) for axis in range(y.rank))


def _runs_along_table(x: Value, axis: int, inside: Container[Node]) -> bool:
    """Whether a step along `axis` is one to the next element of what is gathered or sampled."""
    found = reads(x, axis, inside) if x.shape[axis] != 1 else ()
    return any(read.is_table and read.is_adjacent for read in found)


def walking_order(group: Partition) -> list[int]:
    """That of its result's axes, but with any that runs along its tables last.

    It takes a concatenation's pieces one after another, so that only one table is in the cache.
    """
    y, inside, anchor = group.outputs[0], set(group.nodes), group.anchor
    along_tables = {axis for axis in range(y.rank) if _runs_along_table(y, axis, inside)}
    order = sorted(y.layout.order, key=along_tables.__contains__)
    if along_tables and anchor and isinstance(anchor.op, ops.Concat):
        if anchor.output.shape == y.shape:
            order[:-1] = sorted(order[:-1], key=anchor.op.axis.__ne__)
    return order
