"""Propagates padding from the product that writes it to the product that sums over it.

A padded value has a wider *twin*. A product writes the twin with padded weights, the ops after it
run on the twin, and the next product's weights cancel the padding. So no kernel has to pad or
slice. `channels.py` and `heads.py` choose where twins start and end.

What fills the padding matters, since 0 * inf is NaN:

- *Copies* of real channels stay copies through any op that treats channels separately. The next
  product divides a channel's weights among its copies, so an infinity stays an infinity.
- *Zeros* stay zeros only through views, biases and scales. They are for padding that a kernel
  writes, for quantised codes, which are finite, and for attention, which sums over a head itself.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import Array, broadcast, with_axis, with_rank


class Padding(NamedTuple):
    """Along `axis`, each block of `width` elements grows to `padded`.

    A block is all the channels, or one attention head. `axis` is negative, as broadcasting counts.
    """

    axis: int
    width: int
    padded: int
    fill: Literal["copies", "zeros"]

    def widened(self, size: int) -> int:
        return size // self.width * self.padded

    def apply(self, b: Builder, x: Value, axis: int | None = None) -> Value:
        """Pads `x`. Weights have the padded axis elsewhere, and give their own `axis`."""
        axis = x.axis(self.axis if axis is None else axis)
        if self.width == self.padded:
            return x
        if (size := x.shape[axis]) != self.width:
            shape = (*x.shape[:axis], size // self.width, self.width, *x.shape[axis + 1 :])
            blocks = self.apply(b, b.reshape(x, shape), axis + 1)
            return b.reshape(blocks, with_axis(x.shape, axis, self.widened(size)))
        if self.fill == "copies":
            return b.emit(ops.Gather(axis), x, b.constant(np.arange(self.padded) % self.width))
        return b.pad_end(x, axis, self.padded - self.width)

    def cancelling(self, b: Builder, w: Value, axis: int) -> Value:
        """Pads weights along the `axis` that a product sums over, so that the sums are the same."""
        padded = self.apply(b, w, axis)
        if self.fill == "zeros":
            return padded
        shares = np.tile(_shares(self.width, self.padded), w.shape[axis] // self.width)
        return b.mul(padded, b.along(b.constant(shares, w.dtype), axis, w.rank))

    def keeps_blocks_whole(self, view: Node) -> bool:
        """Whether a reshape, transpose or slice leaves whole blocks along the last axis."""
        op, y = view.op, view.output
        if not y.rank or (isinstance(op, ops.Transpose) and op.permutation[-1] != y.rank - 1):
            return False
        if isinstance(op, ops.Slice) and op.steps[-1] != 1:
            return False
        sizes = y.shape[-1], y.source.shape[-1], op.starts[-1] if isinstance(op, ops.Slice) else 0
        return not is_symbolic(sizes) and all(size % self.width == 0 for size in sizes)


def _shares(width: int, padded: int) -> Array:
    """For each padded channel, a power of two. Those of one channel's copies add up to 1."""
    copy, source = np.divmod(np.arange(padded), width)
    copies = np.bincount(source)[source]
    parts = 2 ** np.floor(np.log2(copies))
    shares: Array = np.where(copy < 2 * (copies - parts), 0.5, 1) / parts
    return shares


class Twin(NamedTuple):
    value: Value
    padding: Padding


def propagate(b: Rewriter, node: Node, twins: dict[Value, Twin]) -> Twin | None:
    """Runs `node` on its operands' `twins`, if it has any and can. The keys are old values.

    The caller sees to it that zeros stay zeros, and that a view `keeps_blocks_whole`.
    """
    x = next(filter(twins.__contains__, node.inputs), None)
    if not x:
        return None
    op, y, (twin, padding) = node.op, node.output, twins[x]
    if isinstance(op, ops.View):
        return Twin(b.view(_widened_view(op, y, padding), twin), padding)
    if x.rank != y.rank:
        return None
    axis = y.axis(padding.axis)
    if isinstance(op, ops.Elementwise):
        if x.shape[axis] != y.shape[axis]:  # a single channel is broadcast
            padding = padding._replace(width=y.shape[axis])
        return _pointwise(b, node, twins, padding, twin.shape[axis])
    if axis == 1 and isinstance(op, ops.Conv) and isinstance(w := node.inputs[1], Constant):
        if op.groups == w.shape[0] == x.shape[1]:
            depthwise = ops.Conv(op.window, twin.shape[1])
            return Twin(b.emit(depthwise, twin, padding.apply(b, w, 0)), padding)
    if (isinstance(op, ops.Pool) and axis == 1) or (
        isinstance(op, ops.Reduce) and axis not in op.axes
    ):
        return Twin(b.emit(op, twin), padding)
    return None


def _widened_view(op: ops.View, y: Value, padding: Padding) -> ops.View:
    shape = (*y.shape[:-1], padding.widened(y.shape[-1]))
    if isinstance(op, ops.Slice):
        return ops.Slice((*op.starts[:-1], padding.widened(op.starts[-1])), op.steps, shape)
    return ops.Reshape(shape) if isinstance(op, ops.Reshape) else op


def _pointwise(
    b: Rewriter, node: Node, twins: dict[Value, Twin], padding: Padding, size: int
) -> Twin | None:
    """`size` is that of the result's padded axis."""
    y, axis = node.output, padding.axis
    inputs = []
    for old in node.inputs:
        x, twin = b.new.get(old, old), twins.get(old)
        if twin and twin.padding == padding and x.rank == y.rank:
            inputs.append(twin.value)
        elif with_rank(x.shape, y.rank)[axis] == 1 and padding.fill == "copies":
            inputs.append(x)
        elif isinstance(x, Constant):
            along_axis = broadcast(x.shape, (y.shape[axis], *[1] * (-axis - 1)))
            inputs.append(padding.apply(b, b.expand(x, along_axis)))
        else:
            return None
    if broadcast(*(x.shape for x in inputs))[axis] != size or y.shape[axis] > size:
        return None
    return Twin(b.emit(node.op, *inputs), padding)
