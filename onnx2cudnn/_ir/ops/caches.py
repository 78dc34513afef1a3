"""Primitives for a decoder's cache of keys and values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx2cudnn._ir.ops.base import Op, common_dtype
from onnx2cudnn._ir.types import Array, DType, Shape, TensorType, with_axis


@dataclass(frozen=True)
class Keep(Op):
    """The same numbers, laid out as a state keeps them: with `axis` outermost.

    Until the caches pass, a second operand is the cache that the result replaces. The layout pass
    leaves a copy in its place, or nothing.
    """

    kind = "keep"
    axis: int

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array, *_: Array) -> Array:
        return x


@dataclass(frozen=True)
class Append(Op):
    """`length` rows along `axis`: those of the past up to a start, the new ones, and then zeros.

    An optional third operand gives each sample's start, which is otherwise the past's end. The new
    rows may have their last axes split or merged.

    `in_place`, the result lies where the past does, and only the new rows are written. The state
    sees to it that zeros follow them. If `axis` is the first, each new row is a sample with a
    start of its own, so that rows go to any slots of a pool.
    """

    kind = "append"
    axis: int
    length: int
    in_place: bool = False

    @property
    def sizes(self) -> Shape:
        return (self.length,)

    def with_sizes(self, change: Callable[[int], int]) -> Op:
        return dataclasses.replace(self, length=change(self.length))

    def infer(self, past: TensorType, new: TensorType, *_: TensorType) -> TensorType:
        return TensorType(common_dtype(past, new), with_axis(past.shape, self.axis, self.length))

    def run(self, inputs: Sequence[Array], dtypes: Sequence[DType]) -> list[Array]:
        """A pool is written where it lies, since a copy of it would take far longer."""
        if self.axis or len(inputs) < 3:
            return super().run(inputs, dtypes)
        pool, new, starts = inputs
        with np.errstate(over="ignore"):
            pool[starts + np.arange(len(new))] = new.reshape(len(new), *pool.shape[1:])
        return [pool]

    def evaluate(self, past: Array, new: Array, starts: Array | None = None) -> Array:
        axis, count = self.axis, new.shape[self.axis]
        new = new.reshape(with_axis(past.shape, axis, count))
        y = np.zeros(with_axis(past.shape, axis, self.length), past.dtype)
        if starts is None:
            return np.concatenate([past, new], axis, out=y)
        for sample, start in enumerate(np.broadcast_to(starts.ravel(), len(y))):
            rows, before, after = (x[sample].swapaxes(0, axis - 1) for x in (y, past, new))
            kept = before if self.in_place else before[:start]
            rows[: len(kept)] = kept
            rows[start : start + count] = after
        return y
