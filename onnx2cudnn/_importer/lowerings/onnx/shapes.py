"""Ops that rearrange elements."""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal

import numpy as np

from onnx2cudnn._importer.lowerings.onnx.indexing import gather, pick
from onnx2cudnn._importer.lowerings.registry import Dims, Ints, lowers
from onnx2cudnn._importer.model import Item
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import equal, guess
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import INT64, Array, TensorType, broadcast, require, with_axis

# Exporters write these for an end that is left open, whichever way the slice runs.
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
# One gather that pads two axes reads an index for each pixel.
_PLANES_TO_PAY_FOR_A_TABLE = 16


@lowers("Identity", "MemcpyFromHost", "MemcpyToHost")
def identity(b: Tracer, x: Item) -> Item:
    return x


@lowers("Reshape")
def reshape(b: Tracer, x: Value, shape: Dims, *, allowzero: int = 0) -> Value:
    sizes = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape)]
    if sizes.count(-1) == 1:
        # Axes copied from the input cancel, so that an empty batch leaves the rest determined.
        copied = {i for i, n in enumerate(shape) if n == 0 and not allowzero}
        have, given = (
            math.prod(n for i, n in enumerate(s) if i not in copied) for s in (x.shape, sizes)
        )
        divides = given and equal(have % -given, 0)
        require(divides, f"{x.type} cannot be reshaped to {list(shape)}")
        sizes[sizes.index(-1)] = have // -given
    return b.reshape(x, sizes)


@lowers("Flatten")
def flatten(b: Tracer, x: Value, *, axis: int = 1) -> Value:
    return b.flatten(x, axis if axis == x.rank else x.axis(axis))


@lowers("Squeeze")
def squeeze(b: Tracer, x: Value, axes: Ints | None = None) -> Value:
    """As in ONNX Runtime, an empty list of axes is the same as none."""
    dropped = [*map(x.axis, axes)] if axes else [i for i, n in enumerate(x.shape) if equal(n, 1)]
    require(all(equal(x.shape[i], 1) for i in dropped), f"axes {dropped} of {x.type} are not all 1")
    return b.squeeze(x, *dropped)


@lowers("Unsqueeze")
def unsqueeze(b: Tracer, x: Value, axes: Ints) -> Value:
    rank, sizes = x.rank + len(axes), iter(x.shape)
    added = {axis % rank for axis in axes if -rank <= axis < rank}
    require(len(added) == len(axes), f"axes {list(axes)} repeat or are out of range")
    return b.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@lowers("Transpose")
def transpose(b: Tracer, x: Value, *, perm: Ints | None = None) -> Value:
    return b.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@lowers("Expand")
def expand(b: Tracer, x: Value, shape: Dims) -> Value:
    return b.expand(x, broadcast(x.shape, shape))


@lowers("Tile")
def tile(b: Tracer, x: Value, repeats: Dims) -> Value:
    require(len(repeats) == x.rank, "repeats must have one entry for each axis")
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = b.reshape(x, (size for n in x.shape for size in (1, n)))
    return b.reshape(b.expand(spread, itertools.chain(*pairs)), map(math.prod, pairs))


@lowers("Concat")
def concat(b: Tracer, first: Value, *others: Value, axis: int) -> Value:
    """Exporters start a cache as an empty tensor of any shape, which then says nothing."""
    pieces = [first, *others]
    if filled := [x for x in pieces if x.size]:
        return b.concat(filled, filled[0].axis(axis))
    fullest = max(pieces, key=lambda x: x.rank)
    axis = fullest.axis(axis)
    length = sum(x.shape[axis] for x in pieces if x.rank == fullest.rank)
    shape = with_axis(fullest.shape, axis, length)
    require(0 in shape, f"its inputs are all empty, and do not join along axis {axis}")
    return b.constant(np.empty(shape, fullest.dtype))


@lowers("Split")
def split(
    b: Tracer,
    x: Value,
    split: Dims | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    wanted: tuple[bool, ...],
) -> tuple[Value, ...]:
    axis = x.axis(axis)
    if not split:
        require(num_outputs in (None, len(wanted)), "num_outputs is not the number of outputs")
        total, count = x.shape[axis], len(wanted)
        most = -(-total // count)
        split = tuple(max(0, min(most, total - i * most)) for i in range(count))
    return tuple(b.split(x, axis, split))


def _clamped(position: int, size: int, low: int, high: int) -> int:
    return min(max(position + size if position < 0 else position, low), high)


@lowers("Slice")
def slice_axes(
    b: Tracer,
    x: Value,
    starts: Dims,
    ends: Dims,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Value:
    every = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in every:
        require(step != 0, "a step is zero")
        size = x.shape[x.axis(axis)]
        first, last = (0, size) if step > 0 else (-1, size - 1)
        start = _clamped(start, size, 0, last)
        end = (size if step > 0 else -1) if end in _OPEN_ENDS else _clamped(end, size, first, last)
        count = max(-((start - end) // step), 0) if size else 0
        x = b.narrow(x, x.axis(axis), start, count, step)
    return x


@lowers("Pad")
def pad(
    b: Tracer,
    x: Value,
    pads: Dims,
    constant_value: Value | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0.0,
) -> Value:
    padded = range(x.rank) if axes is None else [*map(x.axis, axes)]
    require(len(pads) == 2 * len(padded), "pads must have two entries for each axis")
    before, after = [0] * x.rank, [0] * x.rank
    for axis, start, end in zip(padded, pads, pads[len(padded) :], strict=False):
        cut = max(-start, 0)
        kept = max(x.shape[axis] - max(-end, 0) - cut, 0)
        length = start + x.shape[axis] + end
        require(length >= 0, f"pads {list(pads)} remove more than there is")
        x = b.narrow(x, axis, cut, kept)
        before[axis] = min(max(start, 0), length)  # a cut may reach into the other end's padding
        after[axis] = length - kept - before[axis]
    if mode == "constant":
        fill = constant_value if constant_value and constant_value.size else value
        return b.pad(x, tuple(before), tuple(after), fill)
    others = (size for size, *widths in zip(x.shape, before, after, strict=True) if not any(widths))
    has_many_planes = guess(math.prod(others)) >= _PLANES_TO_PAY_FOR_A_TABLE
    known: dict[int, Array] = {}
    for axis, widths in enumerate(zip(before, after, strict=True)):
        if any(widths):
            require(x.shape[axis], f"an empty axis of {x.type} has no elements to pad with")
            limits.check_table(length := x.shape[axis] + sum(widths))
            sources = TensorType(INT64, (length,)), _padded_positions, x.shape[axis], *widths, mode
            if isinstance(table := b.table(*sources), Constant) and has_many_planes:
                known[axis] = table.array
            else:
                x = gather(b, x, table, axis=axis)
    return pick(b, x, known)


def _padded_positions(size: int, before: int, after: int, mode: Any) -> Array:
    return np.pad(np.arange(size), (before, after), mode)


@lowers("DepthToSpace")
def depth_to_space(
    b: Tracer, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Value:
    n, depth, height, width = x.shape
    channels, k = depth // blocksize**2, blocksize
    if mode == "DCR":
        x = b.transpose(b.reshape(x, (n, k, k, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = b.transpose(b.reshape(x, (n, channels, k, k, height, width)), (0, 1, 4, 2, 5, 3))
    return b.reshape(x, (n, channels, height * k, width * k))


@lowers("SpaceToDepth")
def space_to_depth(
    b: Tracer, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Value:
    (n, channels, height, width), k = x.shape, blocksize
    x = b.reshape(x, (n, channels, height // k, k, width // k, k))
    x = b.transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return b.reshape(x, (n, channels * k * k, height // k, width // k))


@lowers("Trilu")
def triangle(b: Tracer, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    offset = b.sub(b.positions(x.shape[-2:], 1), b.positions(x.shape[-2:], 0))
    diagonal = b.reshape(k, ()) if k else 0
    return b.where(
        b.apply("less_equal", *((diagonal, offset) if upper else (offset, diagonal))), x, 0
    )
