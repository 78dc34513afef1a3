"""How a tensor lies in memory."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx2cudnn._ir.dims import SizeCache, guess, is_symbolic, known_factor
from onnx2cudnn._ir.types import DType, Shape

# Every buffer starts on a multiple of this many bytes.
BUFFER_ALIGNMENT = 256
SECTOR_BYTES = 32  # the least that memory moves


class Layout(NamedTuple):
    """A storage type, and strides and an offset in elements. An axis of size 1 has stride 0."""

    dtype: DType
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(dtype: DType, shape: Shape, order: Shape | None = None) -> Layout:
        """A layout with no gaps. `order` lists the axes from outermost to innermost."""
        return _dense.of(shape)(dtype, shape, order)

    def is_dense(self, shape: Shape, order: Shape | None = None) -> bool:
        return self.strides == Layout.dense(self.dtype, shape, order).strides

    @property
    def order(self) -> Shape:
        """The axes from outermost to innermost. An axis that does not move keeps its place."""
        return _order.of(self.strides)(self.strides)

    @property
    def alignment(self) -> int:
        """The largest power of two, in bytes, that the first element's address is a multiple of."""
        start = known_factor(self.offset) * self.dtype.itemsize | BUFFER_ALIGNMENT
        return start & -start

    def distinct(self, shape: Shape) -> int:
        """How many elements are stored. Along a stride of 0, there is one."""
        return math.prod(size for size, stride in zip(shape, self.strides, strict=True) if stride)

    def reach(self, shape: Shape) -> tuple[int, int]:
        """The lowest and highest element touched, counted from the first element."""
        ends = [stride * (size - 1) for stride, size in zip(self.strides, shape, strict=True)]
        return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)

    def pitch(self, shape: Shape, axis: int) -> int | None:
        """The elements from row to row, if rows along `axis` are contiguous and evenly spaced."""
        others = tuple(i for i in range(len(shape)) if i != axis)
        across = self._replace(strides=tuple(self.strides[i] for i in others))
        counts = tuple(shape[i] for i in others)
        flat = across.reshaped(counts, (math.prod(counts),))
        if flat is None or (self.strides[axis] != 1 and shape[axis] != 1):
            return None
        pitch = flat.strides[0] if math.prod(counts) != 1 else shape[axis]
        return None if is_symbolic([pitch]) or pitch < shape[axis] else pitch

    def broadcast(self, rank: int) -> Layout:
        return self._replace(strides=(0,) * (rank - len(self.strides)) + self.strides)

    def reshaped(self, old: Shape, new: Shape) -> Layout | None:
        """The same elements under another shape, or None where strides cannot express that."""
        runs: list[list[int]] = []  # [size, stride] of each evenly spaced run, outermost first
        for size, stride in zip(old, self.strides, strict=True):
            if size == 1:
                continue
            if runs and runs[-1][1] == size * stride:
                runs[-1] = [runs[-1][0] * size, stride]
            else:
                runs.append([size, stride])
        strides = [0] * len(new)
        for axis in reversed(range(len(new))):
            if new[axis] == 1:
                continue
            if not runs:  # symbolic sizes that only a guard keeps equal
                return None
            left, strides[axis] = runs.pop()
            if left == new[axis]:
                continue
            # Dividing by a symbolic size takes a guard, so it comes last.
            if all(size == 1 for size in new[:axis]) or left % new[axis]:
                return None
            runs.append([left // new[axis], strides[axis] * new[axis]])
        return None if runs else self._replace(strides=tuple(strides))


@SizeCache
def _dense(dtype: DType, shape: Shape, order: Shape | None) -> Layout:
    assert order is None or len(order) == len(shape)
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        if shape[axis] != 1:
            strides[axis] = step
            step *= shape[axis]
    return Layout(dtype, tuple(strides))


@SizeCache
def _order(strides: Shape) -> Shape:
    moving = [axis for axis, stride in enumerate(strides) if stride]
    ranked = iter(sorted(moving, key=lambda axis: -abs(guess(strides[axis]))))
    return tuple(next(ranked) if stride else axis for axis, stride in enumerate(strides))


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)
