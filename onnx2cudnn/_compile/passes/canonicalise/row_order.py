"""Has a matrix product take its rows in the order that they are stored in.

    transpose(x) @ w  ->  transpose(x @ w), where the transpose only reorders rows

PyTorch's attention puts the tokens before the batch, and afterwards puts them back. Once the
transposes have passed its products they cancel, or attention reads through them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

from onnx2cudnn._compile.passes.layout.assignment import fixed_order
from onnx2cudnn._compile.passes.rewriter import Rewriter, Rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.products import tensor_core_operands
from onnx2cudnn._ir.types import inverse

_FARTHEST = 12  # ops between a value and the one that sets its order


def rules(graph: Graph) -> list[Rule]:
    return [Rule(["matmul"], functools.partial(take_rows_as_stored, last=_last_weights(graph)))]


def take_rows_as_stored(b: Rewriter, node: Node, last: Collection[Value]) -> Value | None:
    """`last` has the weights of the products whose rows must be put back in order for an output."""
    (x, w), y = node.inputs, node.output
    if not isinstance(w, Constant) or w.rank != 2:
        return None
    unmerged = x.source if isinstance(x.op, ops.Reshape) else x
    terms, columns = w.shape
    count = next((n for n in range(unmerged.rank) if math.prod(unmerged.shape[n:]) == terms), 0)
    if count < 2:
        return None
    layout = _likely_layout(unmerged)
    order = tuple(axis for axis in layout.order if axis < count)
    if order == tuple(range(count)):
        return None
    # Where the copy only moves to after the product, it must not grow, nor become several.
    merges_rows = unmerged.shape[:count] != x.shape[:-1]
    if (columns > terms and (merges_rows or w in last)) or (merges_rows and not b.is_exclusive(x)):
        return None

    reorder = ops.Transpose((*order, *range(count, unmerged.rank)))
    shape = reorder.permute(unmerged.shape)
    if not reorder.relayout(layout, unmerged.shape).is_dense(shape):
        return None
    rows = b.reshape(b.view(reorder, unmerged), (*shape[:count], terms))
    return b.reshape(b.transpose(b.matmul(rows, w), (*inverse(order), count)), y.shape)


def _likely_layout(x: Value, depth: int = _FARTHEST) -> Layout:
    """What the layout pass will give `x`, unless a reader asks for another. A miss costs a copy."""
    if not x.node or not depth:
        return Layout.dense(x.dtype, x.shape)
    op, order = x.node.op, fixed_order(x.node) if x is x.node.output else None
    if isinstance(op, ops.View):
        layout = op.relayout(_likely_layout(x.source, depth - 1), x.source.shape)
        return layout or Layout.dense(x.dtype, x.shape)
    if isinstance(op, ops.Elementwise | ops.Norm | ops.Softmax):
        alike = [each for each in x.node.inputs if each.node and each.shape == x.shape]
        if leader := min(alike, key=_distance_from_a_product, default=None):
            order = _likely_layout(leader, depth - 1).order
    return Layout.dense(x.dtype, x.shape, order)


def _distance_from_a_product(x: Value) -> int:
    """An epilogue's order prevails over another operand's, and a view's counts least."""
    if isinstance(x.op, ops.View):
        return 2
    producers = (x, *x.node.inputs) if x.node else ()
    return 0 if any(each.node and tensor_core_operands(each.node) for each in producers) else 1


def _last_weights(graph: Graph) -> set[Value]:
    reaching, weights = set(graph.outputs), set()
    for node in reversed(graph.nodes):
        if node.output in reaching and not tensor_core_operands(node):
            reaching.update(x for x in node.inputs if x.size == node.output.size)
        elif node.output in reaching:
            weights.add(node.inputs[1])
    return weights
