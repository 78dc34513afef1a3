"""Primitives between floats and the codes that stand for them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx2cudnn._ir.ops.base import Op
from onnx2cudnn._ir.ops.pointwise import Elementwise
from onnx2cudnn._ir.types import (
    FLOAT32,
    SMALL_FLOATS,
    UINT8,
    Array,
    DType,
    TensorType,
    broadcast,
    extremes,
    with_axis,
)


@dataclass(frozen=True)
class Quantize(Elementwise):
    """`x / scale`, rounded, plus any zero point, and saturated. Both of those are float32.

    With `multiplies`, the second operand is the scale's reciprocal.
    """

    dtype: DType
    multiplies: bool = False

    @property
    def name(self) -> str:
        return "quantize"

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, broadcast(*(x.shape for x in inputs)))

    def evaluate(self, x: Array, scale: Array, zero: Any = 0) -> Any:
        steps, (low, high) = x * scale if self.multiplies else x / scale, extremes(self.dtype)
        if self.dtype in SMALL_FLOATS:
            return np.clip(np.where(zero, steps + zero, steps), low, high).astype(self.dtype)
        return np.fmin(np.fmax(np.rint(steps) + zero, low), high).astype(np.int32)


@dataclass(frozen=True)
class Dequantize(Elementwise):
    """The codes, less any zero point, times the scale. Both of those are float32."""

    dtype: DType

    @property
    def name(self) -> str:
        return "dequantize"

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, broadcast(*(x.shape for x in inputs)))

    def evaluate(self, codes: Array, scale: Array, zero: Any = 0) -> Any:
        return (codes.astype(FLOAT32) - zero) * scale


@dataclass(frozen=True)
class DynamicQuantize(Op):
    """Codes of uint8 that span a tensor's range and zero, their scale and their zero point."""

    kind = "dynamic_quantize"

    def infer(self, x: TensorType) -> list[TensorType]:
        return [TensorType(UINT8, x.shape), TensorType(FLOAT32, ()), TensorType(UINT8, ())]

    def evaluate(self, x: Array) -> list[Array]:
        low, high = x.min(initial=0), x.max(initial=0)
        scale = np.asarray(1 if low == high else (high - low) / np.float32(255), FLOAT32)
        zero = Quantize(UINT8).evaluate(np.asarray(-low), scale)
        return [Quantize(UINT8).evaluate(x, scale, zero.astype(FLOAT32)), scale, zero]


@dataclass(frozen=True)
class Unpack(Op):
    """Weights of a few `bits`, lowest first in each byte, with a scale for each `block` of a row.

    The operands are the bytes, the scales, and the blocks' zero points unless all are `zero`. With
    `rows`, it gives only that many along the first axis, from `start` on.
    """

    kind = "unpack"
    is_folded = False  # so that they stay packed on the device
    dtype: DType
    bits: int
    block: int
    zero: int = 0
    start: int = 0
    rows: int | None = None

    def part(self, start: int, rows: int) -> Unpack:
        return dataclasses.replace(self, start=start, rows=rows)

    def infer(self, packed: TensorType, *_: TensorType) -> TensorType:
        shape = (*packed.shape[:-1], packed.shape[-1] * 8 // self.bits)
        return TensorType(self.dtype, with_axis(shape, 0, self.rows) if self.rows else shape)

    def evaluate(self, *inputs: Array) -> Any:
        taken = slice(self.start, self.rows and self.start + self.rows)
        packed, scales, *zeros = (x[taken] for x in inputs)
        codes = packed[..., None] >> np.arange(0, 8, self.bits, dtype=UINT8) & 2**self.bits - 1
        blocks = codes.reshape(*scales.shape, self.block).astype(FLOAT32)
        blocks -= zeros[0][..., None] if zeros else self.zero
        blocks *= scales[..., None]
        return blocks.reshape(*scales.shape[:-1], scales.shape[-1] * self.block)
