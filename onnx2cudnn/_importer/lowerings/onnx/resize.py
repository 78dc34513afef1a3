"""Resizing, one axis at a time, from tables of source positions and weights."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from onnx2cudnn._importer.lowerings.onnx.indexing import pick
from onnx2cudnn._importer.lowerings.registry import Dims, Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits, ops
from onnx2cudnn._ir.dims import is_symbolic, pinned
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import (
    FLOAT32,
    FLOATS,
    INT32,
    Array,
    DType,
    TensorType,
    compute_dtype,
    extremes,
    require,
    widened,
    with_axis,
)
from onnx2cudnn._util.errors import ModelError

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@dataclass(frozen=True)
class _Axis:
    index: int
    old: int
    new: int
    scale: float  # 0 where it is the ratio of symbolic sizes
    crop: tuple[float, float]

    def sources(self, mode: Coordinates) -> Array:
        """Where in the input each output position lies."""
        limits.check_table(self.new)
        at = np.arange(self.new, dtype=np.float64)
        match mode:
            case "asymmetric":
                sources = at / self.scale
            case "align_corners":
                sources = at * (self.old - 1) / max(self.new - 1, 1)
            case "tf_half_pixel_for_nn":
                sources = (at + 0.5) / self.scale
            case "tf_crop_and_resize":
                start, end = self.crop
                along = at / (self.new - 1) if self.new != 1 else at + 0.5
                sources = (start + along * (end - start)) * (self.old - 1)
            case "pytorch_half_pixel" if self.new == 1:
                sources = at * 0
            case _:
                sources = (at + 0.5) / self.scale - 0.5
                if mode == "half_pixel_symmetric":
                    sources += self.old / 2 * (1 - self.new / (self.scale * self.old))
        # An exact tie must not be decided by the rounding error of a division.
        halves = np.round(sources * 2) / 2
        return np.where(np.abs(sources - halves) < 1e-6, halves, sources)


@lowers("Resize", since=11)
def resize(
    b: Tracer,
    x: Value,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Dims | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    resized = _resized_axes(
        x, axes, roi if cropping else None, scales, sizes, keep_aspect_ratio_policy
    )
    y = x if mode == "nearest" or x.dtype in FLOATS else b.cast(x, FLOAT32)
    outside = np.zeros((), bool)
    nearest: dict[int, Array | Value] = {}
    for axis in sorted(resized, key=lambda axis: axis.scale):
        if is_symbolic((axis.old, axis.new)):
            if cropping or (antialias and axis.scale < 1):
                pinned(axis.old), pinned(axis.new)
            elif (axis.new, axis.scale) != (axis.old, 1):
                sampling = coordinate_transformation_mode, mode, nearest_mode, cubic_coeff_a
                tables = _host_tables(b, y, axis, _Sampling(*sampling, bool(exclude_outside)))
                if mode == "nearest":
                    (nearest[axis.index],) = tables
                else:
                    y = b.emit(ops.Interpolate(axis.index), y, *tables)
            continue
        sources = axis.sources(coordinate_transformation_mode)
        if axis.new == axis.old and (
            (axis.scale == 1 and not cropping) or np.array_equal(sources, np.arange(axis.old))
        ):
            continue
        if cropping:
            beyond = (sources < 0) | (sources > axis.old - 1)
            outside = outside | beyond.reshape(with_axis((1,) * x.rank, axis.index, axis.new))
        if mode == "nearest":
            nearest[axis.index] = _nearest(sources, axis.old, nearest_mode)
        else:
            stretch = min(axis.scale, 1) if antialias else 1
            taps, weights = _filter(
                sources, axis.old, mode, cubic_coeff_a, stretch, bool(exclude_outside)
            )
            y = _interpolate(b, y, axis.index, taps, weights)
    y = pick(b, y, nearest)
    if outside.any():
        y = b.where(b.constant(outside), extrapolation_value, y)
    if y.dtype != x.dtype:
        y = b.cast(b.clamp(b.apply("round", y), *extremes(x.dtype)), x.dtype)
    return y


@lowers("Resize", "Upsample")
def upsample(
    b: Tracer, x: Value, scales: Array, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Value:
    """The form of opsets 7 to 10. The nearest neighbour is rounded up on an axis that shrinks."""
    resized = functools.partial(resize, b, mode=mode, coordinate_transformation_mode="asymmetric")
    if mode == "linear":
        return resized(x, scales=np.asarray(scales))
    shrunk = resized(x, scales=np.minimum(scales, 1), nearest_mode="ceil")
    return resized(shrunk, scales=np.maximum(scales, 1), nearest_mode="floor")


def _resized_axes(
    x: Value,
    axes: Ints | None,
    roi: Array | None,
    scales: Array | None,
    sizes: Ints | None,
    policy: str,
) -> list[_Axis]:
    chosen = list(range(x.rank) if axes is None else map(x.axis, axes))
    old = [x.shape[axis] for axis in chosen]
    crops = [(0.0, 1.0)] * len(chosen)
    if roi is not None and roi.size:
        crops = [(start, end) for start, end in widened(roi).reshape(2, -1).T.tolist()]
    if sizes:
        require(len(sizes) == len(chosen), "sizes must have one entry for each axis")
        factors = [*map(_ratio, sizes, old)]
        if policy != "stretch":
            factors = [new / n if n else 1.0 for new, n in zip(sizes, old, strict=True)]
            factors = [(min if policy == "not_larger" else max)(factors)] * len(chosen)
            sizes = tuple(int(factors[0] * n + 0.5) for n in old)
    else:
        if scales is None or scales.size != len(chosen) or scales.min() <= 0:
            raise ModelError("it needs sizes, or a positive scale for each axis")
        factors = scales.tolist()
        sizes = tuple(map(_scaled_size, old, factors))
    require(all(n >= 0 for n in sizes), "sizes must not be negative")
    from_nothing = any(new and not n for new, n in zip(sizes, old, strict=True))
    require(not from_nothing, f"an empty axis of {x.type} cannot be resized to {list(sizes)}")
    limits.check_tensor(sizes)
    return [_Axis(*fields) for fields in zip(chosen, old, sizes, factors, crops, strict=True)]


def _ratio(new: int, old: int) -> float:
    """It is 0 where it varies with symbolic sizes."""
    if not is_symbolic((new, old)):
        return new / old if old else 1.0
    return 1.0 if new == old else 0.0


def _scaled_size(size: int, scale: float) -> int:
    above, below = float(np.float32(scale)).as_integer_ratio()
    if is_symbolic([size]) and size * above < 2**24:  # so that float32 holds the product exactly
        return size * above // below
    return int(np.float32(pinned(size)) * np.float32(scale))


def _nearest(sources: Array, size: int, mode: Rounding) -> Array:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    rounding = np.ceil if mode in ("ceil", "round_prefer_floor") else np.floor
    positions: Array = rounding(sources + shift).clip(0, size - 1).astype(np.int64)
    return positions


class _Sampling(NamedTuple):
    coordinates: Coordinates
    mode: Mode
    rounding: Rounding
    cubic_coefficient: float
    inside_only: bool


def _host_tables(b: Tracer, x: Value, axis: _Axis, sampling: _Sampling) -> list[Value]:
    """For an axis whose sizes are symbolic: the positions to read, and any weights for them."""
    limits.check_table(axis.new, 4)

    def table(part: int, dtype: DType, *taps: int) -> Value:
        arguments = part, axis.old, axis.new, axis.scale, sampling
        return b.table(TensorType(dtype, (axis.new, *taps)), b.pool.cached(_host_table), *arguments)

    if sampling.mode == "nearest":
        return [table(0, INT32)]
    taps = 2 if sampling.mode == "linear" else 4
    return [table(0, INT32, taps), table(1, compute_dtype(x.dtype), taps)]


def _host_table(part: int, old: int, new: int, scale: float, sampling: _Sampling) -> Array:
    """Part 0 is the positions that each output reads, and part 1 their weights."""
    sources = _Axis(0, old, new, scale or new / old, (0.0, 1.0)).sources(sampling.coordinates)
    if sampling.mode == "nearest":
        return _nearest(sources, old, sampling.rounding)
    a, inside_only = sampling.cubic_coefficient, sampling.inside_only
    return _filter(sources, old, sampling.mode, a, 1, inside_only)[part]


def _filter(
    sources: Array, size: int, mode: Mode, a: float, stretch: float, inside_only: bool
) -> tuple[Array, Array]:
    """The positions that each output reads, and their weights: both `[outputs, taps]`."""
    reach = math.ceil((1 if mode == "linear" else 2) / stretch)
    limits.check_table(len(sources), 2 * reach)
    taps = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(taps - sources[:, None]) * stretch
    if mode == "linear":
        weights = np.maximum(1 - d, 0)
    else:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
        weights = np.select([d <= 1, d < 2], [near, far])
    if inside_only:
        weights = weights * ((taps >= 0) & (taps < size))
    totals = weights.sum(1, keepdims=True)
    return taps.clip(0, size - 1), weights / np.where(totals == 0, 1, totals)


def _interpolate(b: Tracer, x: Value, axis: int, taps: Array, weights: Array) -> Value:
    return b.emit(
        ops.Interpolate(axis),
        x,
        b.constant(taps, INT32),
        b.constant(weights, compute_dtype(x.dtype)),
    )
