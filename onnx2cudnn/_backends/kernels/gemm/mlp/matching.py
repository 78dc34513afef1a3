"""Finds a product that widens narrow rows for one other, which narrows them again.

a norm, a product and its activation, a product and its residual  ->  one `mlp`
"""

from __future__ import annotations

from collections.abc import Iterator

from onnx2cudnn._backends.producers import views_before
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.products import channel_axis, channels_from_end
from onnx2cudnn._ir.types import NARROW_FLOATS

_WIDEST = 128  # rows, beyond which the products take longer than storing what lies between them
_STEP, _CHUNK = 16, 32  # the terms of one instruction, and the fewest hidden channels at a time


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    taken: set[Partition] = set()
    for second in filter(_is_matrix_product, graph.partitions):
        first, views = _feeder(graph, second) or (None, [])
        if not first or first in taken or not _is_matrix_product(first):
            continue
        if not _widens_between(first.nodes[0], second.nodes[0]):
            continue
        members = [first, second]
        norm, before = _feeder(graph, first) or (None, [])
        if norm and _normalises_rows(norm, first.nodes[0]):
            members, views = [norm, *members], [*before, *views]
        taken.update(members)
        yield Match(members, views)


def _is_matrix_product(partition: Partition) -> bool:
    node = partition.nodes[0]
    if partition.group or len(partition.outputs) > 1:
        return False
    if isinstance(node.op, ops.Conv):
        is_matrix = node.op.window.is_pointwise and node.op.groups == 1
    else:
        is_matrix = isinstance(node.op, ops.MatMul) and node.inputs[1].rank == 2
    w = node.inputs[-1]
    return is_matrix and isinstance(w, Weight) and w.layout.dtype in NARROW_FLOATS


def _widens_between(first: Node, second: Node) -> bool:
    """Whether the hidden rows are at least twice as wide as the others, and all suit wgmma."""
    inputs, hidden = (x.shape[channel_axis(first)] for x in (first.inputs[0], first.output))
    outputs = second.output.shape[channel_axis(second)]
    is_aligned = inputs % _STEP == outputs % 8 == hidden % _CHUNK == 0
    is_alike = type(first.op) is type(second.op)
    return is_alike and is_aligned and max(inputs, outputs) <= min(_WIDEST, hidden // 2)


def _feeder(graph: PartitionGraph, partition: Partition) -> tuple[Partition, list[Node]] | None:
    """What stores a product's rows for it alone, and the reshapes that keep those whole."""
    product = partition.nodes[0]
    x, writer = product.inputs[0], graph.writer(product.inputs[0])
    if not (writer and writer.outputs == (x.root,)):
        return None
    if graph.must_be_stored(x.root) or graph.readers(x.root) != [product]:
        return None
    views, keeps_rows = views_before(x), isinstance(product.op, ops.MatMul)
    for view in views:
        keeps_rows &= isinstance(view.op, ops.Reshape) and view.inputs[0].shape[-1:] == x.shape[-1:]
    return (writer, views) if keeps_rows or not views else None


def _normalises_rows(partition: Partition, product: Node) -> bool:
    node, axis = partition.anchor, channels_from_end(product)
    if partition.group or not (node and isinstance(node.op, ops.Norm)):
        return False
    is_plain = all(y.dtype.itemsize <= 4 for y in partition.values)
    return is_plain and node.op.axes == (node.output.axis(axis),)
