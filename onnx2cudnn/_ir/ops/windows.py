"""Primitives that slide a window over the spatial axes of `[N, C, ...]`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from onnx2cudnn._ir.dims import equal
from onnx2cudnn._ir.ops.base import Op, common_dtype, sum_dtype, summable
from onnx2cudnn._ir.types import FLOATS, Array, Shape, TensorType, extremes, require
from onnx2cudnn._util.errors import ModelError


@dataclass(frozen=True)
class Window:
    """A window's geometry, with one entry for each spatial axis in every field."""

    size: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape

    def __post_init__(self) -> None:
        fields = (self.size, self.strides, self.dilations, self.before, self.after)
        require(len(set(map(len, fields))) == 1, "the window's attributes differ in length")
        positive = min(self.size + self.strides + self.dilations, default=0) > 0
        require(positive, "kernel sizes, strides and dilations must be positive")

    @staticmethod
    def dense(size: Shape) -> Window:
        """With no stride, dilation or padding."""
        ones, zeros = (1,) * len(size), (0,) * len(size)
        return Window(size, ones, ones, zeros, zeros)

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def extent(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilations, strict=True))

    @property
    def is_pointwise(self) -> bool:
        return set(self.size + self.strides) == {1} and not any(self.before + self.after)

    def positions(self, spatial: Shape) -> Shape:
        """How many times the window fits along each padded axis."""
        require(len(spatial) == self.rank, f"a {self.rank}-D window cannot slide over {spatial}")
        axes = zip(spatial, self.before, self.after, self.extent, self.strides, strict=True)
        counts = tuple((n + a + b - extent) // stride + 1 for n, a, b, extent, stride in axes)
        if any(n < 0 for n in counts):
            raise ModelError(f"a window of {self.extent} does not fit in an input of {spatial}")
        return counts

    def taps(self, positions: Shape) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
        """Each element of the window, with the slices of a padded `[N, ..., C]` that it meets."""
        for tap in np.ndindex(*self.size):
            axes = zip(tap, self.dilations, self.strides, positions, strict=True)
            yield tap, (slice(None), *(slice(k * d, k * d + n * s, s) for k, d, s, n in axes))

    def with_rank(self, rank: int) -> Window:
        """With leading axes along which it takes one element at a time."""
        ones, zeros = (1,) * (rank - self.rank), (0,) * (rank - self.rank)
        steps = ones + self.size, ones + self.strides, ones + self.dilations
        return Window(*steps, zeros + self.before, zeros + self.after)

    def along(self, axes: range) -> Window:
        """The same along these axes. Along the others it takes one element at a time."""

        def only(field: Shape, plain: int) -> Shape:
            return tuple(n if axis in axes else plain for axis, n in enumerate(field))

        steps = (only(field, 1) for field in (self.size, self.strides, self.dilations))
        return Window(*steps, *(only(field, 0) for field in (self.before, self.after)))

    def padded(self, x: Array, fill: Any) -> Array:
        """`x`, channels-last and padded."""
        x = np.moveaxis(x, 1, -1)
        if not any(self.before + self.after):
            return x
        widths = [(0, 0), *zip(self.before, self.after, strict=True), (0, 0)]
        return np.pad(x, widths, constant_values=fill)


@dataclass(frozen=True)
class _Windowed(Op):
    window: Window

    @property
    def sizes(self) -> Shape:
        return self.window.before + self.window.after

    def with_sizes(self, change: Callable[[int], int]) -> Op:
        before, after = (tuple(map(change, x)) for x in (self.window.before, self.window.after))
        return replace(self, window=replace(self.window, before=before, after=after))


@dataclass(frozen=True)
class Conv(_Windowed):
    """Cross-correlation with a filter `[outputs, inputs / groups, ...]`."""

    kind = "conv"
    groups: int

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        if not equal(x.shape[1], w.shape[1] * self.groups) or w.shape[0] % self.groups:
            raise ModelError(f"filter {w} in {self.groups} groups does not suit input {x}")
        shape = (x.shape[0], w.shape[0], *self.window.positions(x.shape[2:]))
        return TensorType(sum_dtype(x, w), shape)

    def evaluate(self, x: Array, w: Array) -> Array:
        positions, w = self.window.positions(x.shape[2:]), summable(w)
        padded = self.window.padded(summable(x), 0)
        w = w.reshape(self.groups, w.shape[0] // self.groups, *w.shape[1:]).swapaxes(1, 2)
        y: Any = sum(_mix(padded[met], _tap(w, tap)) for tap, met in self.window.taps(positions))
        return np.moveaxis(np.asarray(y), -1, 1)


@dataclass(frozen=True)
class ConvTranspose(_Windowed):
    """The transpose of `Conv` with filter `[inputs, outputs / groups, ...]`.

    The window's padding is cut from the result; where it is negative, zeros are added.
    """

    kind = "conv_transpose"
    groups: int

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        if not equal(x.shape[1], w.shape[0]) or w.shape[0] % self.groups:
            raise ModelError(f"filter {w} in {self.groups} groups does not suit input {x}")
        sizes = zip(self._uncut(x.shape), self.window.before, self.window.after, strict=True)
        spatial = tuple(n - a - b for n, a, b in sizes)
        require(all(n >= 0 for n in spatial), "the padding is larger than the result")
        return TensorType(common_dtype(x, w), (x.shape[0], w.shape[1] * self.groups, *spatial))

    def evaluate(self, x: Array, w: Array) -> Array:
        y = np.zeros((len(x), *self._uncut(x.shape), w.shape[1] * self.groups), x.dtype)
        w = w.reshape(self.groups, w.shape[0] // self.groups, *w.shape[1:])
        for tap, met in self.window.taps(x.shape[2:]):
            y[met] += _mix(np.moveaxis(x, 1, -1), _tap(w, tap))
        cuts = [(0, 0), *zip(self.window.before, self.window.after, strict=True), (0, 0)]
        y = np.pad(y, [(max(-a, 0), max(-b, 0)) for a, b in cuts])
        kept = (slice(max(a, 0), n - max(b, 0)) for (a, b), n in zip(cuts, y.shape, strict=True))
        return np.moveaxis(y[tuple(kept)], -1, 1)

    def _uncut(self, shape: Shape) -> Shape:
        axes = zip(shape[2:], self.window.strides, self.window.extent, strict=True)
        return tuple((n - 1) * stride + extent for n, stride, extent in axes)


@dataclass(frozen=True)
class Unfold(_Windowed):
    """Each window's elements as channels, in the order of a filter's. Zeros fill up `channels`."""

    kind = "unfold"
    channels: int

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, (x.shape[0], self.channels, *self.window.positions(x.shape[2:])))

    def evaluate(self, x: Array) -> Array:
        positions, padded = self.window.positions(x.shape[2:]), self.window.padded(x, 0)
        y = np.zeros((len(x), *positions, self.channels), x.dtype)
        taps = math.prod(self.window.size)
        for number, (_, met) in enumerate(self.window.taps(positions)):
            y[..., number : x.shape[1] * taps : taps] = padded[met]
        return np.moveaxis(y, -1, 1)


def _tap(w: Any, tap: Shape) -> Any:
    return w[..., *tap]


def _mix(x: Array, w: Array) -> Any:
    """Multiplies the channels of `x` by `w`, which is `[groups, inputs, outputs]`."""
    groups, inputs, outputs = w.shape
    if inputs == outputs == 1:
        return x * w.ravel()
    rows = x.reshape(math.prod(x.shape[:-1]), groups, inputs).swapaxes(0, 1)
    return (rows @ w).swapaxes(0, 1).reshape(*x.shape[:-1], groups * outputs)


@dataclass(frozen=True)
class Pool(_Windowed):
    """`mean` divides by the window's size, and `mean_inside` leaves the padding out."""

    kind = "pool"
    function: Literal["max", "mean", "mean_inside"]

    @property
    def name(self) -> str:
        return "max_pool" if self.function == "max" else "average_pool"

    def infer(self, x: TensorType) -> TensorType:
        is_defined = self.function == "max" or x.dtype in FLOATS
        require(is_defined, f"{self.name} is not defined on {x.dtype}")
        return TensorType(x.dtype, (*x.shape[:2], *self.window.positions(x.shape[2:])))

    def evaluate(self, x: Array) -> Any:
        if self.function == "max":
            return self._combine(np.maximum, x, extremes(x.dtype)[0])
        total = self._combine(np.add, x, 0)
        if self.function == "mean":
            return total / math.prod(self.window.size)
        return total / self._combine(np.add, np.ones((1, 1, *x.shape[2:]), x.dtype), 0)

    def _combine(self, function: np.ufunc, x: Array, identity: Any) -> Array:
        positions = self.window.positions(x.shape[2:])
        padded = self.window.padded(x, identity)
        y = np.full((len(x), *positions, x.shape[1]), identity, x.dtype)
        for _, met in self.window.taps(positions):
            function(y, padded[met], out=y)
        return np.moveaxis(y, -1, 1)
