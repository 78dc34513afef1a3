"""Attention of packed tokens over a KV cache in pages, which a block table maps to sequences."""

from __future__ import annotations

from typing import Literal

from onnx2cudnn._importer.lowerings.microsoft.decoder import (
    projections,
    rms_normalised,
    within_reach,
)
from onnx2cudnn._importer.lowerings.microsoft.general import DOMAIN
from onnx2cudnn._importer.lowerings.microsoft.quantised_cache import CacheCodec, QuantType
from onnx2cudnn._importer.lowerings.microsoft.rotary import rotated
from onnx2cudnn._importer.lowerings.onnx.attention import attend, join_heads, masked
from onnx2cudnn._importer.lowerings.onnx.indexing import from_start, gather, scatter
from onnx2cudnn._importer.lowerings.registry import Dims, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.dims import all_equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import INT64, require
from onnx2cudnn._util.errors import ModelError


class _Sequences:
    """Where each of `count` packed tokens belongs, if no sequence brings more than `longest`."""

    def __init__(self, b: Tracer, bounds: Value, past: Value, count: int, longest: int) -> None:
        batch, tokens = past.size, b.positions((count,), 0)
        fits = past.rank == 1 and all_equal(bounds.shape, (batch + 1,))
        require(fits, f"cumulative lengths of {bounds.type} do not suit past ones of {past.type}")
        bounds, past = from_start(b, b.cast(bounds, INT64), count + 1), b.cast(past, INT64)
        starts, ends = (b.narrow(bounds, 0, first, batch) for first in (0, 1))
        ended = b.cast(b.apply("less_equal", ends, b.unsqueeze(tokens, 1)), INT64)
        self.owners = from_start(b, b.squeeze(b.reduce("sum", ended, [1]), 1), batch)
        offsets = from_start(b, b.sub(tokens, gather(b, starts, self.owners)), longest)
        self.positions = b.add(gather(b, past, self.owners), offsets)
        self.lengths = b.along(b.add(past, b.sub(ends, starts)), 0, 4)
        # Attention sees the queries as a batch of `longest` for each sequence.
        columns = b.positions((1, longest), 1)
        self.padded = b.apply("min", b.add(b.unsqueeze(starts, 1), columns), count - 1)
        self.packed = b.add(b.mul(self.owners, longest), offsets)
        self.places = b.add(b.along(past, 0, 4), b.along(columns, 2, 4))


def _written(b: Tracer, cache: Value, new: Value, slots: Value) -> Value:
    """`cache`, with each token in its slot. A slot of -1 takes none."""
    rows, new = b.flatten(cache, 2), b.flatten(b.move_axis(new, 1, 2), 2)
    count = rows.shape[0]
    nobody, slots = b.full((count + 1,), -1, INT64), from_start(b, b.add(slots, 1), count + 1)
    tokens = b.narrow(scatter(b, nobody, slots, b.positions(slots.shape, 0), 0), 0, 1, count)
    is_old = b.apply("less", b.unsqueeze(tokens, 1), 0)
    return b.reshape(b.where(is_old, rows, gather(b, new, tokens)), cache.shape)


@lowers("PagedAttention", domain=DOMAIN)
def paged_attention(
    b: Tracer,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    key_cache: Value | None = None,
    value_cache: Value | None = None,
    cumulative_lengths: Value | None = None,
    past_lengths: Value | None = None,
    block_table: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    slot_mapping: Value | None = None,
    head_sink: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    attention_metadata: Dims = (0,),
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: Literal[0, 1] = 0,
    is_causal: Literal[0, 1] = 1,
    k_cache_dtype: Literal["", "int4"] = "",
    k_quant_type: QuantType = "NONE",
    kv_cache_layout: Literal["SEPARATE"] = "SEPARATE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    rotary_interleaved: Literal[0, 1] = 0,
    rotary_offset: Literal[0] = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    v_cache_dtype: Literal["", "int4"] = "",
    v_head_size: Literal[0] = 0,
    v_quant_type: QuantType = "NONE",
) -> tuple[Value, Value, Value]:
    """The metadata's first number bounds each sequence's new tokens, unless it is 0."""
    if not (key_cache and value_cache and cumulative_lengths and past_lengths and block_table):
        raise ModelError("it needs both caches, both lengths and a block table")
    fits = q.rank == block_table.rank == 2 and key_cache.rank == value_cache.rank == 4
    require(fits, "it takes packed tokens, and caches of [pages, tokens, heads, width]")
    count, (pages, page_size, *_) = q.shape[0], key_cache.shape
    k, v = (x and b.unsqueeze(x, 0) for x in (k, v))
    q, k, v = projections(b, b.unsqueeze(q, 0), k, v, num_heads, kv_num_heads)
    longest = min(attention_metadata[0], count) if attention_metadata[0] > 0 else count
    sequences = _Sequences(b, cumulative_lengths, past_lengths, count, longest)
    batch, keys = block_table.shape[0], block_table.shape[1] * page_size
    positions = from_start(b, sequences.positions, keys)

    q = rms_normalised(b, q, q_norm_weight, qk_norm_epsilon)
    k = rms_normalised(b, k, k_norm_weight, qk_norm_epsilon)
    if do_rotary:
        turns = b.unsqueeze(positions, 0), cos, sin, rotary_interleaved
        q, k = rotated(b, q, *turns), rotated(b, k, *turns)

    table = b.unsqueeze(b.cast(block_table, INT64), 2)
    is_mapped = b.apply("and", b.apply("less", -1, table), b.apply("less", table, pages))
    slots = b.add(b.mul(table, page_size), b.positions((1, 1, page_size), 2))
    slots = b.reshape(b.where(is_mapped, slots, -1), (batch, keys))
    if slot_mapping:
        targets = b.cast(slot_mapping, INT64)
    else:
        at = b.add(b.mul(sequences.owners, keys), positions)
        targets = gather(b, b.reshape(slots, (slots.size,)), at)
    key = b.positions((1, 1, 1, keys), 3)
    is_held = b.apply("less", -1, b.reshape(slots, (batch, 1, 1, keys)))
    is_held = b.apply("and", is_held, b.apply("less", key, sequences.lengths))

    def cached(cache: Value, new: Value, codec: CacheCodec, dtype: str) -> tuple[Value, Value]:
        require((codec.bits == 4) == bool(dtype), f"a cache of {cache.dtype} cannot hold {dtype!r}")
        present = _written(b, cache, codec.encode(new), targets)
        rows = gather(b, b.reshape(present, (pages * page_size, *cache.shape[2:])), slots)
        rows = codec.decode(b.move_axis(rows, 1, 2))
        return present, b.where(b.move_axis(is_held, 3, 2), rows, 0)

    key_codec = CacheCodec(b, k_quant_type, k_scale, key_cache, k)
    key_cache, k = cached(key_cache, k, key_codec, k_cache_dtype)
    value_codec = CacheCodec(b, v_quant_type, v_scale, value_cache, v)
    value_cache, v = cached(value_cache, v, value_codec, v_cache_dtype)
    reach = within_reach(b, key, sequences.places, is_causal, local_window_size)
    mask = masked(b, [is_held, *reach])
    q = b.move_axis(gather(b, b.move_axis(b.squeeze(q, 0), 0, 1), sequences.padded), 1, 2)
    sinks = head_sink and b.along(head_sink, 1, 4)
    y, _ = attend(b, q, k, v, mask, scale or None, softcap, sinks)
    return gather(b, b.flatten(join_heads(b, y), 2), sequences.packed), key_cache, value_cache
