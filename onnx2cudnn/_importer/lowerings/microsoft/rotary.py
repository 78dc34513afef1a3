"""Rotary embedding from tables of each position's cosines and sines."""

from __future__ import annotations

from typing import Literal

import numpy as np

from onnx2cudnn._importer.lowerings.microsoft.general import DOMAIN
from onnx2cudnn._importer.lowerings.onnx.attention import join_heads, rotary_embedding, split_heads
from onnx2cudnn._importer.lowerings.onnx.indexing import from_start, gather_elements
from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import require
from onnx2cudnn._util.errors import ModelError, UnsupportedError


def rotated(
    b: Tracer, x: Value, positions: Value, cos: Value | None, sin: Value | None, interleaved: int
) -> Value:
    """`x` is in heads. The tables' width says how many of its channels turn."""
    if not (cos and sin):
        raise ModelError("do_rotary needs cos_cache and sin_cache")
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
    y = rotated(b, heads, positions, cos, sin, interleaved)
    return y if x.rank == 4 else join_heads(b, y)


@lowers("MRotaryEmbedding", domain=DOMAIN)
def multimodal_rotary_embedding(
    b: Tracer,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Ints,
    interleaved: Literal[0, 1] = 0,
    is_packed_batching: Literal[0] = 0,
    mrope_layout: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a time, a row and a column. Each pair of channels turns by one of the three."""
    pairs = rotary_embedding_dim // 2 or cos.shape[-1]
    fits = len(mrope_section) == 3 and min(mrope_section) >= 0 and sum(mrope_section) == pairs
    require(fits, f"mrope_section must divide {pairs} pairs of channels in three")
    require(positions.rank == 3 and positions.shape[0] == 3, "it takes three positions a token")
    axes = np.repeat(range(3), mrope_section)
    if mrope_layout:
        turn, axes = np.divmod(range(pairs), 3)
        axes = np.where(turn < np.take(mrope_section, axes), axes, 0)
    rows = b.take(b.move_axis(from_start(b, positions, cos.shape[0]), 0, 2), 2, axes)
    cos, sin = (
        b.mul(b.reshape(gather_elements(b, table, b.flatten(rows, 2)), rows.shape), scale)
        for table in (cos, sin)
    )
    heads = x if x.rank == 4 else split_heads(b, x, num_heads or x.shape[-1] // (2 * pairs))
    y = rotary_embedding(
        b, heads, cos, sin, interleaved=interleaved, rotary_embedding_dim=2 * pairs
    )
    return y if x.rank == 4 else join_heads(b, y)
