"""Finds the products of a decode step, where a launch takes longer than most of their work.

a norm, then one product of its few rows, or a gated pair  ->  one `matvec`
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnx2cudnn._backends.kernels.gemm.gating import gate_of
from onnx2cudnn._backends.kernels.gemm.matvec.generator import row_pitch
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import FLOAT32, NARROW_FLOATS

MOST_ROWS = 8
_MOST_NORMALISED_BYTES = 64 << 10  # which each block holds in shared memory
_OTHER_SHARED_BYTES = 16 << 10


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    """Each group grows by steps: the product, its gate, its norm, and its weights' unpacking."""
    is_decode = any(map(_takes_one_token, graph.dataflow.nodes))
    products = [x.nodes[0] for x in graph.partitions if _is_matvec(graph, x, is_decode)]
    if options.prefer == "cudnn":  # which cannot read packed weights
        products = [each for each in products if _is_packed(graph, each.inputs[1])]
    for product in products:
        yield Match([graph.owner(product)])
        if gate := gate_of(graph, graph.owner(product)):
            yield Match([gate, graph.owner(product)])
        if options.prefer != "cudnn":
            yield from _with_norm(graph, product, target)
    for product in products:
        if (w := product.inputs[1]).node and (unpacking := graph.writer(w)):
            yield Match([unpacking, graph.owner(product)], views=[w.node])


def _takes_one_token(node: Node) -> bool:
    if isinstance(node.op, ops.Append):
        return node.inputs[1].shape[node.op.axis] == 1
    return isinstance(node.op, ops.Attention) and node.output.shape[2] == 1


def _is_matvec(graph: PartitionGraph, partition: Partition, is_decode: bool) -> bool:
    """Outside a decode step, tuning finds a GEMM that is as quick, unless weights are packed."""
    node = partition.anchor
    if not node or not isinstance(node.op, ops.MatMul):
        return False
    (x, w), stored = node.inputs, node.inputs[0].layout.dtype
    if stored not in NARROW_FLOATS and stored != FLOAT32:
        return False
    is_packed, rows = _is_packed(graph, w), math.prod(x.shape[:-1])
    if not (is_packed or isinstance(w, Weight)) or w.rank != 2 or any(n % 8 for n in w.shape):
        return False
    one_token = not is_symbolic(x.shape[1:-1]) if is_decode else not is_symbolic([rows])
    has_few_rows = (is_decode or is_packed) and one_token and row_pitch(x) is not None
    return has_few_rows and rows <= MOST_ROWS


def _is_packed(graph: PartitionGraph, w: Value) -> bool:
    """Whether it is unpacked for one product alone, in blocks of whole 16-byte loads."""
    table, op = w.root, w.root.op
    if not (isinstance(op, ops.Unpack) and isinstance(w.op, ops.Transpose) and w.source is table):
        return False
    assert table.node
    are_weights = all(isinstance(x, Weight) for x in table.node.inputs)
    is_alone = len(graph.readers(table)) == 1 and not graph.must_be_stored(table)
    return are_weights and is_alone and not op.rows and op.block * op.bits % 128 == 0


def _with_norm(graph: PartitionGraph, product: Node, target: Target) -> Iterator[Match]:
    """The norm whose rows only this group reads, through reshapes that keep them whole."""
    group, x, views = graph.owner(product), product.inputs[0], []
    while x.node and isinstance(x.op, ops.Reshape) and x.source.shape[-1:] == x.shape[-1:]:
        views.append(x.node)
        x = x.source
    norm = graph.writer(x)
    if not (norm and norm.anchor and isinstance(op := norm.anchor.op, ops.Norm)) or norm.group:
        return
    if op.axes != (x.rank - 1,) or x is not norm.outputs[-1] or graph.must_be_stored(x):
        return
    rows = math.prod(x.shape[:-1])
    held = (MOST_ROWS if is_symbolic([rows]) else rows) * x.shape[-1] * x.layout.dtype.itemsize
    epilogue = (node for node in group.nodes if node not in group.anchors)
    read = {operand.root for node in epilogue for operand in node.inputs}
    if (
        held <= min(_MOST_NORMALISED_BYTES, target.shared_bytes - _OTHER_SHARED_BYTES)
        and set(graph.readers(x)) == set(group.anchors)
        and read.isdisjoint(norm.outputs)
        and not any(y.dtype.itemsize > 4 for y in norm.values)
        and all(len(graph.dataflow.readers(view.inputs[0])) == 1 for view in views)
    ):
        yield Match([norm, group], views)
