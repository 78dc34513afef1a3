"""Primitives that only change how memory is addressed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx2cudnn._ir.dims import all_equal, equal
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.ops.base import Op
from onnx2cudnn._ir.types import Array, DType, Shape, TensorType, broadcast
from onnx2cudnn._util.errors import ModelError


@dataclass(frozen=True)
class View(Op):
    def relayout(self, layout: Layout, shape: Shape) -> Layout | None:
        """The result's layout, from the input's. None where the input must be copied first."""
        raise NotImplementedError

    def run(self, inputs: Sequence[Array], dtypes: Sequence[DType]) -> list[Array]:
        return [np.asarray(self.evaluate(*inputs))]


@dataclass(frozen=True)
class Reshape(View):
    kind = "reshape"
    shape: Shape

    @property
    def sizes(self) -> Shape:
        return self.shape

    def with_sizes(self, change: Callable[[int], int]) -> Op:
        return Reshape(tuple(map(change, self.shape)))

    def infer(self, x: TensorType) -> TensorType:
        if any(n < 0 for n in self.shape) or not equal(math.prod(self.shape), x.size):
            raise ModelError(f"{x} cannot be reshaped to {list(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def relayout(self, layout: Layout, shape: Shape) -> Layout | None:
        return layout.reshaped(shape, self.shape)


@dataclass(frozen=True)
class Transpose(View):
    kind = "transpose"
    permutation: Shape

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.permutation) != list(range(len(x.shape))):
            raise ModelError(f"{list(self.permutation)} is not a permutation of the axes of {x}")
        return TensorType(x.dtype, self.permute(x.shape))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.permutation)

    def relayout(self, layout: Layout, shape: Shape) -> Layout:
        return layout._replace(strides=self.permute(layout.strides))

    def permute(self, items: Shape) -> Shape:
        return tuple(items[axis] for axis in self.permutation)


@dataclass(frozen=True)
class Slice(View):
    """Takes `shape[i]` elements of each axis `i`, from `starts[i]` on and `steps[i]` apart."""

    kind = "slice"
    starts: Shape
    steps: Shape
    shape: Shape

    @property
    def sizes(self) -> Shape:
        return self.starts + self.shape

    def with_sizes(self, change: Callable[[int], int]) -> Op:
        return Slice(tuple(map(change, self.starts)), self.steps, tuple(map(change, self.shape)))

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        runs = tuple(slice(a, None, b) for a, b in zip(self.starts, self.steps, strict=True))
        return x[runs][tuple(map(slice, self.shape))]

    def relayout(self, layout: Layout, shape: Shape) -> Layout:
        skipped = sum(a * b for a, b in zip(self.starts, layout.strides, strict=True))
        strides = tuple(
            stride * step if size != 1 else 0
            for stride, step, size in zip(layout.strides, self.steps, self.shape, strict=True)
        )
        return Layout(layout.dtype, strides, layout.offset + skipped)


@dataclass(frozen=True)
class Expand(View):
    kind = "expand"
    shape: Shape

    @property
    def sizes(self) -> Shape:
        return self.shape

    def infer(self, x: TensorType) -> TensorType:
        fits = all_equal(broadcast(x.shape, self.shape), self.shape)
        if not fits or any(n < 0 for n in self.shape):
            raise ModelError(f"{x} does not broadcast to {list(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def relayout(self, layout: Layout, shape: Shape) -> Layout:
        return layout.broadcast(len(self.shape))
