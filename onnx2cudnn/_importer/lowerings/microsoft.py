"""The fused ops that ONNX Runtime's optimiser leaves in published models, attention aside."""

from __future__ import annotations

from typing import Literal

from onnx2cudnn._errors import ModelError
from onnx2cudnn._importer.lowerings.activations import swish
from onnx2cudnn._importer.lowerings.indexing import from_start, gather
from onnx2cudnn._importer.registry import lowers
from onnx2cudnn._importer.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import INT32, INT64

DOMAIN = "com.microsoft"


def with_bias(b: Tracer, x: Value, bias: Value | None) -> Value:
    return b.add(x, bias) if bias else x


@lowers("Gelu", "BiasGelu", domain=DOMAIN)
def bias_gelu(b: Tracer, x: Value, bias: Value | None = None) -> Value:
    return b.apply("gelu", with_bias(b, x, bias))


@lowers("FastGelu", domain=DOMAIN)
def fast_gelu(b: Tracer, x: Value, bias: Value | None = None) -> Value:
    return b.apply("gelu_tanh", with_bias(b, x, bias))


@lowers("QuickGelu", domain=DOMAIN)
def quick_gelu(b: Tracer, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


@lowers("FusedMatMul", domain=DOMAIN)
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
    stash_type: Literal[1] = 1,
) -> tuple[Value, Value]:
    op = ops.Norm(tuple(range(x.axis(axis), x.rank)), epsilon, centred=False)
    y, _, inverse_deviation = _normalized(b, x, scale, None, op)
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
    if not (words and places and scale and shift) or bool(segments) != bool(segment_table):
        raise ModelError("an embedding table, the segment ids, gamma or beta is missing")

    def rows(table: Value, ids: Value) -> Value:
        return gather(b, table, from_start(b, b.cast(ids, INT64), table.shape[0]))

    total = b.add(rows(words, tokens), rows(places, positions or b.positions(tokens.shape, 1)))
    if segments and segment_table:
        total = b.add(total, rows(segment_table, segments))
    kept = b.full(tokens.shape[:1], 0, INT32)
    if mask:
        kept = b.squeeze(b.reduce("sum", b.cast(b.apply("equal", mask, 1), INT32), [1]), 1)
    return _normalized(b, total, scale, shift, ops.Norm((2,), epsilon))[0], kept, total
