"""Estimates how large activations can get, where that follows from the weights.

A norm fixes the length of each row, whatever the model is fed. Its gain, the products after it and
the sums of a residual stream then scale that by amounts which the weights tell.

Trained transformers have massive activations, which come near the worst case: a row lines up with
one hidden unit's weights, and that unit has a large weight in the next product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx2cudnn._compile.analysis.matching import keeps_last_axis
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, magnitude
from onnx2cudnn._ir.dims import guess
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import FLOAT32, Array

_LONGEST_ROW = 1 << 14  # of which one element may take the whole length; a longer one is an image
_MOST_PRODUCTS = 2  # in a row, as in a feed-forward block. Beyond that, errors compound
# Ops whose result is about as large as their largest operand.
_KEEPING = frozenset(
    "relu leaky_relu elu gelu gelu_tanh silu softplus neg abs where copy concat pad gather".split()
)


class Estimate(NamedTuple):
    rms: float
    peaks: Array  # one for each place along the last axis, or one for all
    products: int = 0  # since the last norm

    @property
    def peak(self) -> float:
        return float(self.peaks.max())


def estimate(node: Node, operands: Sequence[Estimate | None]) -> Estimate | None:
    """That of its result, from those of its operands. None where the weights do not tell."""
    with np.errstate(all="ignore"):  # a constant may be a mask, or a divisor of zero
        return _estimate(node, operands)


def _estimate(node: Node, operands: Sequence[Estimate | None]) -> Estimate | None:
    op, x, y = node.op, node.inputs[0], node.output
    if y.dtype != FLOAT32 or not (guess(x.size) and guess(y.size)):
        return None
    if isinstance(op, ops.Norm | ops.NormWithStatistics):
        return _normalised(node, min(guess(op.length(x.shape)), _LONGEST_ROW))
    if isinstance(op, ops.Gather) and isinstance(x, Constant):  # an embedding starts a stream
        return Estimate(x.fact(magnitude), np.asarray(x.fact(magnitude)), _MOST_PRODUCTS)
    if not any(operands):
        return None
    if isinstance(op, ops.MatMul | ops.Conv):
        return operands[0] and _product(node, operands[0])
    if op.name in ("add", "sub", "mul", "div"):
        return _arithmetic(node, operands)
    if isinstance(op, ops.Attention):
        operands = operands[2:3]
    elif not (isinstance(op, ops.View | ops.Keep | ops.Append) or op.name in _KEEPING):
        return None
    found = max(filter(None, operands), key=lambda each: each.peak, default=None)
    if not (found and found.peaks.ndim) or isinstance(op, ops.Elementwise) or keeps_last_axis(y):
        return found
    return found._replace(peaks=np.asarray(found.peak))


def _normalised(node: Node, length: int) -> Estimate:
    gain = _given(node.inputs[1], None) if node.inputs[1:] else None
    rms, peaks, _ = gain or Estimate(1, np.ones(()))
    return Estimate(rms, peaks * math.sqrt(length))


def _given(x: Value, found: Estimate | None) -> Estimate | None:
    """For a constant, its own size if it is a gain or a bias."""
    if isinstance(x, Constant) and x.size == max(x.shape, default=1):
        return x.fact(_of_vector)
    return found


def _of_vector(array: Array) -> Estimate:
    sizes = np.abs(array, dtype=np.float64)
    peaks = sizes.ravel() if array.shape[-1:] == (array.size,) else np.asarray(sizes.max())
    return Estimate(math.sqrt(np.square(sizes).mean()), peaks)


def _of_divisor(array: Array) -> Estimate:
    return _of_vector(1 / np.asarray(array, np.float64))


def _arithmetic(node: Node, operands: Sequence[Estimate | None]) -> Estimate | None:
    """An operand of unknown size is presumed to be a small term, or a factor near 1."""
    name, other = node.op.name, node.inputs[1]
    x, y = map(_given, node.inputs, operands)
    if name == "div":
        if not (y and isinstance(other, Constant)):
            return None
        y = other.fact(_of_divisor)
    if not (x and y):
        return x or y
    products = max(x.products, y.products)
    if name in ("add", "sub"):
        return Estimate(math.hypot(x.rms, y.rms), x.peaks + y.peaks, products)
    return Estimate(x.rms * y.rms, x.peaks * y.peaks, products)


class _Weights(NamedTuple):
    lengths: Array  # of the weights of each result
    largest_sum: float  # of the weights of one result
    peaks: Array  # among the weights of each term


def _of_matrix(w: Array) -> _Weights:
    lengths = np.sqrt(np.einsum("ij,ij->j", w, w), dtype=np.float64)
    return _Weights(lengths, float(np.abs(w.sum(0)).max()), np.maximum(w.max(1), -w.min(1)))


def _of_filters(w: Array) -> _Weights:
    return _of_matrix(w.reshape(len(w), -1).T)


def _product(node: Node, x: Estimate) -> Estimate | None:
    w, is_conv = node.inputs[1], isinstance(node.op, ops.Conv)
    if x.products >= _MOST_PRODUCTS or not (isinstance(w, Constant) and (is_conv or w.rank == 2)):
        return None
    lengths, largest_sum, largest = w.fact(_of_filters if is_conv else _of_matrix)
    if x.products:  # one term at its peak, or all terms of one sign
        one_term = ((x.peak if is_conv else x.peaks) * largest).max()
        peaks = np.asarray(max(one_term, x.rms * largest_sum))
    else:  # the Cauchy-Schwarz bound
        peaks = x.rms * math.sqrt(len(largest)) * (lengths.max() if is_conv else lengths)
    return Estimate(x.rms * math.sqrt(np.square(lengths).mean()), np.asarray(peaks), x.products + 1)
