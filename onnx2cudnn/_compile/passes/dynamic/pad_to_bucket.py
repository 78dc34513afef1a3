"""Gives static shapes to the ops that run on static plans, where sizes are symbolic.

    conv(x)  ->  slice(conv(pad(x, up to its bucket's capacity)))

The border is zero, so it adds nothing to a sum. The slice is a view, and pointwise ops move above
it to stay in the epilogue. Independent rows need no border: see `_plan/prefix.py`.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable

from onnx2cudnn._compile.analysis.precision import Precisions
from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import ConstantPool, scalar
from onnx2cudnn._ir.dims import capacity, is_symbolic
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.products import is_depthwise
from onnx2cudnn._ir.types import FLOAT32, FLOATS, with_axis, with_rank


def pad_to_bucket(
    graph: Graph, pool: ConstantPool, backends: Capabilities, precisions: Callable[[], Precisions]
) -> Graph:
    """`precisions` are those that `graph` would get. Only a library multiplies exact float32."""
    if not any(is_symbolic(node.output.shape + node.inputs[0].shape) for node in graph.nodes):
        return graph
    padder = _BucketPadder(Rewriter(graph, pool, ()), backends, functools.cache(precisions))
    return padder.b.sweep(padder.replace)


def _is_ragged(stored: int, true: int) -> bool:
    return stored == true and is_symbolic([true])


class _BucketPadder:
    def __init__(
        self, b: Rewriter, backends: Capabilities, precisions: Callable[[], Precisions]
    ) -> None:
        self.b, self._backends, self._precisions = b, backends, precisions
        self._at_capacity: dict[Value, Value] = {}  # by old value

    def replace(self, node: Node) -> Value | None:
        op, y = node.op, node.output
        inputs = [self.b.new.get(x, x) for x in node.inputs]
        large = None
        if isinstance(op, ops.Elementwise):
            large = self._pointwise(node, inputs)
        elif y.dtype not in FLOATS:
            return None
        elif isinstance(op, ops.Conv | ops.ConvTranspose):
            large = self._convolution(node, *inputs)
        elif isinstance(op, ops.MatMul):
            large = self._matmul(*inputs)
        elif isinstance(op, ops.Attention) and not self._backends.reads_true_sizes(node):
            large = self._attention(op, *inputs)
        if not large or large.shape == y.shape:
            return large
        self._at_capacity[y] = large
        return self.b.emit(ops.Slice((0,) * y.rank, (1,) * y.rank, y.shape), large)

    def _padded(self, x: Value, axes: Iterable[int], fill: float = 0) -> Value:
        after = [0] * x.rank
        for axis in axes:
            after[axis] = capacity(x.shape[axis]) - x.shape[axis]
        if isinstance(x.op, ops.Pad) and x.node and scalar(x.node.inputs[1]) == fill:
            both = tuple(map(operator.add, x.op.after, after))
            return self.b.pad(x.source, x.op.before, both, fill)
        return self.b.pad(x, (0,) * x.rank, tuple(after), fill)

    def _convolution(self, node: Node, x: Value, w: Value) -> Value | None:
        op = node.op
        assert isinstance(op, ops.Conv | ops.ConvTranspose)
        window = op.window
        if not is_symbolic(x.shape[2:]):
            return None
        if (isinstance(op, ops.Conv) and window.is_pointwise) or self._runs_at_true_sizes(node):
            return None
        if not is_symbolic(window.before + window.after):
            # With no padding at the far end, no true result reads the border, so any will do.
            large = self._at_capacity.get(node.inputs[0])
            if large and isinstance(op, ops.Conv) and not any(window.after):
                if not any(map(_is_ragged, large.shape[2:], x.shape[2:])):
                    return self.b.emit(op, large, w)
            return self.b.emit(op, self._padded(x, range(2, x.rank)), w)
        # Padding that depends on the size, as SAME does with a stride, joins the border.
        axes = zip(window.before, x.shape[2:], window.after, strict=True)
        after = [capacity(before + n + after) - before - n for before, n, after in axes]
        none = (0,) * window.rank
        bare = dataclasses.replace(op, window=dataclasses.replace(window, before=none, after=none))
        return self.b.emit(bare, self.b.pad(x, (0, 0, *window.before), (0, 0, *after)), w)

    def _runs_at_true_sizes(self, node: Node) -> bool:
        if not self._backends.reads_true_sizes(node):
            return False
        kept = None if is_depthwise(node) else self._precisions().kept.get(node)
        return not (kept and kept.exact)

    def _matmul(self, a: Value, b: Value) -> Value | None:
        own_axes = (-2, -1) if b.rank > 2 else (-1,)
        if not is_symbolic((*b.shape[-2:], *(a.shape[axis] for axis in own_axes))):
            return None
        return self.b.emit(ops.MatMul(), self._padded(a, own_axes), self._padded(b, (-2, -1)))

    def _attention(
        self, op: ops.Attention, q: Value, k: Value, v: Value, mask: Value | None = None
    ) -> Value | None:
        queries, keys = q.shape[2], k.shape[2]
        if not is_symbolic((queries, keys)):
            return None
        if not mask and is_symbolic([keys]) and not (op.causal and queries == keys):
            mask = self.b.full((1, 1, 1, keys), 0, FLOAT32)
        masks = [self._padded(mask, (2, 3), op.HIDDEN)] if mask else []
        return self.b.emit(op, self._padded(q, [2]), *map(self._with_spare_rows, (k, v)), *masks)

    def _with_spare_rows(self, x: Value) -> Value:
        """A state's cache needs no copy: the rows after its end are there, and finite."""
        if x.op != ops.Append(2, x.shape[2], in_place=True) or is_symbolic(
            with_axis(x.shape, 2, 0)
        ):
            return self._padded(x, [2])
        return self.b.emit(
            ops.Slice((0,) * 4, (1,) * 4, with_axis(x.shape, 2, capacity(x.shape[2]))), x
        )

    def _pointwise(self, node: Node, inputs: list[Value]) -> Value | None:
        y = node.output
        large = {x: self._at_capacity[x] for x in node.inputs if x in self._at_capacity}
        shapes = {large[x].shape for x in large if x.shape == y.shape}
        if len(shapes) != 1 or node.op.name == "checked_index":
            return None
        (shape,) = shapes
        grown = [axis for axis in range(y.rank) if shape[axis] != y.shape[axis]]
        for position, x in enumerate(node.inputs):
            if x in large and x.shape == y.shape:
                inputs[position] = large[x]
            elif any(with_rank(x.shape, y.rank)[axis] != 1 for axis in grown):
                return None
        return self.b.emit(node.op, *inputs)
