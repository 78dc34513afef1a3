"""ONNX Runtime's packing mode, in which a batch is one list of tokens with no padding.

`offsets`, of shape `[batch, length]`, lists the place in the padded batch of each token, and then
the places of the padding. Attention runs on the padded batch.
"""

from __future__ import annotations

import numpy as np

from onnx2cudnn._importer.lowerings.microsoft.attention import (
    multi_head_attention,
    projected_attention,
)
from onnx2cudnn._importer.lowerings.microsoft.general import DOMAIN
from onnx2cudnn._importer.lowerings.onnx.indexing import gather, scatter_nd
from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import INT32, require
from onnx2cudnn._util.errors import InputError, ModelError


def _places(b: Tracer, offsets: Value, tokens: int) -> Value:
    return b.slice(b.reshape(offsets, (offsets.size,)), 0, range(tokens))


def _packed(b: Tracer, x: Value, offsets: Value, tokens: int) -> Value:
    return gather(b, b.flatten(x, 2), _places(b, offsets, tokens))


def _lengths(b: Tracer, ends: Value) -> Value:
    return b.sub(b.slice(ends, 0, range(1, ends.size)), b.slice(ends, 0, range(ends.size - 1)))


@lowers("RemovePadding", domain=DOMAIN, pins=True)
def remove_padding(b: Tracer, x: Value, lengths: Ints) -> tuple[Value, Value, Value, Value]:
    batch, longest, _ = x.shape
    require(len(lengths) == batch, "there must be one length for each sample")
    if not all(0 <= length <= longest for length in lengths):
        raise InputError(f"lengths {list(lengths)} are out of range for {longest} tokens")
    limits.check_table(batch, longest)
    padding = np.arange(longest) >= np.reshape(lengths, (batch, 1))
    offsets = b.constant(np.argsort(padding, None, "stable").reshape(padding.shape), INT32)
    ends, most = np.cumsum([0, *lengths]), [max(lengths, default=0)]
    tokens = _packed(b, x, offsets, sum(lengths))
    return tokens, offsets, b.constant(ends, INT32), b.constant(most, INT32)


@lowers("RestorePadding", domain=DOMAIN, pins=True)
def restore_padding(b: Tracer, x: Value, offsets: Value) -> Value:
    zeros = b.full((offsets.size, *x.shape[1:]), 0, x.dtype)
    padded = scatter_nd(b, zeros, b.unsqueeze(_places(b, offsets, x.shape[0]), 1), x)
    return b.reshape(padded, offsets.shape + x.shape[1:])


@lowers("PackedAttention", domain=DOMAIN, pins=True)
def packed_attention(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value,
    offsets: Value,
    ends: Value,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints | None = None,
    scale: float = 0.0,
) -> Value:
    y, *_ = projected_attention(
        b,
        restore_padding(b, x, offsets),
        w,
        bias,
        _lengths(b, ends),
        attention_bias=attention_bias,
        num_heads=num_heads,
        qkv_hidden_sizes=qkv_hidden_sizes,
        scale=scale,
    )
    return _packed(b, y, offsets, x.shape[0])


@lowers("PackedMultiHeadAttention", domain=DOMAIN, pins=True)
def packed_multi_head_attention(
    b: Tracer,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    offsets: Value | None = None,
    ends: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
) -> Value:
    if not (offsets and ends):
        raise ModelError("token_offset or cumulative_sequence_length is missing")
    y, *_ = multi_head_attention(
        b,
        restore_padding(b, q, offsets),
        k and restore_padding(b, k, offsets),
        v and restore_padding(b, v, offsets),
        bias,
        _lengths(b, ends),
        attention_bias,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
    )
    return _packed(b, y, offsets, q.shape[0])
