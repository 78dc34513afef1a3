"""The ops that ONNX Runtime's model builder writes for a decoder's attention."""

from __future__ import annotations

import functools
import math
from typing import Literal

from onnx2cudnn._compile.importer.lowerings.attention import (
    attention,
    join_heads,
    rotary_embedding,
    split_heads,
)
from onnx2cudnn._compile.importer.lowerings.indexing import from_start
from onnx2cudnn._compile.importer.lowerings.microsoft import DOMAIN
from onnx2cudnn._compile.importer.registry import Scalar, lowers
from onnx2cudnn._compile.importer.tracer import Tracer
from onnx2cudnn._errors import InputError, ModelError, UnsupportedError
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import scalar
from onnx2cudnn._ir.dims import all_equal, equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT32, INT64, require, with_axis


def _rotated(
    b: Tracer, x: Value, positions: Value, cos: Value, sin: Value, interleaved: int
) -> Value:
    """`x` is in heads. The tables' width says how many of its channels turn."""
    require(cos.rank == 2 and cos.shape == sin.shape, "the caches must be matrices of one shape")
    positions, turned = from_start(b, positions, cos.shape[0]), 2 * cos.shape[1]
    return rotary_embedding(
        b, x, cos, sin, positions, interleaved=interleaved, rotary_embedding_dim=turned
    )


@lowers("RotaryEmbedding", domain=DOMAIN)
def cached_rotary_embedding(
    b: Tracer,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: Literal[0, 1] = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    if scale != 1:
        raise UnsupportedError(f"scale={scale} is not supported")
    if rotary_embedding_dim:
        cos, sin = (b.narrow(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    heads = x
    if x.rank != 4:
        heads = split_heads(b, x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    if positions.rank < 2:  # that of the first token
        positions = b.add(b.reshape(positions, (1, 1)), b.positions((1, heads.shape[2]), 1))
    y = _rotated(b, heads, positions, cos, sin, interleaved)
    return y if x.rank == 4 else join_heads(b, y)


def _cached(b: Tracer, past: Value | None, new: Value, start: Value, length: int) -> Value:
    """`length` rows: each sample's past up to its `start`, then its new rows, then zeros."""
    if not past or not past.size:
        if scalar(start) == 0:
            return b.pad(new, (0,) * 4, (0, 0, length - new.shape[2], 0))
        past = b.full(with_axis(new.shape, 2, length), 0, new.dtype)
    fits = past.rank == 4 and all_equal(*(with_axis(x.shape, 2, 0) for x in (past, new)))
    require(fits, f"a cache of {past.type} cannot take {new.type}")
    return b.emit(ops.Append(2, length), past, new, start)


def _checked_start(b: Tracer, start: Value, last: int) -> Value:
    """One that is out of range is an error, and writes at the end, where no earlier row is lost."""
    return b.where(b.apply("equal", from_start(b, start, last + 1), start), start, last)


def _rms_normalised(b: Tracer, x: Value, weight: Value | None, epsilon: float) -> Value:
    return b.mul(b.emit(ops.Norm((3,), epsilon, centred=False), x), weight) if weight else x


@lowers("GroupQueryAttention", domain=DOMAIN)
def group_query_attention(
    b: Tracer,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Scalar | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[0, 1] = 1,
    do_rotary: Literal[0, 1] = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: Literal[0, 1] = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Value, Value, Value]:
    """The cache grows to the total length, unless it is a buffer that is longer already."""
    if not (seqlens_k and total_sequence_length):
        raise ModelError("it needs seqlens_k and total_sequence_length")
    if k_scale or v_scale:
        raise UnsupportedError("a quantised cache is not supported")
    if k and v:
        q, k, v = split_heads(b, q, num_heads), *(split_heads(b, x, kv_num_heads) for x in (k, v))
    else:
        counts = num_heads, kv_num_heads, kv_num_heads
        q, k, v = b.split(split_heads(b, q, sum(counts)), 1, counts)
    (batch, _, count, _), total = q.shape, total_sequence_length.value
    require(equal(k.shape[2], count), "each query must bring one key")
    if total < count:
        raise InputError(f"total_sequence_length {total} is out of range for {count} new tokens")
    past_length = past_key.shape[2] if past_key else 0
    length = total if equal(total, past_length + count) else max(total, past_length)
    lengths = b.reshape(b.add(b.cast(seqlens_k, INT64), 1), (batch, 1, 1, 1))
    if query_seqlens:
        start = b.sub(lengths, b.reshape(b.cast(query_seqlens, INT64), lengths.shape))
        start = _checked_start(b, start, length - count)
    elif count < total:
        start = _checked_start(b, b.sub(lengths, count), total - count)
    else:  # a prompt, which may be padded at its end
        start = b.constant([[[[0]]]], INT64)
    places = b.add(start, b.positions(q.shape, 2))

    q = _rms_normalised(b, q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = _rms_normalised(b, k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if not (cos and sin):
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        positions = position_ids or b.squeeze(places, 1, 3)
        q, k = (_rotated(b, x, positions, cos, sin, rotary_interleaved) for x in (q, k))
    present = _cached(b, past_key, k, start, length), _cached(b, past_value, v, start, length)
    k, v = (b.narrow(x, 2, 0, total) for x in present)

    key = b.positions((1, 1, 1, total), 3)
    visible = [b.apply("less", key, lengths)]
    if causal:
        visible.append(b.apply("less_equal", key, places))
    if local_window_size >= 0:
        visible.append(b.apply("less", b.sub(places, local_window_size), key))
    bias = b.constant(0, FLOAT32)
    given = b.cast(b.narrow(attention_bias, 3, 0, total), FLOAT32) if attention_bias else bias
    mask = b.where(functools.reduce(functools.partial(b.apply, "and"), visible), given, -math.inf)
    if head_sink or smooth_softmax == 1:
        # A sink is one more key, whose score is its bias and whose value is zero.
        sink = b.along(b.cast(head_sink, FLOAT32), 1, 4) if head_sink else bias
        rows = batch, num_heads, count
        mask = b.concat([b.expand(mask, (*rows, total)), b.expand(sink, (*rows, 1))], 3)
        k, v = (b.pad(x, (0,) * 4, (0, 0, 1, 0)) for x in (k, v))
    y, *_ = attention(b, q, k, v, mask, scale=scale or None, softcap=softcap)
    return join_heads(b, y), *present
