"""Primitives that move elements in ways that strides cannot express."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from onnx2cudnn._ir.dims import all_equal
from onnx2cudnn._ir.ops.base import Op, common_dtype
from onnx2cudnn._ir.ops.pointwise import FUNCTIONS, checked_index
from onnx2cudnn._ir.types import (
    INTEGERS,
    Array,
    DType,
    Shape,
    TensorType,
    require,
    widened,
    with_axis,
)
from onnx2cudnn._util.errors import ModelError

Combination = Literal["none", "add", "mul", "min", "max"]


@dataclass(frozen=True)
class Concat(Op):
    kind = "concat"
    axis: int

    def infer(self, *inputs: TensorType) -> TensorType:
        first, *others = ((len(x.shape), *with_axis(x.shape, self.axis, 0)) for x in inputs)
        if not all(all_equal(first, other) for other in others):
            raise ModelError(f"{', '.join(map(str, inputs))} do not join along axis {self.axis}")
        total = sum(x.shape[self.axis] for x in inputs)
        return TensorType(common_dtype(*inputs), with_axis(inputs[0].shape, self.axis, total))

    def evaluate(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Join(Op):
    """A concatenation whose pieces are stored where they belong in it, so that it takes no step."""

    kind = "join"
    axis: int

    def infer(self, *inputs: TensorType) -> TensorType:
        return Concat(self.axis).infer(*inputs)

    def evaluate(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds the first operand with the second, a scalar."""

    kind = "pad"
    before: Shape
    after: Shape

    @property
    def sizes(self) -> Shape:
        return self.before + self.after

    def with_sizes(self, change: Callable[[int], int]) -> Op:
        return Pad(tuple(map(change, self.before)), tuple(map(change, self.after)))

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        sizes = zip(self.before, x.shape, self.after, strict=True)
        return TensorType(common_dtype(x, fill), tuple(map(sum, sizes)))

    def evaluate(self, x: Array, fill: Array) -> Array:
        return np.pad(x, list(zip(self.before, self.after, strict=True)), constant_values=fill)


@dataclass(frozen=True)
class Gather(Op):
    """Replaces `axis` with the axes of the indices.

    An index out of range is an error, unless it `fills`: then it gives zeros.
    """

    kind = "gather"
    axis: int
    fills: bool = field(default=False, repr=False)  # compiled models' keys hold the repr

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require(indices.dtype in INTEGERS, "indices must be integers")
        return TensorType(x.dtype, x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :])

    def evaluate(self, x: Array, indices: Array) -> Array:
        indices, size = indices.astype(np.int64), x.shape[self.axis]
        if not self.fills:
            return x.take(checked_index(indices, size), self.axis)
        inside, before = (indices >= -size) & (indices < size), (slice(None),) * self.axis
        y = np.zeros(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :], x.dtype)
        y[*before, inside] = x.take(indices[inside], self.axis)
        return y

    def run(self, inputs: Sequence[Array], dtypes: Sequence[DType]) -> list[Array]:
        """Widens only what it takes, since the table may be far larger."""
        taken = np.asarray(self.evaluate(*inputs))
        return [widened(taken).astype(dtypes[0], copy=False)]


@dataclass(frozen=True)
class GatherElements(Op):
    """Reads each element from its own position, but for `axis`, which its index gives."""

    kind = "gather"
    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        check_element_indices(x, indices, self.axis)
        return TensorType(x.dtype, indices.shape)

    def evaluate(self, x: Array, indices: Array) -> Array:
        return x[element_positions(x, indices, self.axis)]


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of the data, with each update combined into the element that `GatherElements` reads.

    Updates that meet at one element arrive in no set order.
    """

    kind = "scatter"
    axis: int
    function: Combination = "none"

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        check_element_indices(x, indices, self.axis)
        require(all_equal(indices.shape, updates.shape), f"{indices} and {updates} differ in shape")
        return TensorType(common_dtype(x, updates), x.shape)

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        y, positions = x.copy(), element_positions(x, indices, self.axis)
        if self.function == "none":
            y[positions] = updates
        else:
            ufunc: Any = FUNCTIONS[self.function]
            ufunc.at(y, positions, updates)
        return y


@dataclass(frozen=True)
class BitCast(Op):
    """The bits of each `source` element, as a `dtype`."""

    kind = "bitcast"
    source: DType
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.itemsize == self.dtype.itemsize, f"{x} and {self.dtype} differ in width")
        return TensorType(self.dtype, x.shape)

    def run(self, inputs: Sequence[Array], dtypes: Sequence[DType]) -> list[Array]:
        return [inputs[0].astype(self.source).view(self.dtype)]


@dataclass(frozen=True)
class Interpolate(Op):
    """Weighted sums along `axis`, from positions and weights that are both `[outputs, taps]`."""

    kind = "interpolate"
    axis: int

    def infer(self, x: TensorType, positions: TensorType, weights: TensorType) -> TensorType:
        return TensorType(x.dtype, with_axis(x.shape, self.axis, positions.shape[0]))

    def evaluate(self, x: Array, positions: Array, weights: Array) -> Any:
        terms = np.moveaxis(x, self.axis, -1)[..., positions] * weights
        return np.moveaxis(terms.sum(-1), -1, self.axis)


@dataclass(frozen=True)
class Sample(Op):
    """Interpolates images `[N, C, ...]` linearly, at points `[N, ..., axes]` counted in pixels.

    A point's first coordinate is along the last axis. Whatever lies outside an image is zero.
    """

    kind = "sample"

    def infer(self, x: TensorType, points: TensorType) -> TensorType:
        return TensorType(x.dtype, (*x.shape[:2], *points.shape[1:-1]))

    def evaluate(self, x: Array, points: Array) -> Any:
        points, total = points[..., ::-1], np.zeros((), x.dtype)
        image = np.arange(len(x)).reshape(-1, *(1,) * (points.ndim - 2))
        for corner in np.ndindex((2,) * points.shape[-1]):
            at = np.floor(points) + np.array(corner, points.dtype)
            inside = ((at >= 0) & (at < x.shape[2:])).all(-1, keepdims=True)
            indices = np.moveaxis(np.where(inside, at, 0).astype(np.int64), -1, 0)
            pixels = np.where(inside, np.moveaxis(x, 1, -1)[image, *indices], 0)
            total = total + pixels * (1 - np.abs(points - at)).prod(-1, keepdims=True)
        return np.moveaxis(total, -1, 1)


def check_element_indices(x: TensorType, indices: TensorType, axis: int) -> None:
    require(indices.dtype in INTEGERS, "indices must be integers")
    others = zip(with_axis(indices.shape, axis, 0), x.shape, strict=False)
    fits = len(indices.shape) == len(x.shape) and all(a <= b for a, b in others)
    require(fits, f"indices {indices} do not fit inside {x}")


def element_positions(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = checked_index(indices.astype(np.int64), x.shape[axis])
    return tuple(positions)
