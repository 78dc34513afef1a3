"""Attention and rotary embedding. Attention is spelled out, and a pass fuses it where it can."""

from __future__ import annotations

import functools
import math
from typing import Literal

from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import all_equal, equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, require
from onnx2cudnn._util.errors import ModelError

_WIDEST_WINDOW = 1 << 62  # so that its edges do not overflow


def split_heads(b: Tracer, x: Value, count: int | None) -> Value:
    """`[batch, length, heads * width]` as `[batch, heads, length, width]`."""
    if x.rank != 3 or not count or x.shape[2] % count:
        raise ModelError(f"{x.type} cannot be split into {count} heads")
    return b.transpose(b.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def _as_heads(b: Tracer, x: Value, count: int | None) -> Value:
    return x if x.rank == 4 else split_heads(b, x, count)


def join_heads(b: Tracer, x: Value) -> Value:
    batch, heads, length, width = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))


def repeat_heads(b: Tracer, x: Value, heads: int) -> Value:
    batch, shared, *rest = x.shape
    require(heads % shared == 0, f"{heads} query heads cannot share {shared} key heads")
    return b.reshape(
        b.expand(b.unsqueeze(x, 2), (batch, shared, heads // shared, *rest)), (batch, heads, *rest)
    )


def biased(b: Tracer, scores: Value, bias: Value | None) -> Value:
    if not bias:
        return scores
    total = b.add(scores, b.cast(bias, scores.dtype))
    fits = all_equal(total.shape, scores.shape)
    require(fits, f"a mask of {bias.type} is larger than {scores.type}")
    return total


def _bias(b: Tracer, mask: Value | None, visible: list[Value], keys: int) -> Value | None:
    """What is added to the scores, in float32 or wider."""
    bias = None
    if mask is not None:
        mask = mask if mask.rank else b.expand(mask, (keys,))
        zeros, boolean = (0,) * mask.rank, mask.dtype == BOOL
        mask = b.pad(
            mask, zeros, (*zeros[1:], max(0, keys - mask.shape[-1])), 0 if boolean else -math.inf
        )
        if boolean:
            visible = [*visible, mask]
        else:
            bias = b.widen(mask) if mask.dtype in FLOATS else b.cast(mask, FLOAT32)
    return masked(b, visible, bias) if visible else bias


def masked(b: Tracer, visible: list[Value], bias: Value | None = None) -> Value:
    """An additive mask: `bias` or 0 where all the conditions hold, and -inf elsewhere."""
    seen = functools.reduce(functools.partial(b.apply, "and"), visible)
    return b.where(seen, bias or b.constant(0, FLOAT32), -math.inf)


def attend(
    b: Tracer,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    scale: float | None,
    cap: float,
    sinks: Value | None = None,
    in_float64: bool = False,
) -> tuple[Value, tuple[Value, ...]]:
    """The result, and the scores as they are scaled, capped, masked and made into weights.

    A query that sees no key gives zeros. A sink is one more score, whose value is zero.
    """
    heads, count = q.shape[1], k.shape[2]
    keys = b.move_axis(repeat_heads(b, k, heads), 2, 3)
    raw = b.mul(b.widen(b.matmul(q, keys)), q.shape[3] ** -0.5 if scale is None else scale)
    capped = b.mul(b.apply("tanh", b.div(raw, cap)), cap) if cap else raw
    logits = scores = biased(b, capped, bias)
    if sinks:
        logits = b.concat([scores, b.expand(b.cast(sinks, scores.dtype), (*q.shape[:3], 1))], 3)
    weights = b.emit(ops.Softmax((3,)), b.cast(logits, FLOAT64) if in_float64 else logits)
    if sinks:
        weights = b.narrow(weights, 3, 0, count)
    elif bias:
        weights = b.where(b.apply("equal", b.reduce("max", bias, [-1]), -math.inf), 0, weights)
    y = b.matmul(b.cast(weights, v.dtype), repeat_heads(b, v, heads))
    return b.cast(y, q.dtype), (raw, capped, scores, weights)


@lowers("Attention", since=24)
def attention(
    b: Tracer,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1, 10, 11, 16] = 1,
) -> tuple[Value, ...]:
    """The softmax is never narrower than float32, whatever `softmax_precision` allows."""
    joined, dtype = q.rank == 3, q.dtype
    q, k, v = _as_heads(b, q, q_num_heads), *(_as_heads(b, x, kv_num_heads) for x in (k, v))
    require((past_key is None) == (past_value is None), "past keys and values go together")
    offset: Value = b.constant(0, INT64)
    if past_key and past_value:
        offset = b.literal(past_key.shape[2], INT64)
        k, v = b.concat([past_key, k], 2), b.concat([past_value, v], 2)
    shape = (*q.shape[:3], k.shape[2])

    key, visible = b.positions(shape, 3), []
    if lengths:
        lengths = b.along(lengths, 0, 4)
        visible.append(b.apply("less", key, lengths))
        offset = b.sub(lengths, shape[2])
    place = b.add(b.positions(shape, 2), offset)
    if is_causal or right_window_size >= 0:
        last = place if is_causal else b.add(place, min(right_window_size, _WIDEST_WINDOW))
        visible.append(b.apply("less_equal", key, last))
    if left_window_size >= 0:
        first = b.sub(place, min(left_window_size, _WIDEST_WINDOW))
        visible.append(b.apply("less_equal", first, key))
    bias = _bias(b, mask, visible, shape[3])
    y, stages = attend(b, q, k, v, bias, scale, softcap, in_float64=softmax_precision == 11)
    shown = b.cast(stages[qk_matmul_output_mode], dtype)
    return join_heads(b, y) if joined else y, k, v, shown


@lowers("Attention", since=23)
def attention_with_broadcast_mask(
    b: Tracer,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1, 10, 11, 16] = 1,
) -> tuple[Value, ...]:
    """A mask of one column serves every key. From opset 24 it hides all but the first."""
    keys = sum(_as_heads(b, x, kv_num_heads).shape[2] for x in (k, past_key) if x)
    if mask and mask.rank and mask.shape[-1] < keys and equal(mask.shape[-1], 1):
        mask = b.expand(mask, (*mask.shape[:-1], keys))
    return attention(
        b,
        *(q, k, v, mask, past_key, past_value),
        is_causal=is_causal,
        kv_num_heads=kv_num_heads,
        q_num_heads=q_num_heads,
        qk_matmul_output_mode=qk_matmul_output_mode,
        scale=scale,
        softcap=softcap,
        softmax_precision=softmax_precision,
    )


@lowers("RotaryEmbedding", since=23)
def rotary_embedding(
    b: Tracer,
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _as_heads(b, x, num_heads)
    turned = rotary_embedding_dim or heads.shape[3]
    part, rest = b.split(heads, 3, [turned, heads.shape[3] - turned])
    if position_ids:
        cos, sin = (b.emit(ops.Gather(0), table, position_ids) for table in (cos, sin))
    cos, sin = (b.unsqueeze(table, 1) for table in (cos, sin))
    fits = all(equal(2 * table.shape[-1], turned) for table in (cos, sin))
    require(fits, f"the caches must have one column for each pair of {turned} channels")
    y = b.concat([b.rotary_embedding(part, cos, sin, bool(interleaved)), rest], 3)
    return join_heads(b, y) if x.rank == 3 else y
