"""Cuts a projection in two, where one half of its result gates the other.

    a, b = split(x @ w);  a * gelu(b)  ->  (x @ w1) * gelu(x @ w2)

The gate is then an epilogue, and no longer a pass of its own over the whole result.
"""

from __future__ import annotations

import numpy as np

from onnx2cudnn._compile.analysis.chains import chain, sole_reader
from onnx2cudnn._compile.passes.fuse.projections import projection_of
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.types import FLOATS, with_axis

_LEAST_COLUMNS = 64  # of a half


def split_gates(graph: Graph, pool: ConstantPool) -> Graph:
    halves = {
        half: (node.inputs[0], projection)
        for node in graph.nodes
        if (projection := projection_of(graph, node))
        for half in _gating_halves(graph, projection.result)
    }
    if not halves:
        return graph
    b = Rewriter(graph, pool, ())

    def replace(half: Node) -> Value | None:
        if half not in halves:
            return None
        assert isinstance(half.op, ops.Slice)
        x, (whole, w, bias) = halves[half]
        taken = b.constant(half.op.starts[-1] + np.arange(half.output.shape[-1]))

        def columns(constant: Value) -> Value:
            return b.emit(ops.Gather(constant.rank - 1), constant, taken)

        b.absorb_between(whole, x)
        y = b.matmul(b.new.get(x, x), columns(w))
        return b.add(y, columns(bias)) if bias else y

    return b.sweep(replace)


def _gating_halves(graph: Graph, y: Value) -> list[Node]:
    """The two slices that alone read `y`, if pointwise ops lead them to meet."""
    last, width, readers = y.rank - 1, y.shape[-1] // 2, list(graph.readers.get(y, ()))
    if y.dtype not in FLOATS or width % 8 or width < _LEAST_COLUMNS:
        return []
    starts = (with_axis((0,) * y.rank, last, start) for start in (0, width))
    wanted = {ops.Slice(at, (1,) * y.rank, with_axis(y.shape, last, width)) for at in starts}
    if y in graph.outputs or len(readers) != 2 or {half.op for half in readers} != wanted:
        return []

    def pointwise_result(x: Value) -> Value | None:
        reader = sole_reader(graph, x)
        return reader.output if reader and isinstance(reader.op, ops.Elementwise) else None

    first, second = (chain(half.output, pointwise_result)[-1] for half in readers)
    return readers if first is second else []
