"""Codes of a few bits in bytes: in rows, or as CUTLASS's mixed-precision GEMM loads them."""

from __future__ import annotations

from dataclasses import dataclass

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import UINT8, Array, TensorType, require
from onnx2cudnn._util.errors import UnsupportedError

_TILE = 64  # codes along a row
_RUNS_AT_ONCE = 1 << 13  # which stay in the cache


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
    """Undoes prepacking. `packed` has the result's shape, whose rows hold a product's terms."""
    if not isinstance(packed, Constant) or bits < 4:
        raise UnsupportedError("prepacked weights must be constants of 4 or 8 bits")
    return b.emit(_Unshuffle(bits, interleaved), packed)


@dataclass(frozen=True)
class _Unshuffle(ops.Op):
    """Only a weight's recipe, so it has no kernel. Primitives take several times as long.

    A run of 128 bits holds a word for each of four threads. A word holds the first codes of that
    thread's pairs, and then the second ones. Except on Hopper, a few rows are also `interleaved`
    tile by tile.
    """

    kind = "unshuffle"
    bits: int
    interleaved: bool

    @property
    def _tile(self) -> tuple[int, int]:
        """Its rows, and the bytes of each."""
        return (16 // self.bits, _TILE * self.bits // 8) if self.interleaved else (1, 16)

    def infer(self, packed: TensorType) -> TensorType:
        fits = not any(n % size for n, size in zip(packed.shape[-2:], self._tile, strict=True))
        require(fits and packed.dtype == UINT8, f"{packed} does not hold whole prepacked tiles")
        return packed

    def evaluate(self, packed: Array) -> Array:
        bits, (rows, width) = self.bits, self._tile
        tiles = packed.reshape(-1, packed.shape[-1] // width, rows, width).swapaxes(1, 2)
        result = tiles.copy()
        runs = result.reshape(-1, 16)
        for start in range(0, len(runs), _RUNS_AT_ONCE):
            part = runs[start : start + _RUNS_AT_ONCE]
            words = part.view("<u4").copy()
            pairs = part.view(f"<u{bits // 4}").reshape(len(part), -1, 4)
            for pair in range(16 // bits):
                both = words >> bits * pair & (2**bits - 1) * 0x10001
                pairs[:, pair] = both | both >> 16 - bits
        return result.reshape(packed.shape)
