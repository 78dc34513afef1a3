"""Finds the products of a decode step, where a launch takes longer than most of their work.

a norm, then one product of its few rows, or a gated pair  ->  one `matvec`

So do products whose weights would have to be unpacked or gathered, which it reads where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnx2cudnn._backends.kernels.gemm.gating import gate_of
from onnx2cudnn._backends.kernels.gemm.matvec.operands import MOST_ROWS, Matrix, is_tiled, row_pitch
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import FLOAT32, NARROW_FLOATS

MOST_PACKED_ROWS = 128  # beyond which unpacking costs less than the quickest GEMMs gain
_MOST_NORMALISED_BYTES = 64 << 10  # which each block holds in shared memory
_OTHER_SHARED_BYTES = 16 << 10


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    """Each group grows by steps: the product, its gate, its norm, and its weights' unpacking."""
    is_decode = any(map(_takes_one_token, graph.dataflow.nodes))
    products = [x.nodes[0] for x in graph.partitions if _is_matvec(graph, x, is_decode)]
    if options.prefer == "cudnn":  # which can read no weights but plain ones in place
        products = [each for each in products if each.inputs[1].node]
    for product in products:
        yield Match([graph.owner(product)])
        if gate := gate_of(graph, graph.owner(product)):
            yield Match([gate, graph.owner(product)])
        if options.prefer != "cudnn" and not is_tiled(product):
            yield from _with_norm(graph, product, target)
    for product in products:
        if (w := product.inputs[1]).node:
            yield Match([*map(graph.owner, _makers(w)), graph.owner(product)], views=[w.node])
        if w.rank > 2 and (rows := _gather_of_rows(graph, product.inputs[0])):
            yield Match([graph.owner(rows), graph.owner(product)])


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
    if not (matrix := Matrix.of(w)) or any(n % 8 for n in w.shape[-2:]) or row_pitch(x) is None:
        return False
    if not all(map(graph.is_private, _makers(w))) or w.layout.dtype != stored:
        return False
    if matrix.gather:
        return True
    rows = math.prod(x.shape[:-1])
    return rows <= MOST_PACKED_ROWS if matrix.unpack else is_decode and not is_tiled(node)


def _gather_of_rows(graph: PartitionGraph, x: Value) -> Node | None:
    if not (x.node and x.op == ops.Gather(0, fills=True) and graph.is_private(x.node)):
        return None
    table = x.node.inputs[0]
    is_readable = table.rank == 2 and row_pitch(table) and table.layout.alignment >= 16
    return x.node if is_readable and table.layout.dtype == x.layout.dtype else None


def _makers(w: Value) -> list[Node]:
    """The unpacking and the gathers that a `Matrix` comes from."""
    node = w.root.node
    if node and isinstance(node.op, ops.Unpack):
        return [node, *(x.node for x in node.inputs if x.node)]
    return [node] if node else []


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
