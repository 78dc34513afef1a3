"""Primitives whose results depend on the order of the elements along an axis."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnx2cudnn._ir.ops.base import Op
from onnx2cudnn._ir.ops.pointwise import FUNCTIONS, Pointwise
from onnx2cudnn._ir.types import INT64, Array, Shape, TensorType, with_axis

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
class Top(Op):
    """The first `count` positions that `ArgSort` would give, for elements of at most 32 bits."""

    MOST = 1024

    kind = "top"
    axis: int
    descending: bool
    count: int

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT64, with_axis(x.shape, self.axis, self.count))

    def evaluate(self, x: Array) -> Any:
        return ArgSort(self.axis, self.descending).evaluate(x).take(range(self.count), self.axis)


@dataclass(frozen=True)
class Suppress(Op):
    """Chooses among boxes `[images, count, 4]` by scores `[images, classes, count]`.

    For each image and class it keeps, best first, up to `most` boxes whose intersection over union
    with every box kept so far is at most `threshold`. A third operand is a score that they must
    pass. A row of the result is how many were kept, their positions, and then -1.
    """

    kind = "suppress"
    threshold: float
    most: int
    centred: bool  # whether a box is its centre and its sides, and not two corners

    def infer(self, boxes: TensorType, scores: TensorType, *_: TensorType) -> TensorType:
        return TensorType(INT64, (*scores.shape[:2], 1 + self.most))

    def evaluate(self, boxes: Array, scores: Array, least: Array | None = None) -> Array:
        one, other = boxes[..., :2], boxes[..., 2:]
        if self.centred:
            one, other = one - other / 2, one + other / 2
        low, high = np.minimum(one, other), np.maximum(one, other)
        result = np.full((*scores.shape[:2], 1 + self.most), -1)
        for image, category in np.ndindex(scores.shape[:2]):
            own = scores[image, category]
            order = ArgSort(0, descending=True).evaluate(own)
            order = order if least is None else order[own[order] > least]
            kept = self._greedy(low[image], high[image], order)
            result[image, category, : 1 + len(kept)] = len(kept), *kept
        return result

    def _greedy(self, low: Array, high: Array, left: Array) -> list[int]:
        areas, kept = (high - low).prod(1), list[int]()
        while left.size and len(kept) < self.most:
            best, left = left[0], left[1:]
            kept.append(best)
            sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
            shared = sides.clip(0).prod(1)
            left = left[~(shared / (areas[left] + areas[best] - shared) > self.threshold)]
        return kept


@dataclass(frozen=True)
class ListKept(Op):
    """The image, class and position of each of the `count` boxes in a result of `Suppress`."""

    kind = "list_kept"
    count: int

    @property
    def sizes(self) -> Shape:
        return (self.count,)

    def with_sizes(self, change: Callable[[int], int]) -> Op:
        return ListKept(change(self.count))

    def infer(self, kept: TensorType) -> TensorType:
        return TensorType(INT64, (self.count, 3))

    def evaluate(self, kept: Array) -> Array:
        images, classes, slots = np.nonzero(np.arange(kept.shape[2] - 1) < kept[..., :1])
        listed = np.stack([images, classes, kept[images, classes, slots + 1]], 1)
        return np.resize(listed, (self.count, 3))
