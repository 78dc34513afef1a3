"""What ONNX Runtime's quantiser writes in QOperator form: a float op between two scales."""

from __future__ import annotations

from typing import Literal

from onnx2cudnn._importer.lowerings.microsoft.attention import attend_to_projections
from onnx2cudnn._importer.lowerings.microsoft.general import DOMAIN, embed_layer_norm, with_bias
from onnx2cudnn._importer.lowerings.onnx.convolution import AutoPad
from onnx2cudnn._importer.lowerings.onnx.pooling import average_pool, global_average_pool
from onnx2cudnn._importer.lowerings.onnx.quantization import (
    dequantize,
    dynamic_quantize,
    matmul_integer,
    per_column,
    per_row,
    quantize,
    quantize_unrounded,
    saturated,
)
from onnx2cudnn._importer.lowerings.onnx.recurrent import Direction, lstm
from onnx2cudnn._importer.lowerings.registry import Floats, Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import require
from onnx2cudnn._util.errors import ModelError

lowers("QuantizeLinear", domain=DOMAIN)(quantize_unrounded)
lowers("DequantizeLinear", domain=DOMAIN)(dequantize)


@lowers("MatMulIntegerToFloat", domain=DOMAIN)
def matmul_integer_to_float(
    b: Tracer,
    x: Value,
    w: Value,
    x_scale: Value,
    w_scale: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    factor = b.mul(b.widen(per_row(b, x_scale)), b.widen(per_column(b, w_scale)))
    total = b.cast(matmul_integer(b, x, w, x_zero, w_zero), factor.dtype)
    return with_bias(b, b.cast(b.mul(total, factor), x_scale.dtype), bias)


@lowers("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_quantize_matmul(
    b: Tracer,
    x: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    codes, scale, zero = dynamic_quantize(b, x)
    return matmul_integer_to_float(b, codes, w, scale, w_scale, zero, w_zero, bias)


def _given(operand: Value | None, name: str) -> Value:
    """For an operand that is required, and follows one that is not."""
    if not operand:
        raise ModelError(f"'{name}' is missing")
    return operand


def _stored(b: Tracer, y: Value, scale: Value | None, zero: Value | None, like: Value) -> Value:
    return quantize(b, y, _given(scale, "y_scale"), zero or b.constant(0, like.dtype))


def _arithmetic(function: str) -> None:
    @lowers(f"QLinear{function.title()}", domain=DOMAIN)
    def lowering(
        b: Tracer,
        x: Value,
        x_scale: Value,
        x_zero: Value | None = None,
        other: Value | None = None,
        other_scale: Value | None = None,
        other_zero: Value | None = None,
        y_scale: Value | None = None,
        y_zero: Value | None = None,
    ) -> Value:
        second = dequantize(b, _given(other, "B"), _given(other_scale, "B_scale"), other_zero)
        y = b.apply(function, dequantize(b, x, x_scale, x_zero), second)
        return _stored(b, y, y_scale, y_zero, x)


_arithmetic("add")
_arithmetic("mul")


@lowers("QLinearSigmoid", domain=DOMAIN)
def quantized_sigmoid(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
) -> Value:
    return _stored(b, b.apply("sigmoid", dequantize(b, x, x_scale, x_zero)), y_scale, y_zero, x)


@lowers("QLinearLeakyRelu", domain=DOMAIN)
def quantized_leaky_relu(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    y = b.apply("leaky_relu", dequantize(b, x, x_scale, x_zero), alpha)
    return _stored(b, y, y_scale, y_zero, x)


@lowers("QLinearSoftmax", domain=DOMAIN)
def quantized_softmax(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    axes = range(x.axis(axis), x.axis(axis) + 1 if opset >= 13 else x.rank)
    y = b.emit(ops.Softmax(tuple(axes)), dequantize(b, x, x_scale, x_zero))
    return _stored(b, y, y_scale, y_zero, x)


@lowers("QLinearGlobalAveragePool", domain=DOMAIN)
def quantized_global_average_pool(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y_scale: Value,
    y_zero: Value,
    *,
    channels_last: Literal[0, 1] = 0,
) -> Value:
    channels = -1 if channels_last else 1
    y = global_average_pool(b, b.move_axis(dequantize(b, x, x_scale, x_zero), channels, 1))
    return _stored(b, b.move_axis(y, 1, channels), y_scale, y_zero, x)


@lowers("QLinearAveragePool", domain=DOMAIN)
def quantized_average_pool(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: Literal[0, 1] = 0,
    count_include_pad: int = 0,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    channels = -1 if channels_last else 1
    y = average_pool(
        b,
        b.move_axis(dequantize(b, x, x_scale, x_zero), channels, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _stored(b, b.move_axis(y, 1, channels), y_scale, y_zero, x)


@lowers("QLinearConcat", domain=DOMAIN)
def quantized_concat(
    b: Tracer, y_scale: Value, y_zero: Value, *operands: Value, axis: int
) -> Value:
    require(operands and len(operands) % 3 == 0, "each tensor needs its scale and zero point")
    triples = (operands[start : start + 3] for start in range(0, len(operands), 3))
    pieces = [quantize(b, dequantize(b, *triple), y_scale, y_zero) for triple in triples]
    return b.concat(pieces, pieces[0].axis(axis))


@lowers("QLinearWhere", domain=DOMAIN)
def quantized_where(
    b: Tracer,
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    other: Value,
    other_scale: Value,
    other_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    choices = dequantize(b, x, x_scale, x_zero), dequantize(b, other, other_scale, other_zero)
    return quantize(b, b.where(condition, *choices), y_scale, y_zero)


@lowers("QGemm", domain=DOMAIN)
def quantized_gemm(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """With no `y_scale`, the result is a float."""
    require(x.rank == w.rank == 2, "A and B must be matrices")
    x, w = (b.move_axis(m, 0, 1) if flip else m for m, flip in ((x, transA), (w, transB)))
    total = matmul_integer(b, x, w, x_zero, w_zero)
    total = b.cast(b.add(total, bias) if bias else total, x_scale.dtype)
    factor = b.mul(b.mul(b.reshape(x_scale, ()), w_scale), alpha)
    if not y_scale:
        return b.mul(total, factor)
    y_zero = _given(y_zero, "y_zero_point")
    return saturated(b, b.mul(total, b.div(factor, y_scale)), y_zero, y_zero.dtype)


@lowers("QAttention", domain=DOMAIN)
def quantized_attention(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: Literal[0, 1] = 0,
    wanted: tuple[bool, ...] = (),
) -> tuple[Value, ...]:
    projected = matmul_integer_to_float(b, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return attend_to_projections(
        b,
        projected,
        mask,
        past,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        wanted=wanted,
    )


@lowers("QEmbedLayerNormalization", domain=DOMAIN)
def quantized_embed_layer_norm(
    b: Tracer,
    tokens: Value,
    segments: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segment_table: Value | None = None,
    gain: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    words_scale: Value | None = None,
    places_scale: Value | None = None,
    segments_scale: Value | None = None,
    gain_scale: Value | None = None,
    shift_scale: Value | None = None,
    words_zero: Value | None = None,
    places_zero: Value | None = None,
    segments_zero: Value | None = None,
    gain_zero: Value | None = None,
    shift_zero: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    quantised = (
        (words, words_scale, words_zero),
        (places, places_scale, places_zero),
        (segment_table, segments_scale, segments_zero),
        (gain, gain_scale, gain_zero),
        (shift, shift_scale, shift_zero),
    )
    words, places, segment_table, gain, shift = (
        x and dequantize(b, x, _given(scale, "a scale"), zero) for x, scale, zero in quantised
    )
    return embed_layer_norm(
        b, tokens, segments, words, places, segment_table, gain, shift, mask, epsilon=epsilon
    )[:2]


@lowers("DynamicQuantizeLSTM", domain=DOMAIN, pins=True)
def dynamic_quantize_lstm(
    b: Tracer,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    w_scale: Value | None = None,
    w_zero: Value | None = None,
    r_scale: Value | None = None,
    r_zero: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    """The activations are not quantised, since the file does not say how they would be."""

    def matrix(codes: Value, scale: Value | None, zero: Value | None) -> Value:
        require(codes.rank == 3, "W and R must have rank 3")
        scale, zero = _given(scale, "a scale"), _given(zero, "a zero point")
        shape = codes.shape[0], 1, scale.size // codes.shape[0]
        steps = b.sub(b.cast(codes, x.dtype), b.cast(b.reshape(zero, shape), x.dtype))
        return b.move_axis(b.mul(steps, b.reshape(scale, shape)), 1, 2)

    return lstm(
        b,
        x,
        matrix(w, w_scale, w_zero),
        matrix(r, r_scale, r_zero),
        bias,
        lengths,
        h,
        c,
        peepholes,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )
