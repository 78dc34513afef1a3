"""Pooling."""

from __future__ import annotations

import math

import numpy as np

from onnx2cudnn._importer.lowerings.onnx.convolution import AutoPad, window_over
from onnx2cudnn._importer.lowerings.onnx.reductions import lp_norm
from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits, ops
from onnx2cudnn._ir.dims import equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import INT64, Shape, round_up


def _with_partial_window(window: ops.Window, spatial: Shape, ceil_mode: int) -> ops.Window:
    """Pads the end for a last, partial window, unless that would start in the padding.

    Without `ceil_mode` only the first window may be partial, by less than a stride: ONNX Runtime
    rounds the number of steps towards zero.
    """
    after = []
    for n, before, end, extent, stride in zip(
        spatial, window.before, window.after, window.extent, window.strides, strict=True
    ):
        start = round_up(n + before + end - extent, stride)
        partial = (
            ceil_mode or (n + before + end < extent and equal(start, 0))
        ) and start < n + before
        after.append(max(end, start + extent - n - before) if partial else end)
    return ops.Window(window.size, window.strides, window.dilations, window.before, tuple(after))


@lowers("MaxPool")
def max_pool(
    b: Tracer,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    wanted: tuple[bool, ...],
) -> tuple[Value, ...]:
    window = window_over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _with_partial_window(window, x.shape[2:], ceil_mode)
    y = b.emit(ops.Pool(window, "max"), x)
    return (y, _positions_of(b, y, x, window, bool(storage_order))) if any(wanted[1:]) else (y,)


def _positions_of(b: Tracer, y: Value, x: Value, window: ops.Window, column_major: bool) -> Value:
    """The flat index in `x` of the first element of each window that equals its maximum."""
    spatial, plane = x.shape[2:], math.prod(x.shape[2:])
    padded = b.pad(x, (0, 0, *window.before), (0, 0, *window.after))
    limits.check_table(max(math.prod(padded.shape[2:]), math.prod(x.shape[:2])))
    limits.check_primitives(math.prod(window.size))
    cells = np.arange(plane).reshape(spatial, order="F" if column_major else "C")
    cells = window.padded(cells[None, None], -1)
    found = b.full(y.shape, -1, INT64)
    for _, met in reversed(list(window.taps(y.shape[2:]))):
        tap = padded
        for axis, taken in enumerate(met[1:], 2):
            tap = b.slice(tap, axis, range(padded.shape[axis])[taken])
        cell = b.constant(cells[met][..., 0], INT64)
        hit = b.apply("or", b.apply("equal", tap, y), b.apply("isnan", tap))
        found = b.where(b.apply("and", hit, b.apply("less_equal", 0, cell)), cell, found)
    planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * window.rank)
    return b.add(found, b.constant(planes * plane, INT64))


@lowers("AveragePool")
def average_pool(
    b: Tracer,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    declared = window_over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _with_partial_window(declared, x.shape[2:], ceil_mode)
    if not any(window.before + window.after):
        if window.size == window.extent == x.shape[2:]:
            return global_average_pool(b, x)
        return b.emit(ops.Pool(window, "mean"), x)
    if not count_include_pad:
        return b.emit(ops.Pool(window, "mean_inside"), x)
    y = b.emit(ops.Pool(window, "mean"), x)
    if window == declared:
        return y
    # Declared padding counts, but not what the last window overhangs it by.
    counted = b.pad(
        b.full((1, 1, *x.shape[2:]), 1, x.dtype), (0, 0, *window.before), (0, 0, *declared.after), 1
    )
    overhang = tuple(a - b for a, b in zip(window.after, declared.after, strict=True))
    over = ops.Window(window.size, window.strides, window.dilations, (0,) * window.rank, overhang)
    return b.div(y, b.emit(ops.Pool(over, "mean"), counted))


@lowers("LpPool")
def lp_pool(
    b: Tracer,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    window = window_over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _with_partial_window(window, x.shape[2:], ceil_mode)
    mean = b.emit(ops.Pool(window, "mean"), b.apply("pow", b.apply("abs", b.widen(x)), p))
    return b.cast(b.apply("pow", b.mul(mean, math.prod(kernel_shape)), 1 / p), x.dtype)


@lowers("GlobalAveragePool")
def global_average_pool(b: Tracer, x: Value) -> Value:
    return b.reduce("mean", x, range(2, x.rank))


@lowers("GlobalMaxPool")
def global_max_pool(b: Tracer, x: Value) -> Value:
    return b.reduce("max", x, range(2, x.rank))


@lowers("GlobalLpPool")
def global_lp_pool(b: Tracer, x: Value, *, p: int = 2) -> Value:
    return lp_norm(b, x, tuple(range(2, x.rank)), p)
