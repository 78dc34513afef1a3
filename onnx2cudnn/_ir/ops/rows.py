"""Primitives that work on whole rows: all the elements along some axes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnx2cudnn._ir.dims import all_equal
from onnx2cudnn._ir.ops.base import Op
from onnx2cudnn._ir.ops.pointwise import FUNCTIONS
from onnx2cudnn._ir.types import (
    BOOL,
    FLOATS,
    Array,
    Shape,
    TensorType,
    broadcast,
    compute_dtype,
    extremes,
    require,
)

Reduction = Literal["sum", "mean", "prod", "min", "max"]


@dataclass(frozen=True)
class RowOp(Op):
    axes: Shape

    def infer(self, x: TensorType) -> TensorType | list[TensorType]:
        require(x.dtype in FLOATS, f"{self.name} is not defined on {x.dtype}")
        return x

    def length(self, shape: Shape) -> int:
        """Of a row."""
        return math.prod(shape[axis] for axis in self.axes)

    def reduced(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))


@dataclass(frozen=True)
class Reduce(RowOp):
    """The reduced axes stay, with size 1."""

    kind = "reduce"
    function: Reduction

    @property
    def name(self) -> str:
        return f"reduce_{self.function}"

    def infer(self, x: TensorType) -> TensorType:
        require(self.function != "mean" or x.dtype != BOOL, f"{self.name} is not defined on bool")
        return TensorType(x.dtype, self.reduced(x.shape))

    def evaluate(self, x: Array) -> Any:
        lowest, highest = extremes(x.dtype)
        if self.function == "max":
            return x.max(self.axes, keepdims=True, initial=lowest)
        if self.function == "min":
            return x.min(self.axes, keepdims=True, initial=highest)
        if self.function == "prod":
            return x.prod(self.axes, x.dtype, keepdims=True)
        # NumPy adds strided rows one element at a time, which is too coarse in float32.
        total = x.sum(self.axes, np.float64 if x.dtype in FLOATS else x.dtype, keepdims=True)
        if self.function == "sum":
            return total
        count = self.length(x.shape)
        return FUNCTIONS["div"](total, np.asarray(count).astype(total.dtype))


@dataclass(frozen=True)
class RowMax(RowOp):
    """Replaces each element with its row's maximum, so that an epilogue can compare the two."""

    kind = "reduce"

    @property
    def name(self) -> str:
        return "row_max"

    def evaluate(self, x: Array) -> Any:
        return np.broadcast_to(Reduce(self.axes, "max").evaluate(x), x.shape)


@dataclass(frozen=True)
class Softmax(RowOp):
    kind = "softmax"

    def evaluate(self, x: Array) -> Any:
        return softmax(x, self.axes)


def softmax(x: Array, axes: Shape) -> Any:
    weights = np.exp(x - x.max(axes, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axes, keepdims=True)


@dataclass(frozen=True)
class Norm(RowOp):
    """Gives each row a mean square of 1 and, if `centred`, a mean of 0. Scale and bias follow."""

    kind = "norm"
    epsilon: float
    centred: bool = True

    @property
    def name(self) -> str:
        return "layernorm" if self.centred else "rmsnorm"

    def evaluate(self, x: Array) -> Any:
        mean = Reduce(self.axes, "mean").evaluate
        if self.centred:
            x = x - mean(x).astype(x.dtype)
        return x / np.sqrt(mean(x * x) + self.epsilon).astype(x.dtype)


@dataclass(frozen=True)
class NormWithStatistics(RowOp):
    """A centred norm, scaled and shifted, that also gives each row's mean and inverse deviation."""

    kind = "norm"
    epsilon: float
    over_batch: bool

    @property
    def name(self) -> str:
        return "batchnorm" if self.over_batch else "layernorm"

    def infer(self, x: TensorType, *affine: TensorType) -> list[TensorType]:
        require(x.dtype in FLOATS, f"{self.name} is not defined on {x.dtype}")
        require(
            all_equal(broadcast(x.shape, *(p.shape for p in affine)), x.shape),
            f"scale or bias is larger than {x}",
        )
        statistic = TensorType(compute_dtype(x.dtype), self.reduced(x.shape))
        return [x, statistic, statistic]

    def evaluate(self, x: Array, scale: Array, bias: Array) -> list[Array]:
        average = Reduce(self.axes, "mean").evaluate
        mean = average(x)
        factor = 1 / np.sqrt(average((x - mean) ** 2) + self.epsilon)
        return [(x - mean) * factor * scale + bias, mean, factor]
