"""Ops that select elements, and whose shapes therefore depend on data."""

from __future__ import annotations

import math

import numpy as np

from onnx2cudnn._importer.lowerings.onnx.indexing import gather, scatter
from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.scans import accumulate
from onnx2cudnn._ir.types import BOOL, FLOATS, INT64, Shape, require


def true_positions(b: Tracer, mask: Value) -> Value:
    """The flat positions at which `mask` holds. Only their count goes to the host."""
    if isinstance(mask, Constant):
        return b.constant(np.flatnonzero(mask.array), INT64)
    mask = b.reshape(mask, (mask.size,))
    ones = b.cast(mask, INT64)
    count = b.known_symbolically(b.reduce("sum", ones, [0]))[0].item()
    if count in (0, mask.size):
        return b.positions((count,), 0)
    # Positions that are not wanted all go to slot 0, which is then dropped.
    slots = b.where(mask, accumulate(b, "add", ones, 0), 0)
    packed = scatter(b, b.full((count + 1,), 0, INT64), slots, b.positions(mask.shape, 0), 0)
    return b.narrow(packed, 0, 1, count)


def unravel(b: Tracer, flat: Value, shape: Shape) -> Value:
    """The coordinates of flat positions, as `[rank, count]`."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    divisors, sizes = (b.along(b.literal(x, INT64), 0, 2) for x in (strides, shape))
    return b.apply("fmod", b.div(b.unsqueeze(flat, 0), divisors), sizes)


@lowers("NonZero")
def non_zero(b: Tracer, x: Value) -> Value:
    return unravel(b, true_positions(b, b.cast(x, BOOL)), x.shape)


@lowers("Compress")
def compress(b: Tracer, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require(condition.rank == 1 and condition.dtype == BOOL, "the condition must be a mask vector")
    if axis is None:
        x, axis = b.reshape(x, (x.size,)), 0
    return gather(b, x, true_positions(b, condition), axis=axis)


@lowers("Unique")
def unique(b: Tracer, x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    if axis is None:
        x, axis = b.reshape(x, (x.size,)), 0
    rows = b.flatten(b.move_axis(x, axis, 0), 1)
    count = rows.shape[0]
    order = b.positions((count,), 0)
    if not count:
        return x, order, order, order
    for column in reversed(range(rows.shape[1])):  # stable sorts add up to a lexicographic one
        keys = gather(b, b.select(rows, 1, column), order)
        order = gather(b, order, b.emit(ops.ArgSort(0), keys))
    order = b.retained("order", order)
    opens = _opens_group(b, gather(b, rows, order))
    starts = true_positions(b, opens)
    firsts = gather(b, order, starts)
    counts = b.sub(b.pad(b.slice(starts, 0, range(1, starts.size)), (0,), (1,), count), starts)
    groups = b.sub(accumulate(b, "add", b.cast(opens, INT64), 0), 1)
    if not sorted:
        appearance = b.emit(ops.ArgSort(0), firsts)
        firsts, counts = gather(b, firsts, appearance), gather(b, counts, appearance)
        groups = gather(b, b.emit(ops.ArgSort(0), appearance), groups)
    inverse = scatter(b, b.full((count,), 0, INT64), order, groups, 0)
    return gather(b, x, firsts, axis=axis), firsts, inverse, counts


def _opens_group(b: Tracer, rows: Value) -> Value:
    """Whether each row differs from the one before it. NaN equals NaN."""
    count = rows.shape[0]
    this, previous = b.slice(rows, 0, range(1, count)), b.slice(rows, 0, range(count - 1))
    same = b.apply("equal", this, previous)
    if rows.dtype in FLOATS:
        same = b.apply(
            "or", same, b.apply("and", b.apply("isnan", this), b.apply("isnan", previous))
        )
    differs = b.apply("not", b.squeeze(b.reduce("min", same, [1]), 1))
    return b.pad(differs, (1,), (0,), True)
