"""Gives every value a storage type and strides, and copies only where a reader cannot cope.

Readers' wishes flow backwards, so that a producer can write the order that is wanted. Layouts
then flow forwards: views take no time, and pointwise ops keep their operand's order.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from onnx2cudnn._compile.analysis.precision import Precisions, narrow_dtype
from onnx2cudnn._compile.passes.layout.orders import (
    HEADS_INSIDE_TOKENS,
    Epilogues,
    fixed_order,
    leading_operand,
    samples_vectors,
)
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import Cache, grows_in_place, is_cache, outermost
from onnx2cudnn._ir.constants import Constant, Weight, magnitude
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.layout import Layout, channels_last
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.products import is_8_bit, matrix_strides, takes_pitched, tensor_core_operands
from onnx2cudnn._ir.types import FLOAT16, FLOAT32, INT64, NARROW_FLOATS, Array, DType, Shape

_LARGEST_NARROW_BIAS = 16  # which float16 rounds no more than it does scores of that size


def assign_layouts(
    graph: Graph, options: Options, precisions: Precisions, kept: Collection[int]
) -> Graph:
    """Outputs are row-major, but for those at the positions that a state has `kept`."""
    return _Assigner(graph, options, precisions).run(kept)


def _row_major(value: Value) -> Shape:
    return tuple(range(value.rank))


def _wanted_order(node: Node, position: int) -> Shape:
    """The order in which a tensor core op best reads its operand at this position."""
    x = node.inputs[position]
    if isinstance(node.op, ops.Conv | ops.ConvTranspose):
        return channels_last(x.rank)
    if isinstance(node.op, ops.Attention) and node.op.packed:
        return HEADS_INSIDE_TOKENS
    if isinstance(node.op, ops.MatMul) and position and (isinstance(x, Constant) or is_8_bit(node)):
        return (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    return _row_major(x)


def _is_readable(node: Node, position: int, x: Value) -> bool:
    """Whether a tensor core op can read `x` where it lies."""
    layout = x.layout
    if layout.alignment < 16 or is_symbolic([layout.offset]):
        return False
    if isinstance(node.op, ops.MatMul) and not x.is_symbolic and not is_8_bit(node):
        return matrix_strides(x, position == 0 and node.inputs[1].rank == 2) is not None
    if isinstance(node.op, ops.Attention):
        if node.op.packed and layout.strides[0] != x.shape[2] * layout.strides[2]:
            return False  # slots must be evenly spaced
        outer = zip(layout.strides[:-1], x.shape, strict=False)
        return layout.strides[-1] == 1 and all(s > 0 and s % 8 == 0 for s, n in outer if n != 1)
    is_pitched = position == 0 and takes_pitched(node, layout, x.shape)
    return is_pitched or layout.is_dense(x.shape, _wanted_order(node, position))


def _index_facts(indices: Array) -> tuple[int, int, Shape]:
    """The least, the greatest, and the shape that broadcasts to them all."""
    for axis in range(indices.ndim - 1):
        if (indices == (first := indices.take([0], axis))).all():
            indices = first
    return int(indices.min()), int(indices.max()), indices.shape


def _layout_of_indices(indices: Constant, size: int) -> Layout:
    """Those that are all in range have no sign, and few bits. A kernel need not check them."""
    signed = indices.dtype if indices.dtype.kind == "i" else INT64
    if not indices.size or indices.is_vast:
        return Layout.dense(signed, indices.shape)
    least, most, shape = indices.fact(_index_facts)
    if is_symbolic([size]) or not 0 <= least <= most < size:
        return Layout.dense(signed, shape)
    return Layout.dense(np.min_scalar_type(most), shape)


def _would_cut_across_rows(node: Node, order: Shape) -> bool:
    """A layer norm needs its rows whole, and a reduction's order says nothing of its operand's.

    A reshape before it must still get some wish, or its source may take one that needs a copy.
    """
    op, last = node.op, node.output.rank - 1
    is_across = isinstance(op, ops.Norm) and op.axes == (last,) and order[-1] != last
    is_free = isinstance(op, ops.Reduce) and not isinstance(node.inputs[0].op, ops.Reshape)
    return is_across or is_free


def _wishes(graph: Graph) -> dict[Value, Shape]:
    wishes: dict[Value, Shape] = {}
    outputs = set(graph.outputs)
    for node in reversed(graph.nodes):
        y, op = node.output, node.op
        if y in outputs:
            wishes.setdefault(y, _row_major(y))
        if isinstance(op, ops.Keep):
            wishes[y.source] = outermost(op.axis, y.rank)
        elif operands := tensor_core_operands(node):
            wishes.update((x, _wanted_order(node, i)) for i, x in enumerate(operands))
        elif samples_vectors(node):
            image, points = node.inputs
            wishes |= {image: channels_last(y.rank), points: _row_major(points)}
        elif (order := wishes.get(y)) is None or _would_cut_across_rows(node, order):
            continue
        elif isinstance(op, ops.Transpose):
            wishes.setdefault(y.source, tuple(op.permutation[axis] for axis in order))
        elif isinstance(op, ops.Reshape):
            layout = Layout.dense(y.dtype, y.shape, order).reshaped(y.shape, y.source.shape)
            wishes.setdefault(y.source, layout.order if layout else _row_major(y.source))
        elif isinstance(op, ops.Gather) and (extra := node.inputs[1].rank - 1) > 0:
            merged = (axis if axis < op.axis else max(axis - extra, op.axis) for axis in order)
            wishes.setdefault(node.inputs[0], tuple(dict.fromkeys(merged)))
        else:
            for x in node.inputs:
                if x.rank == y.rank:
                    wishes.setdefault(x, order)
    return wishes


class _Assigner:
    def __init__(self, graph: Graph, options: Options, precisions: Precisions) -> None:
        self._graph = graph
        self._narrow_dtype = narrow_dtype(options)
        self._narrow, self._kept = precisions.narrow, precisions.kept
        self._wishes = _wishes(graph)
        self._new: dict[Value, Value] = {}
        self._copies: dict[tuple[Value, Layout], Value] = {}
        self._epilogues = Epilogues()  # of the new graph

    def run(self, kept: Collection[int]) -> Graph:
        graph = self._graph
        for x in graph.inputs:
            self._new[x] = x
            if not isinstance(x, Cache):
                self._new[x] = Value(x.type)
                self._new[x].layout = Layout.dense(x.dtype, x.shape)
        for node in graph.nodes:
            if isinstance(node.op, ops.Keep):
                self._new[node.output] = self._kept_form(node.output, node.op.axis)
            else:
                self._new.update(zip(node.outputs, self._place(node).outputs, strict=True))
        outputs = [
            self._new[y] if position in kept else self._returned(y)
            for position, y in enumerate(graph.outputs)
        ]
        return Graph([self._new[x] for x in graph.inputs], outputs)

    def _kept_form(self, y: Value, axis: int) -> Value:
        """What has been rounded already gains nothing from a wider cache."""
        x = y.source
        storage = min(self._storage(y), self._new[x].layout.dtype, key=lambda dtype: dtype.itemsize)
        return self._dense(x, storage, outermost(axis, y.rank), fresh=is_cache(x.root))

    def _returned(self, y: Value) -> Value:
        return self._dense(y, y.dtype, _row_major(y), fresh=is_cache(y.root))

    def _storage(self, value: Value) -> DType:
        if grows_in_place(value):
            return value.source.layout.dtype
        if isinstance(value.op, ops.DynamicQuantize):
            return value.dtype
        return self._narrow_dtype if self._narrow_dtype and value in self._narrow else value.dtype

    def _dense(self, old: Value, dtype: DType, order: Shape, fresh: bool = False) -> Value:
        """`old` in just this layout: as it is, as a weight, or as a copy."""
        layout = Layout.dense(dtype, old.shape, order)
        if isinstance(old, Constant):
            return Weight(old, layout)
        x = self._new[old]
        if x.layout[:2] == layout[:2] and not fresh and not is_symbolic([x.layout.offset]):
            return x
        if (x, layout) not in self._copies:
            lineage = x.node.lineage if x.node and isinstance(x.op, ops.View) else ()
            copy = self._copies[x, layout] = Node(ops.Copy(), [x], lineage).output
            copy.layout = layout
        return self._copies[x, layout]

    def _place(self, old: Node) -> Node:
        op, y = old.op, old.output
        if isinstance(op, ops.View):
            return self._place_view(old, op)
        operands = tensor_core_operands(old)
        inputs = [self._tensor_core_operand(old, i) for i in range(len(operands))]
        inputs += [self._operand(old, x) for x in old.inputs[len(operands) :]]
        node = Node(op, inputs, old.lineage)
        node.kept = self._kept.get(old)
        order = self._result_order(node, self._wishes.get(y))
        for before, result in zip(old.outputs, node.outputs, strict=True):
            fits = result.rank == y.rank
            result.layout = Layout.dense(
                self._storage(before), result.shape, order if fits else None
            )
        self._epilogues.add(node)
        return node

    def _place_view(self, old: Node, op: ops.View) -> Node:
        (source,) = old.inputs
        if isinstance(source, Constant):  # the view is symbolic, or it would have been folded
            x = self._dense(source, source.dtype, _row_major(source))
        else:
            x = self._new[source]
        if (layout := op.relayout(x.layout, x.shape)) is None:
            x = self._dense(source, x.layout.dtype, self._wishes.get(source, _row_major(x)))
            if op.relayout(x.layout, x.shape) is None:
                x = self._dense(source, x.layout.dtype, _row_major(x))
            layout = op.relayout(x.layout, x.shape)
        # Dense elements take any shape, even if only a guard says that their numbers are equal.
        layout = layout or Layout.dense(x.layout.dtype, old.output.shape)._replace(
            offset=x.layout.offset
        )
        node = Node(op, [x], old.lineage)
        node.output.layout = layout
        return node

    def _tensor_core_operand(self, node: Node, position: int) -> Value:
        old = node.inputs[position]
        dtype = old.dtype if is_8_bit(node) else self._storage(node.output)
        x = self._new.get(old)
        if x and x.layout.dtype == dtype and _is_readable(node, position, x):
            return x
        return self._dense(old, dtype, _wanted_order(node, position), fresh=True)

    def _operand(self, node: Node, x: Value) -> Value:
        if isinstance(node.op, ops.Attention) and x in node.op.lengths(node.inputs):
            return self._dense(x, x.dtype, _row_major(x))
        if isinstance(node.op, ops.Attention | ops.KeySpans):  # a mask is read with keys adjacent
            if isinstance(x, Constant) and not x.rank:
                return x
            mask = self._new.get(x)
            if mask and (mask.layout.strides[-1] == 1 or mask.shape[-1] == 1):
                return mask
            if isinstance(x, Constant) and self._takes_narrow_bias(node, x):
                return self._dense(x, FLOAT16, _row_major(x))
            return self._dense(x, x.dtype, _row_major(x))
        if samples_vectors(node) and x is node.inputs[0]:
            return self._dense(
                x, self._new[x].layout.dtype if x in self._new else x.dtype, channels_last(x.rank)
            )
        if isinstance(node.op, ops.DynamicQuantize):  # it walks memory, in any order of axes
            stored = self._new[x].layout
            return self._dense(x, stored.dtype, stored.order, fresh=stored.alignment < 16)
        if not isinstance(x, Constant):
            return self._new[x]
        if x.size == 1:
            return x
        if isinstance(node.op, ops.Gather | ops.GatherElements) and x is node.inputs[1]:
            return Weight(x, _layout_of_indices(x, node.inputs[0].shape[node.op.axis]))
        if isinstance(node.op, ops.Gather) and x is node.inputs[0] and x.rank > 2:
            return self._dense(x, self._storage(node.output), _row_major(x))  # as a product has it
        # cuDNN and cuBLAS want a bias or a residual stored as the result is.
        beside = [self._new[other] for other in node.inputs if not isinstance(other, Constant)]
        for other in beside if node.op.name == "add" else ():
            if other in self._epilogues and other.layout.dtype == self._storage(node.output):
                order = other.layout.order if x.rank == other.rank else _row_major(x)
                return self._dense(x, other.layout.dtype, order)
        return self._dense(x, x.dtype, _row_major(x))

    def _takes_narrow_bias(self, node: Node, x: Constant) -> bool:
        """A learned bias is a weight like any other, and every row of the batch loads it again."""
        op = node.op
        if not (isinstance(op, ops.Attention) and op.raw_mask) or op.has_spans or x.is_vast:
            return False
        if any(step.name not in ("add", "where") for step, _ in op.mask.steps):
            return False
        is_large = x.dtype == FLOAT32 and 1 not in x.shape[2:]
        is_narrow = self._storage(node.output) in NARROW_FLOATS
        return is_large and is_narrow and x.fact(magnitude) <= _LARGEST_NARROW_BIAS

    def _result_order(self, node: Node, wish: Shape | None) -> Shape:
        op, inputs, y = node.op, node.inputs, node.output
        if (order := fixed_order(node)) is not None:
            return order
        if leader := leading_operand(node, self._epilogues):
            return leader.layout.order
        if wish is not None:
            return wish
        variables = [x for x in inputs if not isinstance(x, Constant | Weight)]
        if isinstance(op, ops.Elementwise):
            variables = [x for x in variables if x.shape == y.shape]
        if isinstance(op, ops.Gather) and inputs[0] in variables:
            order, extra = inputs[0].layout.order, inputs[1].rank - 1
            spans = {axis: [axis + extra if axis > op.axis else axis] for axis in order}
            spans[op.axis] = list(range(op.axis, op.axis + extra + 1))
            return tuple(new for axis in order for new in spans[axis])
        return next((x.layout.order for x in variables if x.rank == y.rank), _row_major(y))
