"""Prefix scans, such as running sums, along an axis of any length."""

from __future__ import annotations

import math

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.ops.ordering import Accumulation
from onnx2cudnn._ir.types import with_axis

_IDENTITIES = {"add": 0, "mul": 1, "logaddexp": -math.inf}
# One thread walks a row, so a longer one is cut into pieces that are walked side by side.
_LONGEST_ROW, _PIECE = 1024, 128


def accumulate(b: Builder, function: Accumulation, x: Value, axis: int) -> Value:
    """Each element, combined with all those before it."""
    length = x.shape[axis]
    if length <= _LONGEST_ROW or isinstance(x, Constant):
        return b.emit(ops.Cumulative(axis, function), x)
    cut = in_pieces(b, x, axis, _PIECE)
    within = accumulate(b, function, cut, axis + 1)
    totals = accumulate(b, function, b.select(within, axis + 1, _PIECE - 1), axis)
    before = b.unsqueeze(delayed(b, function, totals, axis), axis + 1)
    padded = with_axis(x.shape, axis, cut.shape[axis] * _PIECE)
    return b.narrow(b.reshape(b.apply(function, before, within), padded), axis, 0, length)


def in_pieces(b: Builder, x: Value, axis: int, size: int) -> Value:
    """`x` with `axis` split in two, the second of `size`. Zeros fill up the last piece."""
    pieces = -(-x.shape[axis] // size)
    padded = b.pad_end(x, axis, pieces * size - x.shape[axis])
    return b.reshape(padded, (*x.shape[:axis], pieces, size, *x.shape[axis + 1 :]))


def delayed(b: Builder, function: Accumulation, x: Value, axis: int, places: int = 1) -> Value:
    """`x`, moved along `axis` behind the identity of `function`."""
    none, kept = (0,) * x.rank, b.narrow(x, axis, 0, x.shape[axis] - places)
    return b.pad(kept, with_axis(none, axis, places), none, _IDENTITIES[function])
