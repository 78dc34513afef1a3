"""Pads attention's heads in the weights of the products around it, so that no step has to.

    attention(pad(heads of x @ w))     ->  attention(heads of x @ (w with more columns))
    (heads of slice(attention)) @ w    ->  (heads of attention) @ (w with more rows)

Tensor cores need a head's width to be a multiple of 8. The new columns and rows are zero, so an
infinity in `x` makes NaN of the padding. That is allowed only where the result is NaN anyway.
"""

from __future__ import annotations

from typing import NamedTuple

from onnx2cudnn._compile.analysis.chains import chain, reachable
from onnx2cudnn._compile.analysis.matching import operands, sole_variable
from onnx2cudnn._compile.passes.layout.padding import Padding, Twin, propagate
from onnx2cudnn._compile.passes.quantise.codes import coded_weights
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, ConstantPool, scalar
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Graph, Node, Value

_MOST_STEPS = 7  # of bias, norm and rotation between a projection and attention


class _Route(NamedTuple):
    """From a projection to attention's pad, or from attention's slice to a projection."""

    first: Node
    between: list[Node]  # views, biases and scales
    last: Node
    padding: Padding


def pad_heads(graph: Graph, pool: ConstantPool) -> Graph:
    b = Rewriter(graph, pool, ())
    starting: dict[Node, list[_Route]] = {}
    for node in graph.nodes:
        if route := _route_to(b, graph, node):
            starting.setdefault(route.first, []).append(route)
    starting = {first: routes for first, routes in starting.items() if _is_closed(graph, routes)}
    on_route = {
        node for routes in starting.values() for r in routes for node in (*r.between, r.last)
    }
    twins: dict[Value, Twin] = {}

    def replace(node: Node) -> Value | None:
        x = node.inputs[0]
        if node in starting:  # a product that also ends a route is padded only for this one
            padding, wide = starting[node][0].padding, b.new.get(x, x)
            if isinstance(node.op, ops.MatMul):
                wide = b.matmul(wide, padding.apply(b, node.inputs[1]))
            twins[node.output] = Twin(wide, padding)
        elif node not in on_route:
            return None
        elif isinstance(node.op, ops.MatMul):
            return b.matmul(twins[x].value, twins[x].padding.cancelling(b, node.inputs[1], 0))
        elif isinstance(node.op, ops.Pad):
            b.absorb(twins[x].value)
            return twins[x].value
        elif twin := propagate(b, node, twins):
            twins[node.output] = twin
        return None

    return b.sweep(replace) if starting else graph


def _route_to(b: Rewriter, graph: Graph, last: Node) -> _Route | None:
    is_pad = isinstance(last.op, ops.Pad) and _pads_heads(graph, last)
    if not (is_pad or isinstance(last.op, ops.MatMul)):
        return None
    source, *results = reversed(chain(last.inputs[0], _under_view_or_affine))
    nodes = [y.node for y in results if y.node]
    if is_pad:
        if not (source.node and _has_plain_weights(b, source.node)):
            return None
        if not _infinity_gives_nan(graph, last.output, source.source):
            return None
        first, narrow, wide = source.node, last.inputs[0], last.output
    elif nodes and _cuts_heads(nodes[0]) and _has_plain_weights(b, last):
        first, narrow, wide = nodes.pop(0), results[0], source
    else:
        return None
    padding = Padding(-1, narrow.shape[-1], wide.shape[-1], "zeros")
    views = (node for node in nodes if isinstance(node.op, ops.View))
    if is_symbolic([padding.width, padding.padded]):
        return None
    return (
        _Route(first, nodes, last, padding) if all(map(padding.keeps_blocks_whole, views)) else None
    )


def _under_view_or_affine(y: Value) -> Value | None:
    """What `y` rearranges, or gives a bias or a scale along its last axis."""
    if isinstance(y.op, ops.Reshape | ops.Transpose | ops.Slice):
        return y.source
    if not (y.node and y.node.op.name in ("add", "mul") and (x := sole_variable(y.node))):
        return None
    constant = y.node.operand_beside(x)
    return x if constant.shape[-1:] in ((), (constant.size,)) and x.shape == y.shape else None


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
    """Whether `y` is a projection of `x`, or of its sum with, say, a position embedding."""

    def before(value: Value) -> list[Value]:
        if not value.node or isinstance(value.op, ops.MatMul):
            return []
        return [operand.root for operand in value.node.inputs]

    near = reachable(y.root, before, _MOST_STEPS)
    inputs = (value.source.root for value in near if isinstance(value.op, ops.MatMul))
    return any(x is term.root for each in inputs for term in (each, *operands(each, "add")))


def _cuts_heads(node: Node) -> bool:
    x, op = node.inputs[0], node.op
    if not (isinstance(op, ops.Slice) and isinstance(x.op, ops.Attention)):
        return False
    return op.shape[:-1] == x.shape[:-1] and {*op.starts} == {0} and {*op.steps} == {1}


def _has_plain_weights(b: Rewriter, node: Node) -> bool:
    w = node.inputs[-1]
    is_product = isinstance(node.op, ops.MatMul) and isinstance(w, Constant) and w.rank == 2
    return is_product and not coded_weights(b, w)


def _is_closed(graph: Graph, routes: list[_Route]) -> bool:
    """Whether nothing else needs the unpadded heads, so that no product would run twice."""
    members = {node for route in routes for node in (*route.between, route.last)}
    values = {node.output for route in routes for node in (route.first, *route.between)}
    is_private = all(members.issuperset(graph.readers[y]) for y in values)
    agree = len({route.padding for route in routes}) == 1
    return is_private and agree and values.isdisjoint(graph.outputs)
