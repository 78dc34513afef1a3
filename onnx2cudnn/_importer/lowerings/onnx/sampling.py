"""Ops that read images at positions that are computed as the model runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from onnx2cudnn._importer.lowerings.onnx.convolution import add_bias, filter_size, window_over
from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits, ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    INTEGERS,
    Shape,
    broadcast,
    compute_dtype,
    require,
    with_axis,
)

Padding: TypeAlias = Literal["zeros", "border", "reflection"]


class Taps(NamedTuple):
    """Along one axis of an image: the positions to read, on a last axis, and their weights.

    A position outside the image reads zero.
    """

    positions: Value
    weights: Value


def linear_taps(b: Tracer, at: Value) -> Taps:
    positions, distances = _neighbours(b, at, (0, 1))
    return Taps(positions, b.sub(1, distances))


def _cubic_taps(b: Tracer, at: Value) -> Taps:
    a = -0.75
    positions, d = _neighbours(b, at, (-1, 0, 1, 2))
    near = b.add(b.mul(b.mul(b.sub(b.mul(d, a + 2), a + 3), d), d), 1)
    far = b.mul(b.sub(b.mul(b.add(b.mul(b.sub(d, 5), d), 8), d), 4), a)
    return Taps(positions, b.where(b.apply("less_equal", d, 1), near, far))


def _nearest_taps(b: Tracer, at: Value) -> Taps:
    positions = b.unsqueeze(b.apply("round", at), at.rank)
    return Taps(positions, b.full(positions.shape, 1, at.dtype))


def _neighbours(b: Tracer, at: Value, offsets: Shape) -> tuple[Value, Value]:
    at = b.unsqueeze(at, at.rank)
    positions = b.add(b.apply("floor", at), b.constant(offsets, at.dtype))
    return positions, b.apply("abs", b.sub(at, positions))


def pixel_table(b: Tracer, x: Value) -> Value:
    """Images `[N, C, ...]` as one row of channels for each pixel, after a first row of zeros."""
    return b.pad(b.flatten(b.move_axis(x, 1, -1), x.rank - 1), (1, 0), (0, 0))


def table_taps(b: Tracer, spatial: Shape, image: Value, axes: Sequence[Taps]) -> Taps:
    """Every combination of the axes' taps, as rows of `pixel_table`: both `[points, taps]`.

    `image` says which image each point lies in, and broadcasts with the points of `axes`.
    """
    points = broadcast(image.shape, *(taps.positions.shape[:-1] for taps in axes))
    counts = tuple(taps.positions.shape[-1] for taps in axes)
    rows, inside = b.reshape(image, image.shape + (1,) * len(axes)), b.full((), True, BOOL)
    product = b.full((), 1, axes[0].weights.dtype)
    for axis, (size, taps) in enumerate(zip(spatial, axes, strict=True)):
        spread = with_axis((1,) * len(axes), axis, counts[axis])
        at, weights = (b.reshape(x, x.shape[:-1] + spread) for x in taps)
        # Tested as floats, so that NaN and infinity are outside whatever they convert to.
        within = b.apply("and", b.apply("less_equal", 0, at), b.apply("less", at, size))
        rows = b.add(b.mul(rows, size), b.apply("min", b.cast(at, INT64), size - 1))
        inside, product = b.apply("and", inside, within), b.mul(product, weights)
    rows = b.where(inside, b.add(rows, 1), 0)
    return Taps(*(b.flatten(b.expand(x, points + counts), len(points)) for x in (rows, product)))


def sample(b: Tracer, x: Value, image: Value, axes: Sequence[Taps]) -> Value:
    """The weighted sums of the taps, as `[points, channels]`."""
    taps = table_taps(b, x.shape[2:], image, axes)
    return b.emit(ops.Interpolate(0), pixel_table(b, x), *taps)


def _confined(b: Tracer, at: Value, sizes: Value, mode: Padding, align_corners: int) -> Value:
    last = b.sub(sizes, 1)
    if mode == "reflection":
        low, span = (0, b.apply("max", last, 1)) if align_corners else (-0.5, sizes)
        period = b.mul(span, 2)
        phase = b.apply("mod", b.sub(at, low), period)
        at = b.add(b.apply("min", phase, b.sub(period, phase)), low)
    return at if mode == "zeros" else b.clamp(at, 0, last)


@lowers("GridSample")
def grid_sample(
    b: Tracer,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Padding = "zeros",
) -> Value:
    spatial = x.shape[2:]
    fits = grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (x.shape[0], len(spatial))
    require(fits, f"grid {grid.type} does not suit {x.type}")
    dtype = FLOAT64 if x.dtype in INTEGERS else compute_dtype(x.dtype)
    dtype = FLOAT32 if dtype == BOOL else dtype
    unit = b.add(b.widen(grid), 1)
    sizes = b.literal(spatial[::-1], unit.dtype)
    if align_corners:
        points = b.mul(unit, b.mul(b.sub(sizes, 1), 0.5))
    else:
        points = b.mul(b.sub(b.mul(unit, sizes), 1), 0.5)
    if not mode.endswith("cubic"):
        points = _confined(b, points, sizes, padding_mode, align_corners)
    if mode.endswith("linear") and x.dtype in FLOATS and x.size:
        return b.emit(ops.Sample(), x, points)
    axes = []
    for axis in reversed(range(len(spatial))):
        at = b.select(points, grid.rank - 1, axis)
        if mode.endswith("cubic"):
            positions, weights = _cubic_taps(b, at)
            size = b.select(sizes, 0, axis)
            positions = _confined(b, positions, size, padding_mode, align_corners)
        else:
            positions, weights = (_nearest_taps if mode == "nearest" else linear_taps)(b, at)
        axes.append(Taps(positions, b.cast(weights, dtype)))
    image = b.positions(grid.shape[:-1], 0)
    if mode == "nearest":
        rows = table_taps(b, spatial, image, axes).positions
        y = b.emit(ops.Gather(0), pixel_table(b, x), rows)
    else:
        y = b.cast(sample(b, b.cast(x, dtype), image, axes), x.dtype)
    return b.move_axis(b.reshape(y, (*grid.shape[:-1], x.shape[1])), -1, 1)


@lowers("AffineGrid")
def affine_grid(b: Tracer, theta: Value, size: Ints, *, align_corners: int = 0) -> Value:
    """Summed term by term: a GEMM may round its operands, and a grid is only good if exact."""
    spatial, rank = size[2:], len(size) - 2
    fits = rank > 0 and theta.shape[1:] == (rank, rank + 1)
    require(fits, f"theta {theta.type} does not suit size {list(size)}")
    matrices = b.reshape(b.widen(theta), (theta.shape[0], *(1,) * rank, rank, rank + 1))
    grid = b.select(matrices, rank + 2, rank)
    for axis, length in enumerate(spatial):
        limits.check_table(length)
        reach = 1 if align_corners else 1 - 1 / max(length, 1)
        # A lone pixel is at both corners. ONNX Runtime takes the far one.
        coordinates = b.constant(np.linspace(reach, -reach, length)[::-1].copy(), grid.dtype)
        column = b.select(matrices, rank + 2, rank - 1 - axis)
        grid = b.add(grid, b.mul(column, b.along(coordinates, 1 + axis, rank + 2)))
    return b.cast(grid, theta.dtype)


@lowers("DeformConv")
def deformable_conv(
    b: Tracer,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """Samples what each tap of the filter meets, then convolves with a filter of one element."""
    (batch, channels), spatial = x.shape[:2], x.shape[2:]
    window = window_over(spatial, filter_size(w, kernel_shape), strides, dilations, pads, "NOTSET")
    out, taps, rank = window.positions(spatial), math.prod(window.size), window.rank
    expected = (batch, offset_group * taps * rank, *out)
    require(offset.shape == expected, f"offset {offset.type} must have shape {list(expected)}")
    limits.check_table(taps, max(out))
    images, share = batch * offset_group, channels // offset_group
    offset = b.reshape(offset, (images, taps, rank, *out))
    axes = []
    for axis, tap in enumerate(np.indices(window.size).reshape(rank, taps, *(1,) * rank)):
        start = np.indices(out, sparse=True)[axis] * window.strides[axis] - window.before[axis]
        regular = b.constant(start + tap * window.dilations[axis], compute_dtype(x.dtype))
        axes.append(linear_taps(b, b.add(b.widen(b.select(offset, 2, axis)), regular)))
    points = (images, taps, *out)
    met = sample(b, b.reshape(x, (images, share, *spatial)), b.positions(points, 0), axes)
    if mask:
        met = b.mul(met, b.reshape(mask, (met.shape[0], 1)))
    met = b.move_axis(b.reshape(met, (*points, share)), -1, 1)
    single = window_over(out, (1,) * rank, None, None, None, "NOTSET")
    flat = b.reshape(w, (w.shape[0], w.shape[1] * taps, *single.size))
    y = b.emit(ops.Conv(single, group), b.reshape(met, (batch, channels * taps, *out)), flat)
    return add_bias(b, y, bias)
