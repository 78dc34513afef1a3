"""Folds nearest-neighbour upsampling into the convolution that reads it.

    conv(repeat(x), w)  ->  conv_transpose(x, sums of w's neighbouring taps)

Where two taps meet copies of one pixel, their sum meets it once. So a 3x3 convolution of a doubled
image takes four products for each result instead of nine, and the large image is never written.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from onnx2cudnn._compile.analysis.chains import chain
from onnx2cudnn._compile.analysis.magnitudes import LARGEST_PEAK
from onnx2cudnn._compile.passes.quantise.codes import coded_weights
from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, magnitude
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import FLOATS, Shape, with_axis


def _repeated(y: Value) -> Value | None:
    """What `y` gathers from, if it only repeats each pixel a whole number of times."""
    if not (y.node and isinstance(y.op, ops.Gather)) or y.op.axis < 2:
        return None
    x, indices = y.node.inputs
    if x.rank < y.rank and isinstance(x.op, ops.Reshape):  # an image's two axes, as one
        x = x.source
    if not isinstance(indices, Constant) or x.rank != y.rank or is_symbolic(x.shape[1:]):
        return None
    first, last = y.op.axis, y.op.axis + indices.rank
    old = x.shape[first:last]
    if x.shape[:first] + indices.shape + x.shape[last:] != y.shape:
        return None
    pixels = np.arange(math.prod(old)).reshape(old)
    for axis, size in enumerate(indices.shape):
        pixels = pixels.repeat(size // old[axis], axis)
    return x if np.array_equal(pixels, indices.array) else None


def _spread(b: Rewriter, w: Value, factors: Shape) -> Value:
    """A transposed filter: flipped, with each tap added to the places of its pixel's copies."""
    wide = b.move_axis(b.widen(w), 0, 1)
    for axis, factor in enumerate(factors, 2):
        flipped, none = b.slice(wide, axis, range(w.shape[axis])[::-1]), (0,) * w.rank
        shifted = (
            b.pad(flipped, with_axis(none, axis, copy), with_axis(none, axis, factor - 1 - copy))
            for copy in range(factor)
        )
        wide = functools.reduce(b.add, shifted)
    return b.cast(wide, w.dtype)


@rule("conv")
def fold_upsampling(b: Rewriter, node: Node) -> Value | None:
    conv, (large, w) = node.op, node.inputs
    assert isinstance(conv, ops.Conv)
    x, window = chain(large, _repeated)[-1], conv.window
    if x is large or conv.groups > 1 or set(window.strides + window.dilations) != {1}:
        return None
    if not isinstance(w, Constant) or w.dtype not in FLOATS or coded_weights(b, w):
        return None
    factors = tuple(new // old for new, old in zip(large.shape[2:], x.shape[2:], strict=True))
    size = tuple(k + factor - 1 for k, factor in zip(window.size, factors, strict=True))
    before, after = (
        tuple(k - 1 - n for k, n in zip(window.size, pads, strict=True))
        for pads in (window.before, window.after)
    )
    taps = math.prod(-(-k // factor) for k, factor in zip(size, factors, strict=True))
    keeps_size = node.output.shape[2:] == large.shape[2:]
    if not keeps_size or taps >= math.prod(window.size):
        return None
    if w.fact(magnitude) * math.prod(factors) > LARGEST_PEAK:
        return None
    b.absorb_between(large, x)
    transposed = ops.ConvTranspose(ops.Window(size, factors, window.dilations, before, after), 1)
    return b.emit(transposed, x, _spread(b, w, factors))


RULES = [fold_upsampling]
