"""ONNX Runtime's attention ops, spelled out in the form that the attention pass fuses."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from onnx2cudnn._importer.lowerings.microsoft.general import DOMAIN, with_bias
from onnx2cudnn._importer.lowerings.onnx.attention import (
    biased,
    join_heads,
    rotary_embedding,
    split_heads,
)
from onnx2cudnn._importer.lowerings.onnx.indexing import from_start, gather, gather_elements
from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits, ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import require
from onnx2cudnn._util.errors import InputError, ModelError, UnsupportedError

_ROTARY_BASE = 10000.0


def _visible(b: Tracer, mask: Value, batch: int, queries: int, keys: int) -> Value:
    """Which keys a padding mask keeps, to broadcast to `[batch, heads, queries, keys]`."""
    if mask.shape in ((batch,), (2 * batch,), (3 * batch + 2,)):
        # All three begin with where each sample ends. The second goes on to where each starts, and
        # the third to where each lies in memory, which the shapes tell already.
        key = b.positions((1, 1, 1, keys), 3, mask.dtype)
        visible = b.apply("less", key, b.along(b.slice(mask, 0, range(batch)), 0, 4))
        if mask.size != 2 * batch:
            return visible
        starts = b.along(b.slice(mask, 0, range(batch, 2 * batch)), 0, 4)
        return b.apply("and", visible, b.apply("less_equal", starts, key))
    if mask.rank == 4 and mask.shape[2] == mask.shape[3] >= keys:  # for the longest sequence
        mask = b.slice(b.slice(mask, 2, range(keys - queries, keys)), 3, range(keys))
        return b.apply("less", 0, mask)
    require(mask.rank in (2, 3), f"a mask of {mask.type} does not suit a batch of {batch}")
    shape = (mask.shape[0], 1, queries if mask.rank == 3 else 1, mask.shape[-1])
    return b.apply("less", 0, b.reshape(mask, shape))


def _attend(
    b: Tracer,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    scale: float,
    causal: int,
    hidden_score: float,
) -> tuple[Value, Value]:
    """The result, and the scores."""
    (batch, _, queries, width), keys = q.shape, k.shape[2]
    if mask and batch:
        padding = b.where(
            _visible(b, mask, batch, queries, keys), b.constant(0, q.dtype), hidden_score
        )
        bias = with_bias(b, padding, bias)
    if causal and queries > 1:
        latest = b.add(b.positions((queries, keys), 0), keys - queries)
        ahead = b.apply("less", latest, b.positions((queries, keys), 1))
        bias = b.where(ahead, -math.inf, bias or b.constant(0, q.dtype))
    scores = biased(b, b.mul(b.matmul(q, b.move_axis(k, 3, 2)), scale or width**-0.5), bias)
    return join_heads(b, b.matmul(b.emit(ops.Softmax((3,)), scores), v)), scores


def _appended(b: Tracer, past: Value, new: Value, filled: int | None) -> tuple[Value, Value]:
    """All keys or values so far, and the cache to hand on.

    Where `filled` is given, `past` is a buffer that keeps its length, and only so much is in use.
    """
    if filled is None:
        every = b.concat([past, new], 2)
        return every, every
    room, total = past.shape[2], filled + new.shape[2]
    if filled < 0 or total > room:
        raise InputError(f"past_sequence_length {filled} is out of range for a cache of {room}")
    every = b.concat([b.slice(past, 2, range(filled)), new], 2)
    return every, b.concat([every, b.slice(past, 2, range(total, room))], 2)


def _from_beams(b: Tracer, x: Value, beams: Value, filled: int) -> Value:
    """`beams[sample, beam, token]` is the beam of that sample which holds each past token."""
    width = beams.shape[1]
    beams = from_start(b, b.slice(beams, 2, range(filled)), width)
    rows = b.add(beams, b.mul(b.positions(beams.shape, 0, beams.dtype), width))
    past, new = b.split(x, 2, (filled, x.shape[2] - filled))
    rows = b.expand(b.reshape(rows, (x.shape[0], 1, filled, 1)), past.shape)
    return b.concat([gather_elements(b, past, rows), new], 2)


def _rotated(b: Tracer, x: Value, first_position: int, turned: int) -> Value:
    """GPT-NeoX's rotary embedding, over the first `turned` channels of each head."""
    limits.check_table(x.shape[2], turned)
    frequencies = _ROTARY_BASE ** -(np.arange(0, turned, 2) / turned)
    angles = np.outer(first_position + np.arange(x.shape[2]), frequencies)[None]
    cos, sin = b.constant(np.cos(angles), x.dtype), b.constant(np.sin(angles), x.dtype)
    return rotary_embedding(b, x, cos, sin, rotary_embedding_dim=turned)


@lowers("Attention", domain=DOMAIN)
def projected_attention(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: int | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0, 1] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0, 1] = 0,
    qkv_hidden_sizes: Ints | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: Literal[0, 1] = 0,
    wanted: tuple[bool, ...] = (),
) -> tuple[Value, ...]:
    filled = past_sequence_length if past_present_share_buffer else None
    if past_present_share_buffer and (past is None or filled is None):
        raise ModelError("past_present_share_buffer needs past and past_sequence_length")
    return attend_to_projections(
        b,
        with_bias(b, b.matmul(x, w), bias),
        mask,
        past,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        wanted=wanted,
        attention_bias=attention_bias,
        filled=filled,
        sizes=qkv_hidden_sizes,
        turned=rotary_embedding_dim if do_rotary else None,
    )


def attend_to_projections(
    b: Tracer,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    *,
    num_heads: int,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
    wanted: tuple[bool, ...],
    attention_bias: Value | None = None,
    filled: int | None = None,
    sizes: Ints | None = None,
    turned: int | None = None,
) -> tuple[Value, ...]:
    """`turned` is the channels that a rotary embedding turns, where 0 means all."""
    sizes = sizes or (projected.shape[-1] // 3,) * 3
    q, k, v = (split_heads(b, part, num_heads) for part in b.split(projected, 2, sizes))
    if turned is not None:
        seen = filled if filled is not None else past.shape[3] if past else 0
        q, k = (_rotated(b, heads, seen, turned or q.shape[3]) for heads in (q, k))
    present_key, present_value = k, v
    if past:
        k, present_key = _appended(b, b.select(past, 0, 0), k, filled)
        v, present_value = _appended(b, b.select(past, 0, 1), v, filled)
    if mask and mask.shape[1:] == (1,):  # a mask that would broadcast over the keys hides none
        mask = None
    y, _ = _attend(b, q, k, v, mask, attention_bias, scale, unidirectional, mask_filter_value)
    return (y, b.stack([present_key, present_value], 0)) if any(wanted[1:]) else (y,)


@lowers("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    b: Tracer,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: int | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: Literal[0, 1] = 0,
) -> tuple[Value, Value, Value, Value]:
    def unpacked(x: Value, count: int) -> list[Value]:
        require(x.rank == 5 and x.shape[3] == count, f"{x.type} does not pack {count} tensors")
        shape = (*x.shape[:2], x.shape[2] * x.shape[4])
        return [b.reshape(b.select(x, 3, i), shape) for i in range(count)]

    parts = unpacked(q, 3) if k is None else [q, *unpacked(k, 2)] if v is None else [q, k, v]
    hidden = parts[0].shape[2]
    biases = b.split(bias, 0, (hidden, hidden, bias.size - 2 * hidden)) if bias else [None] * 3
    # Keys and values that come already cut into heads have had their bias added.
    q, k, v = (
        x if x.rank == 4 else split_heads(b, with_bias(b, x, shift), num_heads)
        for x, shift in zip(parts, biases, strict=True)
    )
    require(bool(past_key) == bool(past_value), "past keys and values must come together")
    if unidirectional and 1 < q.shape[2] != k.shape[2]:
        raise UnsupportedError("its causal mask is not defined unless each query brings a key")
    present_key, present_value = k, v
    if past_key and past_value:
        k, present_key = _appended(b, past_key, k, past_sequence_length)
        v, present_value = _appended(b, past_value, v, past_sequence_length)
        if beams and beams.shape[1] > 1:
            if past_sequence_length is None:
                raise ModelError("cache_indirection needs past_sequence_length")
            k, v = (_from_beams(b, x, beams, past_sequence_length) for x in (k, v))
    y, scores = _attend(b, q, k, v, mask, attention_bias, scale, unidirectional, mask_filter_value)
    return y, present_key, present_value, scores


@lowers("RelativePositionBias", domain=DOMAIN)
def relative_position_bias(
    b: Tracer,
    table: Value,
    query_length: int,
    key_length: int,
    *,
    max_distance: int,
    is_bidirectional: int = 0,
) -> Value:
    """T5's bias: a bucket for each small distance, then buckets that widen logarithmically.

    `table` has the shape `[buckets, heads]`, but holds its numbers one head after another.
    """
    buckets, heads = table.shape
    each_way = buckets // 2 if is_bidirectional else buckets
    exact = each_way // 2
    require(0 < exact < max_distance, f"{buckets} buckets do not suit max_distance {max_distance}")
    limits.check_table(query_length, key_length)
    ahead = np.arange(key_length) - np.arange(query_length)[:, None]
    distance = np.abs(ahead)
    # In float32, as the model was trained: it decides the distances that fall on a boundary.
    ratio = np.maximum(distance, exact).astype(np.float32) / exact
    widened = np.log(ratio) / np.float32(math.log(max_distance / exact)) * (each_way - exact)
    far = np.minimum(exact + widened.astype(np.int64), each_way - 1)
    bucket = np.where(distance < exact, distance, far)
    if is_bidirectional:
        bucket = np.where(ahead > 0, bucket + each_way, bucket)
    return gather(b, b.reshape(table, (1, heads, buckets)), b.constant(bucket), axis=2)
