"""Finds two products of one input, where one only gates the other, as in SwiGLU and GLU."""

from __future__ import annotations

from collections.abc import Hashable

from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import PartitionGraph
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node, Value


def gate_of(graph: PartitionGraph, partition: Partition) -> Partition | None:
    """The product with like weights whose one result only the epilogue of `partition` reads."""
    if not (product := _lone_product(partition)):
        return None
    x, w = product.inputs
    for gate in filter(None, map(graph.writer, partition.inputs)):
        first, (y, *more) = _lone_product(gate), gate.outputs
        if not first or more or gate.group != partition.group:
            continue
        if (first.op, first.inputs[0], _storage(first.inputs[1])) != (product.op, x, _storage(w)):
            continue
        is_private = not graph.must_be_stored(y) and all(
            reader in partition.epilogue for reader in graph.dataflow.readers(y)
        )
        if is_private and y.shape == product.output.shape:
            return gate
    return None


def _lone_product(partition: Partition) -> Node | None:
    node = partition.anchor
    if not node or len(partition.anchors) > 1:
        return None
    if isinstance(node.op, ops.Conv):
        return node if node.op.groups == 1 else None
    return node if node.op == ops.MatMul() and node.inputs[1].rank == 2 else None


def _storage(w: Value) -> Hashable:
    """Equal for weights that one loop can read, packed ones too."""
    packed = w.root.node.inputs if w.root.node else ()
    return w.shape, w.layout, w.root.op, *(x.type for x in packed)
