"""Pads attention's heads in the weights of the products around it, so that no step has to.

    attention(pad(heads of x @ w))     ->  attention(heads of x @ (w with more columns))
    (heads of slice(attention)) @ w    ->  (heads of attention) @ (w with more rows)

Tensor cores need a head's width to be a multiple of 8. The new columns and rows are zero, so an
infinity in `x` makes NaN of the padding. That is allowed only where the result is NaN anyway.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onnx2cudnn._compile.analysis.matching import operands
from onnx2cudnn._compile.passes.quantise.codes import coded_weights
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, ConstantPool, scalar
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.types import with_axis

_MOST_STEPS = 8  # of bias, norm and rotation between a projection and attention


class _Heads(NamedTuple):
    """They lie side by side along a last axis."""

    width: int
    padded: int

    def widened(self, size: int) -> int:
        return size // self.width * self.padded


def pad_heads(graph: Graph, pool: ConstantPool) -> Graph:
    b = Rewriter(graph, pool, ())
    ways: dict[Node, list[tuple[_Heads, list[Node]]]] = {}  # by their first node
    for heads, nodes in _ways(b, graph):
        ways.setdefault(nodes[0], []).append((heads, nodes))
    ways = {first: group for first, group in ways.items() if _is_closed(graph, group)}
    # A product may end one way and start another. It is then padded for the second.
    moved = {node: heads for group in ways.values() for heads, nodes in group for node in nodes}
    twins: dict[Value, Value] = {}

    def replace(node: Node) -> Value | None:
        if not (heads := moved.get(node)):
            return None
        x = _variable(node)
        if node in ways and isinstance(node.op, ops.MatMul):
            twins[node.output] = b.matmul(b.new.get(x, x), _spread(b, node.inputs[1], 1, heads))
        elif node in ways:
            twins[node.output] = b.new[x]
        elif isinstance(node.op, ops.MatMul):
            return b.matmul(twins[x], _spread(b, node.inputs[1], 0, heads))
        elif isinstance(node.op, ops.Pad):
            b.absorb(twins[x])
            return twins[x]
        else:
            twins[node.output] = _on_twin(b, node, twins[x], heads)
        return None

    return b.sweep(replace) if moved else graph


def _ways(b: Rewriter, graph: Graph) -> Iterator[tuple[_Heads, list[Node]]]:
    """From a product to a pad that attention reads, and from a slice of attention to a product."""
    for last in graph.nodes:
        if isinstance(last.op, ops.Pad) and _pads_heads(graph, last):
            source, nodes = _way_to(last)
            heads = _Heads(last.inputs[0].shape[-1], last.output.shape[-1])
            if not (source.node and _has_plain_weights(b, source.node)):
                continue
            if not _infinity_gives_nan(graph, last.output, source.source):
                continue
            nodes.insert(0, source.node)
        elif isinstance(last.op, ops.MatMul):
            source, nodes = _way_to(last)
            if not (_cuts_heads(nodes[0]) and _has_plain_weights(b, last)):
                continue
            heads = _Heads(nodes[0].output.shape[-1], source.shape[-1])
        else:
            continue
        if not is_symbolic(heads) and all(_keeps_whole(node, heads) for node in nodes[1:-1]):
            yield heads, nodes


def _pads_heads(graph: Graph, pad: Node) -> bool:
    assert isinstance(pad.op, ops.Pad)
    is_read = any(isinstance(r.op, ops.Attention) for r in graph.readers.get(pad.output, ()))
    others = pad.op.before + pad.op.after[:-1]
    return is_read and all(size == 0 for size in others) and scalar(pad.inputs[1]) == 0


def _infinity_gives_nan(graph: Graph, heads: Value, x: Value) -> bool:
    """Whether an infinity in `x`, of which `heads` are a projection, gives NaN in all attention.

    It does in a query, or in both a key and its value. An infinite value alone may pass through.
    """
    for node in graph.readers[heads]:
        if isinstance(node.op, ops.Attention) and heads in node.inputs[1:3]:
            if not all(_derives_from(operand, x.root) for operand in node.inputs[1:3]):
                return False
    return True


def _derives_from(y: Value, x: Value) -> bool:
    """Whether `y` is computed from `x` by one product, and ops that are not products."""
    values = {y}
    for _ in range(_MOST_STEPS):
        nodes = {node for value in values if (node := value.root.node)}
        products = {node for node in nodes if isinstance(node.op, ops.MatMul)}
        if any(x is operand.root for node in products for operand in _terms(node.inputs[0])):
            return True
        values = {operand for node in nodes - products for operand in node.inputs}
    return False


def _terms(x: Value) -> tuple[Value, ...]:
    """`x`, and the terms of a sum such as that with a position embedding."""
    return x, *operands(x.root, "add")


def _cuts_heads(node: Node) -> bool:
    x, op = node.inputs[0], node.op
    if not (isinstance(op, ops.Slice) and isinstance(x.op, ops.Attention)):
        return False
    return op.shape[:-1] == x.shape[:-1] and {*op.starts} == {0} and {*op.steps} == {1}


def _has_plain_weights(b: Rewriter, node: Node) -> bool:
    w = node.inputs[-1]
    is_product = isinstance(node.op, ops.MatMul) and isinstance(w, Constant) and w.rank == 2
    return is_product and not coded_weights(b, w)


def _variable(node: Node) -> Value:
    return next((x for x in node.inputs if not isinstance(x, Constant)), node.inputs[0])


def _way_to(last: Node) -> tuple[Value, list[Node]]:
    """Back through views, biases and scales."""
    nodes = [last]
    while (x := _variable(nodes[0])).node:
        if x.node.op.name in ("add", "mul"):
            other = x.node.operand_beside(_variable(x.node))
            is_vector = isinstance(other, Constant) and other.shape[-1:] in ((), (other.size,))
            if not is_vector or _variable(x.node).shape != x.shape:
                break
        elif not isinstance(x.op, ops.Reshape | ops.Transpose | ops.Slice):
            break
        nodes.insert(0, x.node)
    return x, nodes


def _keeps_whole(node: Node, heads: _Heads) -> bool:
    op, y = node.op, node.output
    if not y.rank or (isinstance(op, ops.Transpose) and op.permutation[-1] != y.rank - 1):
        return False
    if isinstance(op, ops.Slice) and op.steps[-1] != 1:
        return False
    sizes = y.shape[-1], _variable(node).shape[-1], op.starts[-1] if type(op) is ops.Slice else 0
    return not is_symbolic(sizes) and all(size % heads.width == 0 for size in sizes)


def _is_closed(graph: Graph, group: list[tuple[_Heads, list[Node]]]) -> bool:
    """Whether nothing else needs the narrow heads, so that no product would run twice."""
    members = {node for _, nodes in group for node in nodes}
    values = {node.output for _, nodes in group for node in nodes[:-1]}
    is_private = all(members.issuperset(graph.readers[y]) for y in values)
    return is_private and values.isdisjoint(graph.outputs) and len({x for x, _ in group}) == 1


def _spread(b: Rewriter, w: Value, axis: int, heads: _Heads) -> Value:
    size, none = w.shape[axis], (0,) * (w.rank + 1)
    apart = b.reshape(w, (*w.shape[:axis], size // heads.width, heads.width, *w.shape[axis + 1 :]))
    padded = b.pad(apart, none, with_axis(none, axis + 1, heads.padded - heads.width))
    return b.reshape(padded, with_axis(w.shape, axis, heads.widened(size)))


def _on_twin(b: Rewriter, node: Node, twin: Value, heads: _Heads) -> Value:
    op, (*outer, size) = node.op, node.output.shape
    shape = (*outer, heads.widened(size))
    if isinstance(op, ops.Reshape):
        return b.reshape(twin, shape)
    if isinstance(op, ops.Slice):
        starts = (*op.starts[:-1], heads.widened(op.starts[-1]))
        return b.emit(ops.Slice(starts, op.steps, shape), twin)
    if isinstance(op, ops.Transpose):
        return b.emit(op, twin)
    other = node.operand_beside(_variable(node))
    vector = b.expand(b.reshape(other, (other.size,)), (size,))
    return b.emit(op, twin, _spread(b, vector, 0, heads))
