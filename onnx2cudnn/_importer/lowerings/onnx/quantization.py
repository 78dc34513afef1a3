"""Quantised ops. Integer products accumulate exactly, in int32."""

from __future__ import annotations

from onnx2cudnn._importer.lowerings.onnx.convolution import (
    AutoPad,
    add_bias,
    filter_size,
    window_over,
)
from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.reading.files import element_type
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, is_filled_with
from onnx2cudnn._ir.dims import equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import (
    FLOAT8_E8M0,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT8,
    INT32,
    INTEGERS,
    SMALL_FLOATS,
    SMALL_TYPES,
    UINT8,
    DType,
    compute_dtype,
    extremes,
    packed_bits,
    require,
    with_axis,
)

_CODES = (INTEGERS | SMALL_TYPES) - {FLOAT8_E8M0}


def for_each_element(b: Tracer, x: Value, axis: int, block_size: int, length: int) -> Value:
    """Takes a number for each block along `axis`."""
    blocks = x.shape[axis]
    require(blocks == -(-length // block_size), f"{x.type} does not suit blocks of {block_size}")
    column, block_size = b.unsqueeze(x, axis + 1), min(block_size, length)
    spread = b.expand(column, with_axis(column.shape, axis + 1, block_size))
    joined = b.reshape(spread, with_axis(x.shape, axis, blocks * block_size))
    return b.narrow(joined, axis, 0, length)


def _spread(b: Tracer, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for all of `x`, each slice or each block, shaped to broadcast."""
    if equal(parameter.size, 1):
        return b.reshape(parameter, ())
    axis = x.axis(axis)
    length = x.shape[axis]
    expected = with_axis(x.shape, axis, -(-length // block_size)) if block_size else (length,)
    require(parameter.shape == expected, f"{parameter.type} does not suit axis {axis} of {x.type}")
    if block_size:
        return for_each_element(b, parameter, axis, block_size, length)
    return b.along(parameter, axis, x.rank)


def _parameters(b: Tracer, scale: Value, zero: Value | None) -> list[Value]:
    given = [scale, zero] if zero and not is_filled_with(zero, 0) else [scale]
    return [b.cast(x, FLOAT32) for x in given]


def _quantized(b: Tracer, x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    require(dtype in _CODES, f"{dtype} is not a quantised type")
    if dtype in SMALL_TYPES or (dtype.itemsize <= 2 and x.dtype != FLOAT64):
        x = b.cast(x, FLOAT32) if x.dtype == FLOAT64 else x
        return b.emit(ops.Quantize(dtype), x, *_parameters(b, scale, zero))
    y = b.apply("round", b.cast(b.div(x, b.cast(scale, x.dtype)), FLOAT64))
    return b.cast(b.clamp(b.add(y, b.cast(zero, y.dtype)) if zero else y, *extremes(dtype)), dtype)


def saturated(b: Tracer, steps: Value, zero: Value | None, dtype: DType) -> Value:
    return _quantized(b, steps, b.constant(1, FLOAT32), zero, dtype)


def _centred(b: Tracer, x: Value, zero: Value | None) -> Value:
    require(x.dtype in INTEGERS, f"{x.dtype} is not a quantised type")
    return b.sub(b.cast(x, INT32), b.cast(zero, INT32)) if zero else b.cast(x, INT32)


@lowers("QuantizeLinear", since=23)
def quantize(
    b: Tracer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    """The operands and their quotient are rounded to `precision`, or else to the scale's type."""
    divided_in = element_type(precision) if precision else scale.dtype
    divided_in = FLOAT32 if divided_in in SMALL_FLOATS else divided_in
    divided_in = divided_in if divided_in in FLOATS else FLOAT64
    x, scale = b.cast(x, divided_in), b.cast(scale, divided_in)
    if divided_in != compute_dtype(divided_in):  # in a fused kernel, only a cast rounds to 16 bits
        steps = b.div(b.widen(x), b.widen(_spread(b, scale, x, axis, block_size)))
        x, scale = b.cast(steps, divided_in), b.constant(1, divided_in)
    return quantize_unrounded(
        b,
        x,
        scale,
        zero,
        axis=axis,
        block_size=block_size,
        output_dtype=output_dtype,
        saturate=saturate,
    )


@lowers("QuantizeLinear")
def quantize_unrounded(
    b: Tracer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Value:
    """Before opset 23 the division's precision is open. It is float32, as in ONNX Runtime."""
    dtype = element_type(output_dtype) if output_dtype else zero.dtype if zero else UINT8
    require(not zero or zero.dtype == dtype, f"its zero point must be {dtype}, as its output is")
    real = scale.dtype if scale.dtype in FLOATS else FLOAT64
    scale = b.cast(_spread(b, scale, x, axis, block_size), real)
    x, zero = b.cast(x, real), zero and _spread(b, zero, x, axis, block_size)
    if saturate or dtype not in SMALL_FLOATS:
        return _quantized(b, x, scale, zero, dtype)
    steps = b.div(b.widen(x), b.widen(scale))
    return b.cast(b.add(steps, b.cast(zero, steps.dtype)) if zero else steps, dtype)


@lowers("DequantizeLinear")
def dequantize(
    b: Tracer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    require(x.dtype in _CODES, f"{x.dtype} is not a quantised type")
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    require(dtype in FLOATS, f"it cannot give {dtype}")
    is_blocked = block_size and scale.size > 1
    if is_blocked and (
        weights := packed_weights(b, x, scale, zero, x.axis(axis), block_size, dtype)
    ):
        return weights
    scale, zero = (
        _spread(b, scale, x, axis, block_size),
        zero and _spread(b, zero, x, axis, block_size),
    )
    if zero and x.dtype.itemsize > 2:  # float32 would round both before they cancel
        x, zero = b.sub(x, zero), None
    return b.emit(ops.Dequantize(dtype), x, *_parameters(b, scale, zero))


def packed_weights(
    b: Tracer, x: Value, scale: Value, zero: Value | None, axis: int, block_size: int, dtype: DType
) -> Value | None:
    """A matrix of weights in whole blocks, in the form that stays packed on the device."""
    given = [each for each in (x, scale, zero) if each]
    if x.rank != 2 or not all(isinstance(each, Constant) for each in given):
        return None
    if compute_dtype(x.dtype) not in (INT8, UINT8) or block_size % 4 or x.shape[axis] % block_size:
        return None
    expected = with_axis(x.shape, axis, x.shape[axis] // block_size)
    if any(each.shape != expected for each in given[1:]):
        return None
    (low, _), bits = extremes(x.dtype), packed_bits(x.dtype)

    def unsigned(codes: Value) -> Value:
        shifted = b.sub(b.cast(b.widen(codes), UINT8), b.cast(b.constant(low, INT8), UINT8))
        return b.move_axis(shifted, axis, 1)

    codes = b.reshape(unsigned(x), (x.shape[1 - axis], x.shape[axis] * bits // 8, 8 // bits))
    shifted = b.apply("shift_left", codes, b.constant(range(0, 8, bits), UINT8))
    operands = [b.squeeze(b.reduce("sum", shifted, [2]), 2), b.move_axis(scale, axis, 1)]
    if zero and not is_filled_with(zero, 0):
        operands.append(unsigned(zero))
    return b.move_axis(b.emit(ops.Unpack(dtype, bits, block_size, -low), *operands), 1, axis)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(b: Tracer, x: Value) -> tuple[Value, ...]:
    require(x.dtype == FLOAT32, f"it takes float32, not {x.dtype}")
    return tuple(b.emit_all(ops.DynamicQuantize(), x))


def per_row(b: Tracer, parameter: Value) -> Value:
    if equal(parameter.size, 1):
        return b.reshape(parameter, ())
    return b.unsqueeze(parameter, 1) if parameter.rank == 1 else parameter


def per_column(b: Tracer, parameter: Value) -> Value:
    return b.reshape(parameter, ()) if equal(parameter.size, 1) else parameter


@lowers("MatMulInteger")
def matmul_integer(
    b: Tracer, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    return b.matmul(
        _centred(b, x, x_zero and per_row(b, x_zero)),
        _centred(b, w, w_zero and per_column(b, w_zero)),
    )


def _requantized(
    b: Tracer, total: Value, x_scale: Value, w_scale: Value, y_scale: Value, y_zero: Value
) -> Value:
    factor = b.div(b.mul(b.widen(x_scale), b.widen(w_scale)), b.widen(y_scale))
    return saturated(b, b.mul(b.cast(total, factor.dtype), factor), y_zero, y_zero.dtype)


@lowers("QLinearMatMul")
def quantized_matmul(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    if x.dtype in SMALL_FLOATS:
        x = b.emit(
            ops.Dequantize(FLOAT32), x, *_parameters(b, per_row(b, x_scale), per_row(b, x_zero))
        )
        w = b.emit(
            ops.Dequantize(FLOAT32),
            w,
            *_parameters(b, per_column(b, w_scale), per_column(b, w_zero)),
        )
        return _quantized(b, b.matmul(x, w), per_row(b, y_scale), per_row(b, y_zero), y_zero.dtype)
    total = matmul_integer(b, x, w, x_zero, w_zero)
    scales = per_row(b, x_scale), per_column(b, w_scale), per_row(b, y_scale)
    return _requantized(b, total, *scales, per_row(b, y_zero))


@lowers("ConvInteger")
def conv_integer(
    b: Tracer,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    x = _centred(b, x, x_zero and b.reshape(x_zero, ()))
    w = _centred(b, w, w_zero and _spread(b, w_zero, w, 0))
    window = window_over(
        x.shape[2:], filter_size(w, kernel_shape), strides, dilations, pads, auto_pad
    )
    return b.emit(ops.Conv(window, group), x, w)


@lowers("QLinearConv")
def quantized_conv(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    total = conv_integer(
        b,
        x,
        w,
        x_zero,
        w_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    x_scale, y_scale, y_zero = (b.reshape(p, ()) for p in (x_scale, y_scale, y_zero))
    w_scale = _spread(b, w_scale, total, 1)
    return _requantized(b, add_bias(b, total, bias), x_scale, w_scale, y_scale, y_zero)
