"""Pads channels to the multiples that tensor cores need.

A padded result is a slice of a wider twin, whose extra channels are copies of real ones. Ops that
treat channels apart run on the twin, so the padding is written only once. The next product divides
a channel's weights among its copies: a weight of zero would make NaN of an infinity.
"""

from __future__ import annotations

import math

import numpy as np

from onnx2cudnn._compile.analysis.precision import narrow_dtype
from onnx2cudnn._compile.options import Options
from onnx2cudnn._compile.passes.quantise.codes import coded_activation
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.types import (
    FLOAT32,
    NARROW_FLOATS,
    Array,
    DType,
    broadcast,
    round_up,
    with_axis,
    with_rank,
)

_NARROW_PRODUCT = 64  # columns or terms, up to which a matrix product is left as it is
# With fewer columns, a pass that pads the input would cost more than aligned loads save.
_COLUMNS_TO_PAY_FOR_A_PASS = 256
_MOST_UNFOLDED = 2  # times the size of a convolution's result


def pad_channels(graph: Graph, pool: ConstantPool, options: Options) -> Graph:
    padder = _Padder(graph, pool, options)
    return padder.b.sweep(padder.replace) if any(map(padder.is_ragged, graph.nodes)) else graph


def _shares(channels: int, size: int) -> Array:
    """For each of a twin's channels, a power of two. Those of one channel's copies add up to 1."""
    copy, source = np.divmod(np.arange(size), channels)
    copies = np.bincount(source)[source]
    parts = 2 ** np.floor(np.log2(copies))
    shares: Array = np.where(copy < 2 * (copies - parts), 0.5, 1) / parts
    return shares


class _Padder:
    def __init__(self, graph: Graph, pool: ConstantPool, options: Options) -> None:
        self.b = Rewriter(graph, pool, ())
        self._narrow = narrow_dtype(options) is not None
        # By old value: the twin, and its wide axis.
        self._twins: dict[Value, tuple[Value, int]] = {}

    def _padded(self, size: int, dtype: DType) -> int:
        if dtype in NARROW_FLOATS or (dtype == FLOAT32 and self._narrow):
            return round_up(size, 8)
        return round_up(size, 4) if dtype == FLOAT32 else size

    def is_ragged(self, node: Node) -> bool:
        y = node.output
        if not isinstance(node.inputs[-1], Constant):
            return False
        if isinstance(node.op, ops.Conv | ops.ConvTranspose) and node.op.groups == 1:
            sizes = node.inputs[1].shape[:2]
        elif isinstance(node.op, ops.MatMul):
            sizes = tuple(node.inputs[1].shape[axis] for axis in self._matrix_axes(node))
        else:
            return False
        return any(self._padded(size, y.dtype) != size for size in sizes)

    def _matrix_axes(self, node: Node) -> list[int]:
        """Those of a matrix product's weights that are worth padding."""
        x, w = node.inputs
        terms, columns = w.shape[-2:]
        is_cheap = self._twin_along(x, x.rank - 1) or columns >= _COLUMNS_TO_PAY_FOR_A_PASS
        axes = [0] if w.rank == 2 and terms > _NARROW_PRODUCT and is_cheap else []
        return [*axes, w.rank - 1] if columns > _NARROW_PRODUCT else axes

    def _twin_along(self, old: Value, axis: int) -> Value | None:
        twin, wide_axis = self._twins.get(old, (None, None))
        return twin if wide_axis == axis else None

    def replace(self, node: Node) -> Value | None:
        if self.is_ragged(node):
            twin, axis = self._widen_linear(node)
        elif not (found := self._follow_twins(node)):
            return None
        else:
            twin, axis = found
        if twin.shape != node.output.shape:
            self._twins[node.output] = twin, axis
        return self.b.slice(twin, axis, range(node.output.shape[axis]))

    def _with_copies(self, x: Value, axis: int, size: int) -> Value:
        if size == x.shape[axis]:
            return x
        indices = np.arange(size) % x.shape[axis]
        return self.b.emit(ops.Gather(axis), x, self.b.constant(indices))

    def _zero_pad(self, x: Value, axis: int, size: int) -> Value:
        zeros = (0,) * x.rank
        return self.b.pad(x, zeros, with_axis(zeros, axis, size - x.shape[axis]))

    def _widen_linear(self, node: Node) -> tuple[Value, int]:
        old, w = node.inputs
        x, y = self.b.new.get(old, old), node.output
        if isinstance(node.op, ops.MatMul):
            axes, last = self._matrix_axes(node), x.rank - 1
            if w.rank - 1 in axes:
                w = self._with_copies(w, w.rank - 1, self._padded(y.shape[-1], y.dtype))
            if 0 in axes:
                x, w = self._widen_terms(old, last, w, 0, self._padded(x.shape[last], x.dtype))
            return self.b.emit(node.op, x, w), y.rank - 1
        outputs, inputs = (0, 1) if isinstance(node.op, ops.Conv) else (1, 0)
        w = self._with_copies(w, outputs, self._padded(y.shape[1], y.dtype))
        if isinstance(node.op, ops.Conv) and self._unfolds(node.op, *node.inputs):
            return self._unfolded(node.op, x, w), 1
        # cuDNN has kernels of its own for four input channels, which suits images.
        wanted = 4 if x.shape[1] <= 4 and inputs == 1 else self._padded(x.shape[1], x.dtype)
        return self.b.emit(node.op, *self._widen_terms(old, 1, w, inputs, wanted)), 1

    def _widen_terms(
        self, old: Value, axis: int, w: Value, w_axis: int, wanted: int
    ) -> tuple[Value, Value]:
        """A product's operands, padded along the axes that it sums over."""
        twin = self._twin_along(old, axis)
        x = twin or self._zero_pad(self.b.new.get(old, old), axis, wanted)
        size = x.shape[axis]
        # Codes are finite, and an 8-bit product needs weights that are codes too.
        if not twin or coded_activation(self.b, twin):
            return x, self._zero_pad(w, w_axis, size)
        shares = self.b.constant(_shares(w.shape[w_axis], size), w.dtype)
        copies = self._with_copies(w, w_axis, size)
        return x, self.b.mul(copies, self.b.along(shares, w_axis, w.rank))

    def _unfolds(self, op: ops.Conv, x: Value, w: Value) -> bool:
        """Whether the pass that would pad a few channels had better write out whole windows.

        Only an image's windows have quick kernels for four channels, here and in cuDNN.
        """
        if x.shape[1] >= 4 or x in self._twins:
            return False
        is_image = sum(size > 1 for size in op.window.size) == 2
        is_small = x.shape[1] < math.prod(w.shape[1:]) <= _MOST_UNFOLDED * w.shape[0]
        return is_small and not is_image and not isinstance(x.root.op, ops.Dequantize)

    def _unfolded(self, op: ops.Conv, x: Value, w: Value) -> Value:
        terms, ones = math.prod(w.shape[1:]), (1,) * op.window.rank
        windows = self.b.emit(ops.Unfold(op.window, self._padded(terms, x.dtype)), x)
        w = self._zero_pad(self.b.reshape(w, (w.shape[0], terms, *ones)), 1, windows.shape[1])
        return self.b.emit(ops.Conv(ops.Window.dense(ones), 1), windows, w)

    def _follow_twins(self, node: Node) -> tuple[Value, int] | None:
        y, op = node.output, node.op
        twin, axis = next((self._twins[x] for x in node.inputs if x in self._twins), (y, -1))
        if twin is y or twin.rank != y.rank:
            return None
        size = twin.shape[axis]
        if axis == 1 and isinstance(op, ops.Conv) and isinstance(w := node.inputs[1], Constant):
            if op.groups == w.shape[0] == node.inputs[0].shape[1]:
                return self.b.emit(
                    ops.Conv(op.window, size), twin, self._with_copies(w, 0, size)
                ), 1
        if (isinstance(op, ops.Pool) and axis == 1) or (
            isinstance(op, ops.Reduce) and axis not in op.axes
        ):
            return self.b.emit(op, twin), axis
        if not isinstance(op, ops.Elementwise):
            return None
        inputs = []
        for old in node.inputs:
            x, channels = self.b.new.get(old, old), with_rank(old.shape, y.rank)[axis]
            wide, wide_axis = self._twins.get(old, (x, None))
            aligned = wide_axis == axis and channels == y.shape[axis] and x.rank == y.rank
            if aligned and wide.shape[axis] == size:  # twins of other types may be of other widths
                inputs.append(wide)
            elif channels == 1:
                inputs.append(x)
            elif isinstance(x, Constant):
                inputs.append(self._with_copies(x, axis - y.rank + x.rank, size))
            else:
                return None
        if broadcast(*(x.shape for x in inputs))[axis] != size or y.shape[axis] > size:
            return None
        return self.b.emit(op, *inputs), axis
