"""The fused layers that ONNX Runtime's optimisers leave in transformers, attention aside."""

from __future__ import annotations

from typing import Literal

from onnx2cudnn._importer.lowerings.onnx.activations import swish
from onnx2cudnn._importer.lowerings.onnx.indexing import from_start, gather, gather_nd
from onnx2cudnn._importer.lowerings.onnx.normalization import StashType, stashed
from onnx2cudnn._importer.lowerings.onnx.sampling import grid_sample
from onnx2cudnn._importer.lowerings.onnx.shapes import triangle
from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import INT32, INT64
from onnx2cudnn._util.errors import ModelError

DOMAIN = "com.microsoft"

# These began here, and have since become standard.
lowers("GatherND", domain=DOMAIN)(gather_nd)
lowers("GridSample", domain=DOMAIN)(grid_sample)
lowers("Trilu", domain=DOMAIN)(triangle)


def with_bias(b: Tracer, x: Value, bias: Value | None) -> Value:
    return b.add(x, bias) if bias else x


@lowers("Gelu", "BiasGelu", domain=DOMAIN)
def bias_gelu(b: Tracer, x: Value, bias: Value | None = None) -> Value:
    return b.apply("gelu", with_bias(b, x, bias))


@lowers("FastGelu", domain=DOMAIN)
def fast_gelu(b: Tracer, x: Value, bias: Value | None = None) -> Value:
    return b.apply("gelu_tanh", with_bias(b, x, bias))


@lowers("GemmFastGelu", domain=DOMAIN)
def matmul_fast_gelu(b: Tracer, x: Value, w: Value, bias: Value | None = None) -> Value:
    return fast_gelu(b, b.matmul(x, w), bias)


@lowers("BiasSoftmax", domain=DOMAIN)
def bias_softmax(
    b: Tracer, x: Value, bias: Value, *, is_inner_broadcast: int, axis: int = 1
) -> Value:
    """Each row of `bias` serves neighbouring rows of `x`, or else all of them repeat in turn."""
    rows, width = b.flatten(x, x.axis(axis)).shape
    if not x.size:
        return x
    count = bias.size // width
    if is_inner_broadcast:
        grouped, bias = (
            b.reshape(x, (count, rows // count, width)),
            b.reshape(bias, (count, 1, width)),
        )
    else:
        grouped, bias = b.reshape(x, (rows // count, count, width)), b.reshape(bias, (count, width))
    return b.reshape(b.emit(ops.Softmax((2,)), b.add(grouped, bias)), x.shape)


@lowers("QuickGelu", domain=DOMAIN)
def quick_gelu(b: Tracer, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


@lowers("SwiGLU", domain=DOMAIN)
def swiglu(
    b: Tracer,
    gate: Value,
    up: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
    round_activation: int = 0,
) -> Value:
    """Without `up`, the last axis of `gate` holds both, the gate first."""
    if up is None:
        gate, up = b.split(gate, gate.rank - 1, [gate.shape[-1] // 2] * 2)
    dtype = gate.dtype
    if not round_activation:
        gate, up = b.widen(gate), b.widen(up)
    if limit > 0:
        gate, up = b.apply("min", gate, limit), b.clamp(up, -limit, limit)
    linear = b.add(up, activation_beta) if activation_beta else up
    return b.cast(b.mul(swish(b, gate, alpha=activation_alpha), linear), dtype)


@lowers("FusedMatMul", "TransposeMatMul", domain=DOMAIN)
def fused_matmul(
    b: Tracer,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def oriented(m: Value, rows_first: int, transposed: int) -> Value:
        m = b.move_axis(m, 0, -2) if rows_first else m
        return b.move_axis(m, -1, -2) if transposed and m.rank > 1 else m

    return b.mul(
        b.matmul(oriented(x, transBatchA, transA), oriented(y, transBatchB, transB)), alpha
    )


def _normalized(
    b: Tracer, x: Value, scale: Value, bias: Value | None, op: ops.Norm
) -> tuple[Value, Value, Value]:
    """The result, mean and inverse deviation. The last two cost nothing unless they are read."""
    y = with_bias(b, b.mul(b.cast(b.emit(op, x), scale.dtype), scale), bias)
    wide = b.widen(x)
    mean = (
        b.reduce("mean", wide, op.axes)
        if op.centred
        else b.full(op.reduced(x.shape), 0, wide.dtype)
    )
    deviation = b.sub(wide, mean)
    variance = b.reduce("mean", b.mul(deviation, deviation), op.axes)
    return y, mean, b.div(1, b.apply("sqrt", b.add(variance, op.epsilon)))


@lowers("SimplifiedLayerNormalization")
def simplified_layer_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> tuple[Value, Value]:
    op = ops.Norm(tuple(range(x.axis(axis), x.rank)), epsilon, centred=False)
    y, _, inverse_deviation = _normalized(b, stashed(b, x, stash_type), scale, None, op)
    return y, inverse_deviation


@lowers("SkipLayerNormalization", domain=DOMAIN)
def skip_layer_norm(
    b: Tracer,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = b.add(with_bias(b, x, bias), skip)
    return *_normalized(b, total, scale, shift, ops.Norm((x.rank - 1,), epsilon)), total


@lowers("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_rms_norm(
    b: Tracer,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total, op = b.add(with_bias(b, x, bias), skip), ops.Norm((x.rank - 1,), epsilon, centred=False)
    return *_normalized(b, total, scale, None, op), total


@lowers("EmbedLayerNormalization", domain=DOMAIN)
def embed_layer_norm(
    b: Tracer,
    tokens: Value,
    segments: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segment_table: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Value, Value, Value]:
    """The second output is the number of tokens that `mask` keeps in each sample."""
    if not (words and places and scale and shift) or (segments and not segment_table):
        raise ModelError("an embedding table, gamma or beta is missing")

    def rows(table: Value, ids: Value) -> Value:
        return gather(b, table, from_start(b, b.cast(ids, INT64), table.shape[0]))

    total = b.add(rows(words, tokens), rows(places, positions or b.positions(tokens.shape, 1)))
    if segments and segment_table:
        total = b.add(total, rows(segment_table, segments))
    kept = b.full(tokens.shape[:1], 0, INT32)
    if mask:
        kept = b.squeeze(b.reduce("sum", b.cast(b.apply("equal", mask, 1), INT32), [1]), 1)
    return _normalized(b, total, scale, shift, ops.Norm((2,), epsilon))[0], kept, total
