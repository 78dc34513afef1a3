"""Codes of a few bits in bytes: in rows, or as CUTLASS's mixed-precision GEMM loads them."""

from __future__ import annotations

import math

from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import UINT8, require

_TILE = 64  # codes along a row


def unpacked_codes(b: Builder, x: Value, bits: int, high_first: bool = False) -> Value:
    """The codes in the bytes of the last axis."""
    require(x.dtype == UINT8 and x.rank, f"{x.type} does not hold packed codes")
    shifts = b.constant(range(0, 8, bits)[:: -1 if high_first else 1], UINT8)
    codes = b.apply("and", b.apply("shift_right", b.unsqueeze(x, x.rank), shifts), 2**bits - 1)
    return b.reshape(codes, (*x.shape[:-1], x.shape[-1] * shifts.size))


def packed_codes(b: Builder, codes: Value, bits: int) -> Value:
    """The inverse of `unpacked_codes`."""
    shape = (*codes.shape[:-1], codes.shape[-1] * bits // 8)
    fields = b.reshape(codes, (*shape, 8 // bits))
    packed = b.select(fields, codes.rank, 0)
    for field in range(1, 8 // bits):
        shifted = b.apply("shift_left", b.select(fields, codes.rank, field), field * bits)
        packed = b.apply("or", packed, shifted)
    return packed


def in_rows(b: Builder, packed: Value, bits: int, interleaved: bool = True) -> Value:
    """`packed` has the shape of the result: matrices whose rows hold a product's terms.

    A run of 128 bits holds a word for each of four threads. A word holds the first codes of that
    thread's pairs, and then the second ones. Except on Hopper, a few rows are also `interleaved`
    tile by tile.
    """
    pairs, terms = 16 // bits, packed.shape[-1] * 8 // bits
    together, tile = (pairs, _TILE) if interleaved else (1, 8 * pairs)
    fits = packed.shape[-2] % together == 0 and terms % tile == 0
    require(fits, f"{packed.type} does not hold whole tiles of prepacked weights")
    groups = math.prod(packed.shape[:-1]) // together
    stored = groups, terms // tile, together, tile // (8 * pairs), 4, 2, pairs
    codes = b.transpose(b.reshape(unpacked_codes(b, packed, bits), stored), (0, 2, 1, 3, 6, 4, 5))
    return packed_codes(b, b.reshape(codes, (*packed.shape[:-1], terms)), bits)
