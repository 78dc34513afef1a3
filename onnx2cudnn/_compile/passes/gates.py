"""Cuts a projection in two, where one half of its result gates the other.

    a, b = split(x @ w);  a * gelu(b)  ->  (x @ w1) * gelu(x @ w2)

The gate is then an epilogue, and no longer a pass of its own over the whole result.
"""

from __future__ import annotations

import numpy as np

from onnx2cudnn._compile.passes.matching import either_order
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.types import FLOATS, with_axis

_LEAST_COLUMNS = 64  # of a half, which is also a whole number of 16 bytes


def split_gates(graph: Graph, pool: ConstantPool) -> Graph:
    products = (node for node in graph.nodes if isinstance(node.op, ops.MatMul))
    halves = {half: node for node in products for half in _gating_halves(graph, node)}
    if not halves:
        return graph
    b = Rewriter(graph, pool, ())

    def replace(half: Node) -> Value | None:
        if half not in halves:
            return None
        assert isinstance(half.op, ops.Slice)
        (whole,), product = half.inputs, halves[half]
        x, w = product.inputs
        taken = b.constant(half.op.starts[-1] + np.arange(half.output.shape[-1]))

        def columns(constant: Value) -> Value:
            return b.emit(ops.Gather(constant.rank - 1), constant, taken)

        b.absorb_between(whole, x)
        y = b.matmul(b.new.get(x, x), columns(w))
        if whole.node and whole.node is not product:
            y = b.add(y, columns(whole.node.operand_beside(product.output)))
        return y

    return b.sweep(replace)


def _gating_halves(graph: Graph, product: Node) -> list[Node]:
    """The two slices that alone read a product and its bias, if pointwise ops lead them to meet."""
    w, y = product.inputs[1], product.output
    width = y.shape[-1] // 2
    if not isinstance(w, Constant) or w.rank != 2 or w.dtype not in FLOATS:
        return []
    if y.shape[-1] % 16 or width < _LEAST_COLUMNS:
        return []
    if add := _only_reader(graph, y):
        biases = (bias for x, bias in either_order(add.output, "add") if x is y)
        if not any(
            isinstance(c, Constant) and (c.size,) == c.shape[-1:] == w.shape[1:] for c in biases
        ):
            return []
        y = add.output
    last, readers = y.rank - 1, list(graph.readers.get(y, ()))
    wanted = {
        ops.Slice(
            with_axis((0,) * y.rank, last, start), (1,) * y.rank, with_axis(y.shape, last, width)
        )
        for start in (0, width)
    }
    if y in graph.outputs or len(readers) != 2 or {half.op for half in readers} != wanted:
        return []
    first, second = (_pointwise_chain(graph, half.output) for half in readers)
    return readers if first & second else []


def _only_reader(graph: Graph, x: Value) -> Node | None:
    readers = set(graph.readers.get(x, ()))
    return readers.pop() if len(readers) == 1 and x not in graph.outputs else None


def _pointwise_chain(graph: Graph, x: Value) -> set[Node]:
    chain = set()
    while (reader := _only_reader(graph, x)) and isinstance(reader.op, ops.Elementwise):
        chain.add(reader)
        x = reader.output
    return chain
