"""ONNX Runtime's attention ops, spelled out in the form that the attention pass fuses."""

from __future__ import annotations

import math
from typing import Literal

from onnx2cudnn._errors import UnsupportedError
from onnx2cudnn._importer.lowerings.attention import biased, join_heads, split_heads
from onnx2cudnn._importer.lowerings.microsoft import DOMAIN, with_bias
from onnx2cudnn._importer.registry import Ints, lowers
from onnx2cudnn._importer.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import require


def _visible(b: Tracer, mask: Value, batch: int, queries: int, keys: int) -> Value:
    """Which keys a padding mask keeps, to broadcast to `[batch, heads, queries, keys]`."""
    if mask.shape in ((batch,), (2 * batch,)):  # where each sample ends, then where it starts
        key = b.positions((1, 1, 1, keys), 3, mask.dtype)
        ends, *starts = (b.along(x, 0, 4) for x in b.split(mask, 0, [batch] * (mask.size // batch)))
        visible = b.apply("less", key, ends)
        return b.apply("and", visible, b.apply("less_equal", starts[0], key)) if starts else visible
    if mask.rank not in (2, 3):
        raise UnsupportedError(f"a mask of {mask.type} is not supported")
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
) -> Value:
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
    scores = b.mul(b.matmul(q, b.move_axis(k, 3, 2)), scale or width**-0.5)
    y = b.matmul(b.emit(ops.Softmax((3,)), biased(b, scores, bias)), v)
    return join_heads(b, y)


@lowers("Attention", domain=DOMAIN)
def packed_attention(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
    wanted: tuple[bool, ...],
) -> tuple[Value, ...]:
    projected = with_bias(b, b.matmul(x, w), bias)
    sizes = qkv_hidden_sizes or (w.shape[1] // 3,) * 3
    q, k, v = (split_heads(b, part, num_heads) for part in b.split(projected, 2, sizes))
    if past:
        k, v = (b.concat([b.select(past, 0, i), new], 2) for i, new in enumerate((k, v)))
    y = _attend(b, q, k, v, mask, attention_bias, scale, unidirectional, mask_filter_value)
    return (y, b.stack([k, v], 0)) if any(wanted[1:]) else (y,)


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
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value]:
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
    if past_key and past_value:
        k, v = b.concat([past_key, k], 2), b.concat([past_value, v], 2)
    return _attend(b, q, k, v, mask, attention_bias, scale, unidirectional, mask_filter_value), k, v
