"""Ops on boxes: suppression, and pooling over regions."""

from __future__ import annotations

from typing import Literal

from onnx2cudnn._importer.lowerings.onnx.indexing import from_start, gather
from onnx2cudnn._importer.lowerings.onnx.sampling import (
    Taps,
    linear_taps,
    pixel_table,
    sample,
    table_taps,
)
from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT32, INT64, require
from onnx2cudnn._util.errors import InputError

_MOST_SAMPLES = 1 << 12  # along one axis of one bin


@lowers("NonMaxSuppression", pins=True)
def non_max_suppression(
    b: Tracer,
    boxes: Value,
    scores: Value,
    most: int = 0,
    overlap: float = 0.0,
    least_score: Value | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Value:
    fits = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, f"boxes {boxes.type} do not suit scores {scores.type}")
    require(0 <= overlap <= 1, f"iou_threshold is {overlap}, and must be between 0 and 1")
    if most <= 0 or not scores.size:
        return b.full((0, 3), 0, INT64)
    operands = boxes, scores, *([b.reshape(least_score, ())] if least_score else [])
    op = ops.Suppress(overlap, min(most, scores.shape[2]), bool(center_point_box))
    kept = b.retained("kept", b.emit(op, *(b.cast(x, FLOAT32) for x in operands)))
    total = b.reduce("sum", b.select(kept, 2, 0), [0, 1])
    return b.emit(ops.ListKept(b.known_symbolically(total)[0].item()), kept)


def _largest(b: Tracer, *counts: Value) -> list[int]:
    """The most samples that any bin takes, which sets how many all bins make room for."""
    most = [x.item() for x in b.known(*(b.reduce("max", x, range(x.rank)) for x in counts))]
    if not all(n <= _MOST_SAMPLES for n in most):
        raise InputError(f"a region is not finite, or has bins of over {_MOST_SAMPLES} pixels")
    return [max(int(n), 1) for n in most]


def _pool_bins(
    b: Tracer, x: Value, image: Value, rows: Taps, columns: Taps, largest: bool
) -> Value:
    """The sum or the largest of each bin's weighted taps, which are `[regions, bins, taps]`."""
    shape = (image.size, rows.positions.shape[1], columns.positions.shape[1], x.shape[1])
    image = b.along(from_start(b, b.cast(image, INT64), x.shape[0]), 0, 3)
    axes = [Taps(*(b.unsqueeze(v, at) for v in taps)) for taps, at in ((rows, 2), (columns, 1))]
    if largest:
        positions, weights = table_taps(b, x.shape[2:], image, axes)
        terms = b.mul(b.widen(gather(b, pixel_table(b, x), positions)), b.unsqueeze(weights, 2))
        y = b.cast(b.reduce("max", terms, [1]), x.dtype)
    else:
        y = sample(b, x, image, axes)
    return b.move_axis(b.reshape(y, shape), -1, 1)


def _sides(b: Tracer, regions: Value, scale: float) -> list[tuple[Value, Value]]:
    """Where regions start and end, down and then across, each `[regions, 1, 1]`."""
    left, top, right, bottom = (
        b.along(b.mul(b.widen(side), scale), 0, 3) for side in b.split(regions, 1, (1,) * 4)
    )
    return [(top, bottom), (left, right)]


def _counting(b: Tracer, count: int, axis: int, like: Value) -> Value:
    return b.positions((count,) * 3, axis, like.dtype)


@lowers("RoiAlign", since=16, pins=True)
def roi_align(
    b: Tracer,
    x: Value,
    regions: Value,
    image: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    require(x.rank == 4 and regions.shape == (image.size, 4), "it needs images, and rows of 4")
    bins = (output_height, output_width)
    if not image.size or not x.shape[0]:
        return b.full((image.size, x.shape[1], *bins), 0, x.dtype)
    starts, steps = [], []
    for (start, end), count in zip(_sides(b, regions, spatial_scale), bins, strict=True):
        if coordinate_transformation_mode == "half_pixel":
            start, end = b.sub(start, 0.5), b.sub(end, 0.5)
            extent = b.sub(end, start)
        else:
            extent = b.apply("max", b.sub(end, start), 1)
        starts.append(start)
        steps.append(b.div(extent, count))
    samples = [
        b.full((1, 1, 1), sampling_ratio, s.dtype) if sampling_ratio > 0 else b.apply("ceil", s)
        for s in steps
    ]
    axes = []
    for size, count, start, step, taken, room in zip(
        x.shape[2:], bins, starts, steps, samples, _largest(b, *samples), strict=True
    ):
        divisor, slot = b.apply("max", taken, 1), _counting(b, room, 2, step)
        # Spare slots repeat the last sample, which leaves a maximum as it is.
        within = b.div(b.mul(b.add(b.apply("min", slot, b.sub(divisor, 1)), 0.5), step), divisor)
        at = b.add(b.add(start, b.mul(_counting(b, count, 1, step), step)), within)
        used = b.apply("and", b.apply("less_equal", -1, at), b.apply("less_equal", at, size))
        used = b.apply("and", used, b.apply("less", slot if mode == "avg" else 0, taken))
        share = b.where(used, b.div(1, divisor) if mode == "avg" else b.constant(1, at.dtype), 0)
        positions, weights = linear_taps(b, b.clamp(at, 0, size - 1))
        weights = b.mul(weights, b.unsqueeze(share, 3))
        axes.append(
            Taps(*(b.reshape(v, (image.size, count, 2 * room)) for v in (positions, weights)))
        )
    return _pool_bins(b, x, image, axes[0], axes[1], largest=mode == "max")


@lowers("RoiAlign", pins=True)
def roi_align_unshifted(
    b: Tracer,
    x: Value,
    regions: Value,
    image: Value,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    return roi_align(
        b,
        x,
        regions,
        image,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


@lowers("MaxRoiPool", pins=True)
def max_roi_pool(
    b: Tracer, x: Value, regions: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Value:
    require(x.rank == 4 and regions.shape[1:] == (5,), "it needs images, and rows of 5")
    if not regions.size:
        return b.full((0, x.shape[1], *pooled_shape), 0, x.dtype)
    image, regions = b.split(regions, 1, (1, 4))
    spans = []
    for size, count, ends in zip(
        x.shape[2:], pooled_shape, _sides(b, regions, spatial_scale), strict=True
    ):
        start, end = (
            b.mul(b.apply("sign", v), b.apply("floor", b.add(b.apply("abs", v), 0.5))) for v in ends
        )
        step = b.div(b.apply("max", b.add(b.sub(end, start), 1), 1), count)
        index = _counting(b, count, 1, step)
        low, high = (
            b.apply("floor", b.mul(index, step)),
            b.apply("ceil", b.mul(b.add(index, 1), step)),
        )
        spans.append([b.clamp(b.add(edge, start), 0, size) for edge in (low, high)])
    axes = []
    for (low, high), room in zip(
        spans, _largest(b, *(b.sub(high, low) for low, high in spans)), strict=True
    ):
        at = b.apply("min", b.add(low, _counting(b, room, 2, low)), b.sub(high, 1))
        at = b.where(b.apply("less", low, high), at, -1)  # an empty bin gives zero
        axes.append(Taps(at, b.full(at.shape, 1, at.dtype)))
    return _pool_bins(b, x, image, axes[0], axes[1], largest=True)
