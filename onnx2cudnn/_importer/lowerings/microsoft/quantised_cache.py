"""KV caches that hold codes of 8 or 4 bits, with a fixed scale for the tensor or each channel."""

from __future__ import annotations

from typing import Literal, TypeAlias

from onnx2cudnn._importer.lowerings.microsoft.codes import packed_codes, unpacked_codes
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT8S, FLOAT32, INT8, UINT8, require

QuantType: TypeAlias = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]

_NIBBLE_ZERO = 8


class CacheCodec:
    """Converts `[batch, heads, tokens, width]` to and from what `cache` holds.

    A cache of uint8 has two codes in each byte. With no quantisation, nothing is converted.
    """

    def __init__(
        self, b: Builder, kind: QuantType, scale: Value | None, cache: Value | None, new: Value
    ) -> None:
        self._b, self._float, self._code = b, new.dtype, (cache or new).dtype
        is_coded = self._code in (INT8, UINT8, *FLOAT8S)
        fits = is_coded == bool(scale) == (kind != "NONE")
        require(fits, f"a cache of {self._code} does not suit its scale and quant_type {kind!r}")
        shape = () if kind == "PER_TENSOR" else (new.shape[1], 1, new.shape[3])
        self._scale = scale and b.reshape(b.cast(scale, FLOAT32), shape)

    @property
    def bits(self) -> int:
        return 0 if not self._scale else 4 if self._code == UINT8 else 8

    def encode(self, x: Value) -> Value:
        if not self._scale:
            return x
        b = self._b
        codes = b.emit(ops.Quantize(INT8 if self.bits == 4 else self._code), x, self._scale)
        if self.bits == 8:
            return codes
        shifted = b.add(b.clamp(codes, -_NIBBLE_ZERO, _NIBBLE_ZERO - 1), _NIBBLE_ZERO)
        return packed_codes(b, b.cast(shifted, UINT8), 4)

    def decode(self, codes: Value) -> Value:
        if not self._scale:
            return codes
        b = self._b
        if self.bits == 8:
            return b.emit(ops.Dequantize(self._float), codes, self._scale)
        zero = b.constant(_NIBBLE_ZERO, FLOAT32)
        return b.emit(ops.Dequantize(self._float), unpacked_codes(b, codes, 4), self._scale, zero)
