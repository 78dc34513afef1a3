"""Finds what a norm's or a softmax's kernel can compute on the way in, and on the way out.

gathered embeddings, their sum and its norm   ->  one kernel
a norm of each head, and then its rotation    ->  one kernel
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx2cudnn._backends.producers import (
    innermost,
    is_coalesced,
    is_only_reader,
    producer_of,
    views_before,
    with_producers,
)
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.views import axis_before

_LONGEST_ROW = 8192  # that a team holds in registers, and so computes only once
_WIDEST_VECTOR = 8


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    for partition in filter(_holds_its_rows, graph.partitions):
        first = partition.anchors[0].inputs[0]
        before = {first, *(x for node in partition.prologue for x in node.inputs)}
        after = {x for node in partition.epilogue for x in node.inputs}
        producers = [
            producer
            for x in partition.inputs
            if x in before - after and x.shape == first.shape
            if (producer := producer_of(graph, partition, x))
            and is_coalesced(x, x.rank - 1, producer.nodes)
        ]
        members, views, _ = with_producers(partition, producers)
        if reader := _reader_of_rows(graph, partition):
            members = [*members, reader]
            views = [*views, *(n for x in _taken_from(reader, partition) for n in views_before(x))]
        if len(members) > 1:
            yield Match(members, views)


def _holds_its_rows(partition: Partition) -> bool:
    node = partition.anchor
    if partition.group or not (node and isinstance(node.op, ops.Norm | ops.Softmax)):
        return False
    x = node.inputs[0]
    is_short = not is_symbolic(x.shape[-1:]) and x.shape[-1] <= _LONGEST_ROW
    return node.op.axes == (innermost(x),) == (x.rank - 1,) and is_short


def _taken_from(reader: Partition, partition: Partition) -> list[Value]:
    return [x for x in reader.inputs if x.root in partition.outputs]


def _reader_of_rows(graph: PartitionGraph, partition: Partition) -> Partition | None:
    """Pointwise ops that alone read the result, in one arrangement of its rows."""
    y = partition.outputs[-1]
    first = next(iter(graph.readers(y)), None)
    if not (first and isinstance(first.op, ops.Elementwise)) or y.node in partition.prologue:
        return None
    reader = graph.owner(first)
    if reader.group or reader.anchor or not is_only_reader(graph, reader, y):
        return None
    operands, (result, *others) = _taken_from(reader, partition), reader.outputs
    whole, *rest = {x.source if isinstance(x.op, ops.Slice) else x for x in operands}
    views = views_before(whole)
    if rest or others or whole.root is not y or any(x.shape != result.shape for x in operands):
        return None
    if not all(isinstance(view.op, ops.Reshape | ops.Transpose) for view in views):
        return None
    is_alike = whole.shape == result.shape and _keeps_vectors(views, result, y)
    flips = (x for x in operands if x is not whole)
    return reader if is_alike and all(_stays_in_its_row(x, views, y) for x in flips) else None


def _keeps_vectors(views: Sequence[Node], result: Value, y: Value) -> bool:
    """Whether what a thread takes of a row of `y` also lies together in the result."""
    axis = innermost(result)
    if axis is None or is_symbolic([result.shape[axis]]) or result.shape[axis] % _WIDEST_VECTOR:
        return False
    for view in reversed(views):
        axis = axis_before(view, axis, _WIDEST_VECTOR)
    return axis == y.rank - 1


def _stays_in_its_row(flipped: Value, views: Sequence[Node], y: Value) -> bool:
    assert isinstance(flipped.op, ops.Slice)
    layout: Layout | None = Layout.dense(y.dtype, y.shape)
    for view in views:
        assert isinstance(view.op, ops.View)
        layout = layout and view.op.relayout(layout, view.inputs[0].shape)
    if not layout:
        return False
    axes = zip(flipped.op.steps, layout.strides, flipped.shape, strict=True)
    spans = [stride * size for step, stride, size in axes if step != 1]
    return not is_symbolic(spans) and all(y.shape[-1] % span == 0 for span in spans if span)
