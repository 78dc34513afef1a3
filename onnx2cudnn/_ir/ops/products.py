"""Matrix products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnx2cudnn._ir.dims import all_equal, equal
from onnx2cudnn._ir.ops.base import Op, common_dtype, sum_dtype, summable
from onnx2cudnn._ir.ops.rows import softmax
from onnx2cudnn._ir.types import INT32, Array, TensorType
from onnx2cudnn._util.errors import ModelError


@dataclass(frozen=True)
class MatMul(Op):
    """`[..., M, K]` by either one matrix `[K, N]`, or by `[..., K, N]` with the same batch axes."""

    kind = "matmul"

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        same_batch = len(b.shape) == 2 or all_equal(a.shape[:-2], b.shape[:-2])
        if not (same_batch and equal(a.shape[-1], b.shape[-2])):
            raise ModelError(f"{a} and {b} cannot be multiplied")
        return TensorType(sum_dtype(a, b), (*a.shape[:-1], b.shape[-1]))

    def evaluate(self, a: Array, b: Array) -> Any:
        a, b = summable(a), summable(b)
        return np.tensordot(a, b, 1) if b.ndim == 2 else a @ b


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(scale * q @ k.T + mask) @ v` on `[batch, heads, length, width]`.

    Consecutive query heads may share a key and value head. The mask is optional, float32, and
    broadcasts to the scores. With `causal`, query `i` sees only keys up to `i`.

    The mask holds no infinity: `HIDDEN` marks a key with no weight. `empty_rows` says what a query
    gives when all its keys are hidden, and is None where that cannot happen. The mask's `KeySpans`
    may follow it.
    """

    HIDDEN = -(2.0**120)

    kind = "attention"
    scale: float
    causal: bool = False
    empty_rows: Literal["zero"] | None = None

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *_: TensorType) -> TensorType:
        return TensorType(common_dtype(q, k, v), (*q.shape[:3], v.shape[3]))

    def evaluate(
        self, q: Array, k: Array, v: Array, mask: Array | None = None, spans: Array | None = None
    ) -> Any:
        k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        scores = q @ k.swapaxes(2, 3) * self.scale
        if mask is not None and spans is not None:
            key = np.arange(k.shape[2])
            scores = np.where(key < spans[..., :1], scores, scores + mask)
            scores = np.where(key < spans[..., 1:], scores, -np.inf)
        elif mask is not None:
            scores = scores + mask
        if self.causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=np.bool_), scores, -np.inf)
        weights = softmax(scores, (3,))
        if self.empty_rows and mask is not None:
            empty = (mask == self.HIDDEN).all(3, keepdims=True)
            weights = np.where(empty, np.float32(0), weights)
        return weights @ v


@dataclass(frozen=True)
class KeySpans(Op):
    """For each row of attention's mask: how many zeros it starts with, and how many keys count.

    Those after the last that has any weight do not. In a row where none has, all of them count.
    """

    WEIGHTLESS = -(2.0**90)

    kind = "key_spans"

    def infer(self, mask: TensorType) -> TensorType:
        return TensorType(INT32, (*mask.shape[:3], 2))

    def evaluate(self, mask: Array) -> Array:
        keys, biased = mask.shape[3], mask != 0
        plain = np.where(biased.any(3), biased.argmax(3), keys)
        return np.stack([plain, keys - (mask[..., ::-1] <= self.WEIGHTLESS).argmin(3)], 3)
