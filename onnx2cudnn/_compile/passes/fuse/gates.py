"""Cuts a projection or a convolution in two, where one half of its result gates the other.

    a, b = split(x @ w);  a * gelu(b)  ->  (x @ w1) * gelu(x @ w2)

The gate is then an epilogue, and no longer a pass of its own over the whole result.
"""

from __future__ import annotations

import numpy as np

from onnx2cudnn._compile.analysis.chains import chain, sole_reader
from onnx2cudnn._compile.passes.fuse.projections import Projection, projection_of, with_bias
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.products import channels_from_end
from onnx2cudnn._ir.types import FLOATS, with_axis

_LEAST_COLUMNS = 64  # of a half


def split_gates(graph: Graph, pool: ConstantPool) -> Graph:
    halves = {
        half: (node, projection)
        for node in graph.nodes
        if (projection := projection_of(graph, node) or _convolution_of(graph, node))
        for half in _gating_halves(graph, projection.result, channels_from_end(node))
    }
    if not halves:
        return graph
    b = Rewriter(graph, pool, ())

    def replace(half: Node) -> Value | None:
        if half not in halves:
            return None
        assert isinstance(half.op, ops.Slice)
        product, (whole, w, bias) = halves[half]
        x, axis = product.inputs[0], channels_from_end(product)
        taken = b.constant(half.op.starts[axis] + np.arange(half.output.shape[axis]))
        b.absorb_between(whole, x)
        columns = b.emit(ops.Gather(0 if isinstance(product.op, ops.Conv) else 1), w, taken)
        y = b.emit(product.op, b.new.get(x, x), columns)
        return b.add(y, b.emit(ops.Gather(bias.axis(axis)), bias, taken)) if bias else y

    return b.sweep(replace)


def _convolution_of(graph: Graph, node: Node) -> Projection | None:
    return with_bias(graph, node) if isinstance(node.op, ops.Conv) and node.op.groups == 1 else None


def _gating_halves(graph: Graph, y: Value, axis: int) -> list[Node]:
    """The two slices that alone read `y`, if pointwise ops lead them to meet."""
    axis, width, readers = y.axis(axis), y.shape[axis] // 2, list(graph.readers.get(y, ()))
    if y.dtype not in FLOATS or width % 8 or width < _LEAST_COLUMNS:
        return []
    starts = (with_axis((0,) * y.rank, axis, start) for start in (0, width))
    wanted = {ops.Slice(at, (1,) * y.rank, with_axis(y.shape, axis, width)) for at in starts}
    if y in graph.outputs or len(readers) != 2 or {half.op for half in readers} != wanted:
        return []

    def pointwise_result(x: Value) -> Value | None:
        reader = sole_reader(graph, x)
        return reader.output if reader and isinstance(reader.op, ops.Elementwise) else None

    first, second = (chain(half.output, pointwise_result)[-1] for half in readers)
    return readers if first is second else []
