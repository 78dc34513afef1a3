"""Restates convolutions whose filters suit no quick kernel, by moving taps into channels."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math

import numpy as np

from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.passes.quantise.codes import coded_weights
from onnx2cudnn._compile.passes.rewriter import Rewriter, Rule, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import FLOATS, with_axis

_FEWEST_SPREAD_TAPS, _MOST_SPREAD_CHANNELS = 5, 32
_LEAST_PADDED_DEPTH = 256  # of a patch, from which a few more channels cost little


def rules(backends: Capabilities) -> list[Rule]:
    shorten = functools.partial(shorten_filter, longest=backends.longest_grouped_filter)
    return [gather_patches, spread_taps, Rule(["conv"], shorten)]


@rule("conv")
def gather_patches(b: Rewriter, node: Node) -> Value | None:
    """conv(x, w)  ->  a 1x1 conv of x's patches, where windows tile an image of few channels."""
    conv, (x, w) = node.op, node.inputs
    assert isinstance(conv, ops.Conv)
    window, (batch, channels, *spatial) = conv.window, x.shape
    depth, counts, rank = math.prod(w.shape[1:]), node.output.shape[2:], window.rank
    tiled = window.size == window.strides == window.extent and not any(window.before + window.after)
    whole = [n * k for n, k in zip(counts, window.size, strict=True)] == spatial
    is_aligned = depth % 8 == 0 or channels < _LEAST_PADDED_DEPTH <= depth
    if not (tiled and whole and conv.groups == 1 and channels % 8 and is_aligned):
        return None
    cut = b.reshape(x, (batch, channels, *itertools.chain(*zip(counts, window.size, strict=True))))
    patches = b.transpose(cut, (0, 1, *range(3, cut.rank, 2), *range(2, cut.rank, 2)))
    ones = (1,) * rank
    return b.emit(
        ops.Conv(ops.Window.dense(ones), 1),
        b.reshape(b.emit(ops.Copy(), patches), (batch, depth, *counts)),
        b.reshape(w, (w.shape[0], depth, *ones)),
    )


@rule("conv")
def spread_taps(b: Rewriter, node: Node) -> Value | None:
    """A wide filter to very few channels  ->  channels for each tap across, shifted and summed.

    Tensor cores take as long over three outputs as over 32, so the other taps come free.
    """
    conv, (x, w), y = node.op, node.inputs, node.output
    assert isinstance(conv, ops.Conv)
    window, (outputs, channels, *others, taps), last = conv.window, w.shape, y.rank - 1
    if not isinstance(w, Constant) or w.dtype not in FLOATS or coded_weights(b, w):
        return None
    if conv.groups > 1 or window.strides[-1] > 1 or taps < _FEWEST_SPREAD_TAPS:
        return None
    if outputs * taps > min(channels, _MOST_SPREAD_CHANNELS):
        return None
    columns = b.reshape(b.move_axis(w, last, 0), (taps * outputs, channels, *others, 1))
    narrow = dataclasses.replace(window, size=(*others, 1), dilations=(*window.dilations[:-1], 1))
    terms = b.split(b.emit(ops.Conv(narrow, 1), x, columns), 1, [outputs] * taps)
    step, width = window.dilations[-1], y.shape[last]
    shifted = (b.narrow(term, last, tap * step, width) for tap, term in enumerate(terms))
    return functools.reduce(b.add, shifted)


def shorten_filter(b: Rewriter, node: Node, longest: int) -> Value | None:
    """A long filter with groups  ->  its pieces side by side, on shifted copies of each channel.

    Where it does not cut evenly, the pieces overlap and share those taps. Filling the last piece
    with zeros would make NaN of an infinite input outside the window.
    """
    conv, (x, w) = node.op, node.inputs
    assert isinstance(conv, ops.Conv)
    window, (*others, taps) = conv.window, conv.window.size
    if taps <= longest or conv.groups == 1 or w.shape[1] == 1 or x.dtype not in FLOATS:
        return None
    least = -(-taps // longest)
    pieces = min(range(least, 2 * least + 1), key=lambda n: n * (taps // n + taps % n))
    last, (shift, overlap) = window.rank - 1, divmod(taps, pieces)
    shifts = dataclasses.replace(
        ops.Window.dense((*[1] * last, pieces)),
        dilations=with_axis((1,) * window.rank, last, shift * window.dilations[-1]),
        before=window.before,
        after=window.after,
    )
    short = dataclasses.replace(
        ops.Window.dense((*others, shift + overlap)),
        strides=window.strides,
        dilations=window.dilations,
    )
    places = np.arange(pieces)[:, None] * shift + np.arange(shift + overlap)
    cut = b.take(w, w.rank - 1, places)
    if overlap:
        cut = b.div(cut, b.constant(np.bincount(places.ravel())[places], w.dtype))
    return b.emit(
        ops.Conv(short, conv.groups),
        b.emit(ops.Unfold(shifts, x.shape[1] * pieces), x),
        b.reshape(b.move_axis(cut, -2, 2), (w.shape[0], w.shape[1] * pieces, *short.size)),
    )
