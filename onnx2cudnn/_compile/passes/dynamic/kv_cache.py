"""Makes a state's caches grow in place, and has their readers read them where they are kept.

keep(concat(cache, new), cache)  ->  append(cache, new), in place
"""

from __future__ import annotations

import dataclasses

from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import Cache, is_cache
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.graph import Graph, Node, Value


def append_in_place(graph: Graph, pool: ConstantPool) -> Graph:
    keeps = {node.inputs[0]: node for node in graph.nodes if isinstance(node.op, ops.Keep)}
    if not keeps:
        return graph
    b = Rewriter(graph, pool, ())
    for x in graph.inputs:
        if x in keeps and not isinstance(x, Cache):
            b.new[x] = b.emit(keeps[x].op, x)

    def replace(node: Node) -> Value | None:
        inputs = [b.new.get(x, x) for x in node.inputs]
        if isinstance(node.op, ops.Keep):
            is_kept = keeps[node.inputs[0]] is node and inputs[0] is not node.inputs[0]
            return inputs[0] if is_kept and is_cache(inputs[0]) else b.emit(node.op, inputs[0])
        if len(node.outputs) > 1 or not (keep := keeps.get(node.output)):
            return None
        if append := _in_place(graph, node, keep):
            return b.emit(append, *inputs)
        return b.emit(keep.op, b.emit(node.op, *inputs))

    return b.sweep(replace)


def _in_place(graph: Graph, node: Node, keep: Node) -> ops.Append | None:
    op, past = node.op, node.inputs[0]
    if isinstance(op, ops.Append) and op.in_place:
        return op
    if not (isinstance(op, ops.Concat | ops.Append) and isinstance(past, Cache)):
        return None
    if past not in keep.inputs[1:] or op.axis != past.cache_type.axis:
        return None
    if isinstance(op, ops.Concat):
        length = node.output.shape[op.axis]
        return ops.Append(op.axis, length, in_place=True) if len(node.inputs) == 2 else None
    # It may write over rows of the past, which the state has to save first.
    if set(graph.readers[past]) == {node, keep} and _is_cheap_on_the_host(node.inputs[2]):
        return dataclasses.replace(op, in_place=True)
    return None


def _is_cheap_on_the_host(starts: Value) -> bool:
    """Whether it follows from a mask or from lengths, with no layer and no cache on the way."""
    light = ops.Elementwise | ops.View | ops.Reduce | ops.Concat | ops.Gather | ops.Pad
    nodes = Graph((), [starts]).nodes
    operands = (x for node in nodes for x in node.inputs)
    return all(isinstance(node.op, light) for node in nodes) and Cache not in map(type, operands)


@rule("append")
def append_any_shape(b: Rewriter, node: Node) -> Value | None:
    """append(cache, reshape(x))  ->  append(cache, x), so that what computes `x` can join it."""
    op, (past, new, *start) = node.op, node.inputs
    assert isinstance(op, ops.Append)
    if not (op.in_place and isinstance(new.op, ops.Reshape)):
        return None
    x, rows = new.source, op.axis + 1
    if isinstance(x.op, ops.Elementwise) and x.shape[:rows] == new.shape[:rows]:
        return b.emit(op, past, x, *start)
    return None


RULES = [append_any_shape]
