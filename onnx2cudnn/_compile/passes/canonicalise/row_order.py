"""Has a matrix product take its rows in the order that they are stored in.

    transpose(x) @ w  ->  transpose(x @ w), where the transpose only reorders rows

PyTorch's attention puts the tokens before the batch, and afterwards puts them back. Once the
transposes have passed its products they cancel, or attention reads through them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

from onnx2cudnn._compile.passes.layout.orders import NaturalLayouts
from onnx2cudnn._compile.passes.rewriter import Rewriter, Rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.products import tensor_core_operands
from onnx2cudnn._ir.types import inverse


def rules(graph: Graph) -> list[Rule]:
    layouts, last = NaturalLayouts(), _last_weights(graph)
    return [Rule(["matmul"], functools.partial(take_rows_as_stored, layouts=layouts, last=last))]


def take_rows_as_stored(
    b: Rewriter, node: Node, layouts: NaturalLayouts, last: Collection[Value]
) -> Value | None:
    """`last` has the weights of the products whose rows must be put back in order for an output."""
    (x, w), y = node.inputs, node.output
    if not isinstance(w, Constant) or w.rank != 2:
        return None
    unmerged = x.source if isinstance(x.op, ops.Reshape) else x
    terms, columns = w.shape
    count = next((n for n in range(unmerged.rank) if math.prod(unmerged.shape[n:]) == terms), 0)
    if count < 2:
        return None
    layout = layouts[unmerged]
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


def _last_weights(graph: Graph) -> set[Value]:
    """The weights of the products from which no other product lies on the way to an output."""
    reaching, weights = set(graph.outputs), set()
    for node in reversed(graph.nodes):
        if node.output in reaching and not tensor_core_operands(node):
            reaching.update(x for x in node.inputs if x.size == node.output.size)
        elif node.output in reaching:
            weights.add(node.inputs[1])
    return weights
