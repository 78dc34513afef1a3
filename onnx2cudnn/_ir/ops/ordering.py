"""Primitives whose results depend on the order of the elements along an axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnx2cudnn._ir.ops.base import Op
from onnx2cudnn._ir.ops.pointwise import FUNCTIONS, Pointwise
from onnx2cudnn._ir.types import INT64, Array, TensorType

Accumulation = Literal["add", "mul", "logaddexp"]


@dataclass(frozen=True)
class Cumulative(Op):
    """Combines each element with all those before it along `axis`, one after another."""

    kind = "cumulative"
    axis: int
    function: Accumulation

    def infer(self, x: TensorType) -> TensorType:
        return Pointwise(self.function).infer(x, x)

    def evaluate(self, x: Array) -> Any:
        ufunc: Any = FUNCTIONS[self.function]
        return ufunc.accumulate(x, self.axis, x.dtype)


@dataclass(frozen=True)
class ArgSort(Op):
    """The positions that sort `axis`. Equal elements keep their order, and NaN is the largest."""

    kind = "sort"
    axis: int
    descending: bool = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT64, x.shape)

    def evaluate(self, x: Array) -> Any:
        if not self.descending:
            return np.argsort(x, self.axis, "stable")
        backwards = np.argsort(np.flip(x, self.axis), self.axis, "stable")
        return x.shape[self.axis] - 1 - np.flip(backwards, self.axis)


@dataclass(frozen=True)
class Suppress(Op):
    """Says which boxes to keep, from corners `[rows, boxes, 4]` and candidates `[rows, boxes]`.

    A box is its two low coordinates, then its two high ones. Each row keeps, in order, up to `most`
    candidates whose intersection over union with every box kept so far is at most `threshold`.
    """

    kind = "suppress"
    threshold: float
    most: int

    def infer(self, corners: TensorType, candidates: TensorType) -> TensorType:
        return candidates

    def evaluate(self, corners: Array, candidates: Array) -> Array:
        kept = np.zeros(candidates.shape, bool)
        for boxes, left, row in zip(corners, candidates.copy(), kept, strict=True):
            low, high = boxes[:, :2], boxes[:, 2:]
            areas = (high - low).prod(1)
            for _ in range(self.most):
                if not left.any():
                    break
                i = left.argmax()
                row[i], left[i] = True, False
                shared = (np.minimum(high, high[i]) - np.maximum(low, low[i])).clip(0).prod(1)
                left &= ~(shared / (areas + areas[i] - shared) > self.threshold)
        return kept
