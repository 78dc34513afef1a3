"""Finds the static partition that can serve a whole bucket of sizes.

Tensors are packed at their true sizes, at the start of buffers that have the bucket's capacity.
Where all that varies is a number of independent rows, which lie outermost, a plan for the capacity
computes the true rows and then some from the slack, which nothing reads. A generated kernel is told
how many rows are live, and stops soon after those.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from onnx2cudnn._compile.partition.partition import LiveRows, Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.dims import Box, is_symbolic
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import Shape, with_rank

_ONE_WAVE = 1 << 19  # results, below which all tiles run at once, and none is worth leaving out


def at_capacity(partition: Partition, bucket: Box) -> Partition | None:
    """The static partition at the bucket's capacity, or None if it needs its true sizes."""
    if not partition.is_symbolic:
        return partition
    # The copy with settled sizes no longer knows which of its operands are views, nor of what.
    buffers = [x.buffer.shape for x in partition.values]
    if any(is_symbolic([bucket.settled(x.buffer.size)]) for x in partition.lengths):
        return None  # the spare rows would have none
    true_shape = _walked_shape(partition)
    partition = partition.with_sizes(bucket.settled)
    if not partition.is_symbolic:
        return partition
    if any(is_symbolic(n.op.sizes) or n.op.name == "checked_index" for n in partition.nodes):
        return None  # an index in the slack would be out of range
    full = _walked_shape(partition)
    if len({(node.op, node.inputs[0]) for node in partition.anchors}) > 1:
        return None  # one anchor's rows say nothing of another's
    axes = _row_axes(partition, full)
    if not axes:
        return None
    anchor = partition.anchor
    rows = {axis: full[axis] for axis in axes}
    most = {axis: bucket.most(size) for axis, size in rows.items()}
    if anchor and isinstance(anchor.op, ops.MatMul | ops.Norm):
        # Buckets with as many rows then share their plans.
        most = dict.fromkeys(axes, 1) | {axes[-1]: math.prod(most.values())}

    is_conv = anchor and isinstance(anchor.op, ops.Conv | ops.ConvTranspose)
    is_shared = anchor and (is_conv or anchor.inputs[-1].rank == 2)
    weights = [w for each in partition.anchors if is_shared for w in each.inputs[1:]]
    stored: dict[Value, tuple[Shape, Layout]] = {}
    for x, buffer in zip(partition.values, buffers, strict=True):
        if x in weights:
            found = None if x.is_symbolic else (x.shape, x.layout)
        else:
            found = _grown(x, len(full), rows, most)
        if not found or not _stays_inside(*found, buffer, bucket):
            return None
        stored[x] = found
    static = dataclasses.replace(partition.stored_as(stored, bucket.most), is_capacity=True)
    if static.live or static.outputs[0].size < _ONE_WAVE:
        return static
    count = math.prod(true_shape[axis] for axis in axes)
    return dataclasses.replace(static, live=LiveRows(count, math.prod(most.values())))


def _walked_shape(partition: Partition) -> Shape:
    return (partition.anchor.inputs[0] if partition.anchor else partition.outputs[0]).shape


def _row_axes(partition: Partition, shape: Shape) -> Sequence[int]:
    """The axes that number the independent rows, from the outermost."""
    anchor = partition.anchor
    match anchor.op if anchor else None:
        case ops.MatMul() if anchor:
            return range(len(shape) - (1 if anchor.inputs[1].rank == 2 else 2))
        case ops.Conv(window=window) if window.is_pointwise and is_symbolic(shape[2:]):
            return [0, *range(2, len(shape))]
        case ops.Conv() | ops.ConvTranspose() | ops.Pool() | ops.Attention():
            return [0]
        case ops.Norm(axes=normalised):
            return range(min(normalised))
        case None:
            order = partition.outputs[0].layout.order
            varying = [place for place, axis in enumerate(order) if is_symbolic([shape[axis]])]
            return order[: max(varying, default=-1) + 1]
    return []


def _grown(
    x: Value, rank: int, rows: dict[int, int], most: dict[int, int]
) -> tuple[Shape, Layout] | None:
    """The shape and layout of `x` with as many rows as the bucket holds, at the same pitch."""
    shape, strides = with_rank(x.shape, rank), x.layout.broadcast(rank).strides
    within = [n for axis in range(rank) if axis not in rows for n in (shape[axis], strides[axis])]
    if is_symbolic((*within, x.layout.offset)):
        return None
    if all(shape[axis] == 1 for axis in rows):
        return x.shape, x.layout
    if isinstance(x, Weight) or any(shape[axis] != size for axis, size in rows.items()):
        return None
    across = Layout(x.layout.dtype, tuple(strides[axis] for axis in rows))
    flat = across.reshaped(tuple(rows.values()), (math.prod(rows.values()),))
    if flat is None or is_symbolic(flat.strides) or flat.strides[0] < 0:
        return None
    spread = flat.reshaped((math.prod(most.values()),), tuple(most.values()))
    assert spread
    pitches = dict(zip(most, spread.strides, strict=True))
    grown = tuple(most.get(axis, size) for axis, size in enumerate(shape))
    strides = tuple(pitches.get(axis, stride) for axis, stride in enumerate(strides))
    return grown, x.layout._replace(strides=strides)


def _stays_inside(shape: Shape, layout: Layout, room: Shape, bucket: Box) -> bool:
    last = layout.offset + layout.reach(shape)[1]
    return last < math.prod(map(bucket.most, room))
