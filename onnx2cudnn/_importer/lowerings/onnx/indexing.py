"""Ops that read or write at given indices."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np

from onnx2cudnn._importer.lowerings.onnx.convolution import window_over
from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits, ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import all_equal, is_symbolic
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.ops.movement import Combination
from onnx2cudnn._ir.types import BOOL, FLOAT64, FLOATS, INT64, Array, Shape, require, with_axis
from onnx2cudnn._util.errors import InputError


@lowers("Gather")
def gather(b: Tracer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    if isinstance(indices, Constant) and not isinstance(x, Constant):
        return b.take(x, x.axis(axis), indices.array)
    return b.emit(ops.Gather(x.axis(axis)), x, indices)


def pick(b: Tracer, x: Value, positions: Mapping[int, Array | Value]) -> Value:
    """Takes positions that are in range, along some axes. An image's two axes take one gather."""

    def take(x: Value, axis: int, at: Array | Value) -> Value:
        return b.emit(ops.Gather(axis), x, at) if isinstance(at, Value) else b.take(x, axis, at)

    left = dict(positions)
    while left:
        axis = max(left)
        columns = left.pop(axis)
        if (rows := left.pop(axis - 1, None)) is None:
            x = take(x, axis, columns)
            continue
        height, width = x.shape[axis - 1 : axis + 1]
        merged = b.reshape(x, (*x.shape[: axis - 1], height * width, *x.shape[axis + 1 :]))
        if isinstance(rows, Value) or isinstance(columns, Value) or is_symbolic([width]):
            down, across = (
                b.cast(each, INT64) if isinstance(each, Value) else b.constant(each, INT64)
                for each in (rows, columns)
            )
            x = take(merged, axis - 1, b.add(b.mul(b.unsqueeze(down, 1), width), across))
        else:
            limits.check_table(len(rows), len(columns))
            x = take(merged, axis - 1, rows[:, None] * width + columns)
    return x


@lowers("GatherElements")
def gather_elements(b: Tracer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.emit(ops.GatherElements(x.axis(axis)), x, indices)


@lowers("GatherND")
def gather_nd(b: Tracer, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    rows = flat_indices(b, x.shape, indices, batch_dims)
    rest = x.shape[batch_dims + indices.shape[-1] :]
    return gather(b, b.reshape(x, (math.prod(x.shape[: x.rank - len(rest)]), *rest)), rows)


def flat_indices(b: Tracer, shape: Shape, indices: Value, batch_dims: int = 0) -> Value:
    """Merges the coordinates on the last axis of `indices` into one index over `shape`."""
    require(batch_dims + indices.shape[-1] <= len(shape), "the indices have too many coordinates")
    batch, indices = shape[:batch_dims], b.cast(indices, INT64)
    require(
        all_equal(indices.shape[:batch_dims], batch), "the batch axes of data and indices differ"
    )
    samples = b.positions((math.prod(batch),), 0)
    flat = b.reshape(samples, batch + (1,) * (indices.rank - 1 - batch_dims))
    for i, size in enumerate(shape[batch_dims : batch_dims + indices.shape[-1]]):
        coordinate = b.apply("checked_index", b.select(indices, indices.rank - 1, i), size)
        flat = b.add(b.mul(flat, size), coordinate)
    return b.expand(flat, indices.shape[:-1])


def scatter(
    b: Tracer, x: Value, indices: Value, updates: Value, axis: int, function: Combination = "none"
) -> Value:
    op = ops.Scatter(axis, function)
    op.infer(x.type, indices.type, updates.type)
    if updates.size and not x.size:
        raise InputError("every index is out of range for an axis of size 0")
    return b.emit(op, x, indices, updates) if updates.size else x


@lowers("ScatterElements", "Scatter")
def scatter_elements(
    b: Tracer,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: Literal["none", "add", "mul", "min", "max", "mean"] = "none",
) -> Value:
    axis = x.axis(axis)
    if reduction == "none":
        return scatter(b, x, indices, updates, axis)
    if reduction != "mean":
        return b.cast(scatter(b, b.widen(x), indices, b.widen(updates), axis, reduction), x.dtype)
    require(x.dtype != BOOL, "booleans have no mean")
    wide = FLOAT64 if x.dtype in FLOATS else np.dtype(f"{x.dtype.kind}8")
    total = scatter(b, b.cast(x, wide), indices, b.cast(updates, wide), axis, "add")
    count = scatter(
        b, b.full(x.shape, 1, wide), indices, b.full(updates.shape, 1, wide), axis, "add"
    )
    if x.dtype not in FLOATS:  # rounds towards minus infinity
        total = b.sub(total, b.apply("mod", total, count))
    return b.cast(b.div(total, count), x.dtype)


@lowers("ScatterND")
def scatter_nd(
    b: Tracer,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    reduction: Literal["none", "add", "mul", "min", "max", "mean"] = "none",
) -> Value:
    depth = indices.shape[-1]
    expected = indices.shape[:-1] + x.shape[depth:]
    fits = all_equal(updates.shape, expected)
    require(fits, f"updates {updates.type} must have shape {list(expected)}")
    rows, updates = flat_indices(b, x.shape, indices), b.flatten(updates, indices.rank - 1)
    rows = b.expand(b.reshape(rows, (rows.size, 1)), updates.shape)
    return b.reshape(
        scatter_elements(b, b.flatten(x, depth), rows, updates, reduction=reduction), x.shape
    )


def from_start(b: Tracer, index: Value, size: int, least: int = 0) -> Value:
    """`index`, which must lie in `range(least, size)`: it may not count from the end."""
    return b.apply("checked_index", index, size, least)


@lowers("TensorScatter")
def tensor_scatter(
    b: Tracer,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = cache.axis(axis)
    require(axis > 0, "the axis cannot be the batch axis")
    fits = with_axis(update.shape, axis, cache.shape[axis]) == cache.shape
    require(fits and update.size <= cache.size, f"{update.type} does not fit in {cache.type}")
    places = b.positions(update.shape, axis)
    if starts:
        places, length = b.add(places, b.along(starts, 0, cache.rank)), cache.shape[axis]
        places = (
            b.apply("mod", places, length) if mode == "circular" else from_start(b, places, length)
        )
    return scatter(b, cache, b.expand(places, update.shape), update, axis)


@lowers("OneHot")
def one_hot(b: Tracer, indices: Value, depth: int, values: Value, *, axis: int = -1) -> Value:
    """An index outside `[-depth, depth)` sets nothing, as ONNX defines."""
    require(depth >= 0 and values.shape == (2,), "it needs a depth, and an off and an on value")
    axis = b.unsqueeze(indices, 0).axis(axis)
    index = b.unsqueeze(b.cast(indices, INT64), axis)
    index = b.where(b.apply("less", index, 0), b.add(index, depth), index)
    hot = b.apply("equal", index, b.positions(with_axis(index.shape, axis, depth), axis))
    return b.where(hot, b.select(values, 0, 1), b.select(values, 0, 0))


@lowers("ReverseSequence")
def reverse_sequence(
    b: Tracer,
    x: Value,
    lengths: Value,
    *,
    batch_axis: Literal[0, 1] = 1,
    time_axis: Literal[0, 1] = 0,
) -> Value:
    require(batch_axis != time_axis, "the batch and time axes must differ")
    require(lengths.shape == (x.shape[batch_axis],), "there must be one length for each sample")
    lengths = b.along(from_start(b, lengths, x.shape[time_axis] + 1), batch_axis, x.rank)
    time = b.positions(x.shape, time_axis)
    sources = b.where(b.apply("less", time, lengths), b.sub(b.sub(lengths, 1), time), time)
    return gather_elements(b, x, b.expand(sources, x.shape), axis=time_axis)


@lowers("MaxUnpool")
def max_unpool(
    b: Tracer,
    x: Value,
    indices: Value,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    window = window_over(x.shape[2:], kernel_shape, strides, None, pads, "NOTSET")
    axes = zip(x.shape[2:], window.strides, window.size, window.before, window.after, strict=True)
    spatial = ((n - 1) * stride + k - before - after for n, stride, k, before, after in axes)
    shape = output_shape or (*x.shape[:2], *spatial)
    zeros = b.full((math.prod(shape),), 0, x.dtype)
    y = scatter(b, zeros, b.reshape(indices, (x.size,)), b.reshape(x, (x.size,)), 0)
    return b.reshape(y, shape)


@lowers("Col2Im")
def columns_to_image(
    b: Tracer,
    x: Value,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """Each pixel gathers what every tap gives it, so that sums have a fixed order."""
    window = window_over(image_shape, block_shape, strides, dilations, pads, "NOTSET")
    blocks, taps = window.positions(image_shape), math.prod(block_shape)
    count = math.prod(blocks)
    fits = x.rank == 3 and x.shape[1] % taps == 0 and x.shape[2] == count
    require(fits, f"{x.type} does not hold {count} blocks of {taps} elements")
    limits.check_table(taps, *map(sum, zip(window.before, image_shape, window.after, strict=True)))
    nothing = taps * count  # the position of an added zero
    sources = window.padded(np.full((1, taps, *image_shape), nothing), nothing)
    for tap, (_, met) in enumerate(window.taps(blocks)):
        sources[met][..., tap] = np.arange(count).reshape(blocks) + tap * count
    inside = (slice(start, start + n) for start, n in zip(window.before, image_shape, strict=True))
    columns = b.pad(b.reshape(x, (x.shape[0], x.shape[1] // taps, nothing)), (0, 0, 0), (0, 0, 1))
    terms = b.take(columns, 2, sources[0][tuple(inside)])
    return b.squeeze(b.reduce("max" if x.dtype == BOOL else "sum", terms, [-1]), terms.rank - 1)
