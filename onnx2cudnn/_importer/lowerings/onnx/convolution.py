"""Convolutions, and the window geometry that pooling shares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import equal, pinned
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import Shape, require, round_up

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def window_over(
    spatial: Shape,
    size: Shape,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: AutoPad,
) -> ops.Window:
    rank = len(size)
    require(rank == len(spatial), f"a {rank}-D window cannot slide over {len(spatial)} axes")
    pads = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * rank
    window = ops.Window(
        size, strides or (1,) * rank, dilations or (1,) * rank, pads[:rank], pads[rank:]
    )
    require(min(pads) >= 0, "pads must not be negative")
    if auto_pad in ("NOTSET", "VALID"):
        return window
    axes = zip(spatial, window.strides, window.extent, strict=True)
    return _share_padding(
        window, [max(0, round_up(n, s) - s + k - n) for n, s, k in axes], auto_pad
    )


def _share_padding(window: ops.Window, totals: Sequence[int], auto_pad: AutoPad) -> ops.Window:
    less, more = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    before, after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
    return ops.Window(window.size, window.strides, window.dilations, before, after)


def filter_size(w: Value, kernel_shape: Ints | None) -> Shape:
    size = tuple(map(pinned, w.shape))[2:]
    require(kernel_shape in (None, size), f"kernel_shape disagrees with the filter {w.type}")
    return size


def add_bias(b: Tracer, y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    require(equal(bias.size, y.shape[1]), f"bias {bias.type} does not suit {y.shape[1]} channels")
    return b.add(y, b.along(bias, 1, y.rank))


@lowers("Conv")
def conv(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    window = window_over(
        x.shape[2:], filter_size(w, kernel_shape), strides, dilations, pads, auto_pad
    )
    return add_bias(b, b.emit(ops.Conv(window, group), x, w), bias)


@lowers("ConvTranspose")
def conv_transpose(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    spatial = x.shape[2:]
    explicit = pads if auto_pad == "NOTSET" else None
    window = window_over(
        spatial, filter_size(w, kernel_shape), strides, dilations, explicit, "NOTSET"
    )
    extra = output_padding or (0,) * window.rank
    if output_shape or auto_pad.startswith("SAME"):
        scaled = [n * s for n, s in zip(spatial, window.strides, strict=True)]
        wanted = output_shape[-window.rank :] if output_shape else scaled
        axes = zip(scaled, window.strides, window.extent, extra, wanted, strict=True)
        totals = [n - s + k + more - size for n, s, k, more, size in axes]
        window = _share_padding(window, [max(total, 0) for total in totals], auto_pad)
        if output_shape:  # a result larger than the full one grows at its end
            extra = tuple(more - min(total, 0) for more, total in zip(extra, totals, strict=True))
    before = tuple(map(pinned, window.before))
    after = tuple(pinned(n - more) for n, more in zip(window.after, extra, strict=True))
    window = ops.Window(window.size, window.strides, window.dilations, before, after)
    return add_bias(b, b.emit(ops.ConvTranspose(window, group), x, w), bias)
