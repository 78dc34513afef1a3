"""Pads the channels of convolutions and GEMMs to the 16 bytes that tensor cores load.

    product(x, w)  ->  slice(product(x, w with copies of its first output channels))

`padding.py` carries the wider result on to the next product, so that the slice is seldom read.
"""

from __future__ import annotations

import math

from onnx2cudnn._compile.analysis.precision import narrow_dtype
from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.passes.layout.padding import Padding, Twin, propagate
from onnx2cudnn._compile.passes.quantise.codes import coded_activation
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import (
    FLOAT32,
    NARROW_FLOATS,
    DType,
    round_up,
)

_NARROW_PRODUCT = 64  # columns or terms, up to which a matrix product is left as it is
# With fewer columns, a kernel that pads the input would cost more than aligned loads save.
_COLUMNS_TO_PAY_FOR_A_PASS = 256
_MOST_UNFOLDED = 2  # times the size of a convolution's result


def pad_channels(
    graph: Graph, pool: ConstantPool, options: Options, backends: Capabilities
) -> Graph:
    padder = _ChannelPadder(Rewriter(graph, pool, ()), options, backends)
    return padder.b.sweep(padder.replace) if any(map(padder.is_unaligned, graph.nodes)) else graph


class _ChannelPadder:
    def __init__(self, b: Rewriter, options: Options, backends: Capabilities) -> None:
        self.b, self._backends = b, backends
        self._narrow = narrow_dtype(options) is not None
        self._twins: dict[Value, Twin] = {}

    def _padded(self, size: int, dtype: DType) -> int:
        if dtype in NARROW_FLOATS or (dtype == FLOAT32 and self._narrow):
            return round_up(size, 8)
        return round_up(size, 4) if dtype == FLOAT32 else size

    def is_unaligned(self, node: Node) -> bool:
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
        """The axes of a GEMM's weights that are worth padding."""
        x, w = node.inputs
        terms, columns = w.shape[-2:]
        is_cheap = self._twin_along(x, -1) or columns >= _COLUMNS_TO_PAY_FOR_A_PASS
        axes = [0] if w.rank == 2 and terms > _NARROW_PRODUCT and is_cheap else []
        return [*axes, w.rank - 1] if columns > _NARROW_PRODUCT else axes

    def _twin_along(self, old: Value, axis: int) -> Twin | None:
        twin = self._twins.get(old)
        return twin if twin and twin.padding.axis == axis else None

    def replace(self, node: Node) -> Value | None:
        y = node.output
        if self.is_unaligned(node):
            twin = self._matmul(node) if isinstance(node.op, ops.MatMul) else self._conv(node)
        elif not isinstance(node.op, ops.View) and (found := propagate(self.b, node, self._twins)):
            twin = found
        else:
            return None
        if twin.value.shape != y.shape:
            self._twins[y] = twin
        axis = y.axis(twin.padding.axis)
        return self.b.slice(twin.value, axis, range(y.shape[axis]))

    def _matmul(self, node: Node) -> Twin:
        (old, w), y = node.inputs, node.output
        x, axes, columns = self.b.new.get(old, old), self._matrix_axes(node), y.shape[-1]
        padded = self._padded(columns, y.dtype) if w.rank - 1 in axes else columns
        padding = Padding(-1, columns, padded, "copies")
        w = padding.apply(self.b, w)
        if 0 in axes:
            x, w = self._pad_terms(old, -1, w, 0, self._padded(x.shape[-1], x.dtype))
        return Twin(self.b.emit(node.op, x, w), padding)

    def _conv(self, node: Node) -> Twin:
        op, (x, w), y = node.op, node.inputs, node.output
        outputs, inputs = (0, 1) if isinstance(op, ops.Conv) else (1, 0)
        padding = Padding(1 - y.rank, y.shape[1], self._padded(y.shape[1], y.dtype), "copies")
        wide = padding.apply(self.b, w, outputs)
        channels = self._padded(x.shape[1], x.dtype)
        if isinstance(op, ops.Conv) and x.shape[1] <= self._backends.stem_channels:
            if (kept := self._axes_left_by_im2col(op, x, w)) is not None:
                return Twin(self._im2col(op, self.b.new.get(x, x), wide, kept), padding)
            channels = self._backends.stem_channels
        operands = self._pad_terms(x, padding.axis, wide, inputs, channels)
        return Twin(self.b.emit(op, *operands), padding)

    def _pad_terms(
        self, old: Value, axis: int, w: Value, w_axis: int, wanted: int
    ) -> tuple[Value, Value]:
        """A product's operands, padded along the axes that it sums over."""
        if twin := self._twin_along(old, axis):
            x, padding = twin
            # Codes are finite, and an 8-bit product needs weights that are codes too.
            if coded_activation(self.b, x):
                padding = padding._replace(fill="zeros")
        else:
            padding = Padding(axis, old.shape[axis], wanted, "zeros")
            x = padding.apply(self.b, self.b.new.get(old, old))
        return x, padding.cancelling(self.b, w, w_axis)

    def _axes_left_by_im2col(self, op: ops.Conv, x: Value, w: Value) -> int | None:
        """Where the kernel that would pad a few channels had better write out windows, how many of
        their first axes stay in the filter, so that it does not write too much."""
        if x.shape[1] == self._backends.stem_channels or x in self._twins:
            return None
        if self._backends.has_stem_kernel(op.window) or isinstance(x.root.op, ops.Dequantize):
            return None
        for kept in range(op.window.rank):
            terms = x.shape[1] * math.prod(op.window.size[kept:])
            written = terms * math.prod(op.window.strides[:kept])
            if x.shape[1] < terms and written <= _MOST_UNFOLDED * w.shape[0]:
                return kept
        return None

    def _im2col(self, op: ops.Conv, x: Value, w: Value, kept: int) -> Value:
        """conv(x, w)  ->  a conv over the first `kept` axes, of x's windows along the others"""
        b, rank = self.b, op.window.rank
        left, unfolded = op.window.along(range(kept)), op.window.along(range(kept, rank))
        terms = x.shape[1] * math.prod(unfolded.size)
        padding = Padding(1 - x.rank, terms, self._padded(terms, x.dtype), "zeros")
        windows = b.emit(ops.Unfold(unfolded, padding.padded), x)
        w = b.transpose(w, (0, 1, *range(2 + kept, w.rank), *range(2, 2 + kept)))
        w = padding.cancelling(b, b.reshape(w, (w.shape[0], terms, *left.size)), 1)
        return b.emit(ops.Conv(left, 1), windows, w)
