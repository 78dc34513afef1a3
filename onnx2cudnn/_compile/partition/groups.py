"""Joins partitions of a decoder's step, where a launch takes longer than most of their work.

norm, then one or two products of its few rows     ->  one `matvec`
the appends to one attention's caches, and its q   ->  one `append`
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from onnx2cudnn._compile.options import Options
from onnx2cudnn._compile.partition.partition import Group, Partition
from onnx2cudnn._compile.passes.dynamic.kv_cache import grows_in_place
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.types import FLOAT32, NARROW_FLOATS

MOST_ROWS = 8
_MOST_NORMALISED_BYTES = 64 << 10  # which each block holds in shared memory


def join_groups(
    graph: Graph, partitions: Sequence[Partition], options: Options, target: Target
) -> list[Partition]:
    groups = _Groups(graph, partitions)
    for node in graph.nodes:
        if isinstance(node.op, ops.Attention):
            groups.join_appends(node)
    for node in graph.nodes:
        if grows_in_place(node.output):
            groups.join_lone_append(node)
    if options.prefer != "cudnn" and target.has_async_mma:
        is_a_step = any(map(_is_a_step, graph.nodes))
        products = [p for p in partitions if groups.is_matvec(p, options, is_a_step)]
        for partition in products:
            groups.join_matvec(partition)
        for partition in products:
            groups.join_unpacking(partition.nodes[0])
    return groups.partitions()


def _is_a_step(node: Node) -> bool:
    """Whether it shows that its graph takes one token at a time."""
    if isinstance(node.op, ops.Append):
        return node.inputs[1].shape[node.op.axis] == 1
    return isinstance(node.op, ops.Attention) and node.output.shape[2] == 1


def _form(w: Value) -> Hashable:
    stored = w.root.node.inputs if w.root.node else ()
    return w.layout, w.root.op, *(x.type for x in stored)


def row_pitch(x: Value) -> int | None:
    """The elements from one row to the next, if each is contiguous and starts on 16 bytes."""
    matrix = x.layout.reshaped(x.shape, (math.prod(x.shape[:-1]), x.shape[-1]))
    if not matrix or is_symbolic(matrix.strides) or matrix.strides[1] != 1:
        return None
    return None if matrix.strides[0] % 8 else matrix.strides[0]


class _Groups:
    def __init__(self, graph: Graph, partitions: Sequence[Partition]) -> None:
        self._graph = graph
        self._position = {node: i for i, node in enumerate(graph.nodes)}
        self._returned = {y.root for y in graph.outputs}
        self._returned |= {node.output for node in graph.nodes if node.output.home}
        self._owner = {node: partition for partition in partitions for node in partition.nodes}
        self._readers: dict[Value, list[Node]] = defaultdict(list)  # through any views
        for node in self._owner:
            for x in node.inputs:
                self._readers[x.root].append(node)

    def partitions(self) -> list[Partition]:
        return sorted(set(self._owner.values()), key=lambda p: self._position[p.nodes[-1]])

    def _writer(self, x: Value) -> Partition | None:
        return self._owner.get(x.root.node) if x.root.node else None

    def is_matvec(self, partition: Partition, options: Options, is_a_step: bool) -> bool:
        """Outside a step, tuning finds a GEMM that is as quick, unless the weights are packed."""
        node = partition.anchor
        if not node or not isinstance(node.op, ops.MatMul):
            return False
        (x, w), stored = node.inputs, node.inputs[0].layout.dtype
        exact = options.precision == "fp32" or partition.exact
        if not (stored in NARROW_FLOATS or (stored == FLOAT32 and not exact)):
            return False
        is_packed, rows = self._is_packed(w), math.prod(x.shape[:-1])
        if not (is_packed or isinstance(w, Weight)) or w.rank != 2 or any(n % 8 for n in w.shape):
            return False
        one_token = not is_symbolic(x.shape[1:-1]) if is_a_step else not is_symbolic([rows])
        return (
            (is_a_step or is_packed)
            and one_token
            and row_pitch(x) is not None
            and rows <= MOST_ROWS
        )

    def _is_packed(self, w: Value) -> bool:
        """Whether it is unpacked for one product alone, in blocks of whole 16-byte loads."""
        table, op = w.root, w.root.op
        if not (
            isinstance(op, ops.Unpack) and isinstance(w.op, ops.Transpose) and w.source is table
        ):
            return False
        assert table.node
        are_weights = all(isinstance(x, Weight) for x in table.node.inputs)
        is_alone = len(self._readers[table]) == 1 and table not in self._returned
        return are_weights and is_alone and not op.rows and op.block * op.bits % 128 == 0

    def join_unpacking(self, product: Node) -> None:
        if (w := product.inputs[1]).node and (unpacking := self._writer(w)):
            self._join([unpacking, self._owner[product]], [w.node], "matvec")

    def join_appends(self, attention: Node) -> None:
        q, k, v = attention.inputs[:3]
        members = [p for x in (k, v) if grows_in_place(x.root) and (p := self._writer(x))]
        if members and (rotation := self._writer(q)) and not rotation.anchor:
            members.append(rotation)
        members = [*dict.fromkeys(member for member in members if not member.group)]
        written = {y for member in members for y in member.outputs}
        if len(members) > 1 and written.isdisjoint(x.root for p in members for x in p.inputs):
            self._join(members, (), "append")

    def join_lone_append(self, append: Node) -> None:
        self._join([self._owner[append]], (), "append")

    def join_matvec(self, product: Partition) -> None:
        if self._owner[product.nodes[0]] is not product:
            return
        self._join([product], (), "matvec")
        anchor = product.nodes[0]
        for other in map(self._writer, product.inputs):
            if other and self._gates(other, anchor):
                self._join([other, self._owner[anchor]], (), "matvec")
                break
        x, views = anchor.inputs[0], []
        while x.node and isinstance(x.op, ops.Reshape) and x.source.shape[-1:] == x.shape[-1:]:
            views.append(x.node)
            x = x.source
        if (norm := self._writer(x)) and self._normalises_for(norm, x, self._owner[anchor]):
            if all(len(self._graph.readers[view.inputs[0]]) == 1 for view in views):
                self._join([norm, self._owner[anchor]], views, "matvec")

    def _gates(self, other: Partition, anchor: Node) -> bool:
        """Whether `other` is a second product of the same rows, for the epilogue of `anchor`."""
        first, (y, *more) = other.nodes[0], other.outputs
        if other.group != "matvec" or more or len(other.anchors) > 1 or y in self._returned:
            return False
        if first.inputs[0] is not anchor.inputs[0] or y.shape != anchor.output.shape:
            return False
        epilogue = self._owner[anchor].epilogue
        return _form(first.inputs[1]) == _form(anchor.inputs[1]) and all(
            reader in epilogue and all(x is y for x in reader.inputs if x.root is y)
            for reader in self._readers[y]
        )

    def _normalises_for(self, norm: Partition, x: Value, products: Partition) -> bool:
        op = norm.anchor.op if norm.anchor else None
        if not isinstance(op, ops.Norm) or norm.group or op.axes != (x.rank - 1,):
            return False
        if x is not norm.outputs[-1] or x in self._returned:
            return False
        rows = math.prod(x.shape[:-1])
        held = (MOST_ROWS if is_symbolic([rows]) else rows) * x.shape[-1] * x.layout.dtype.itemsize
        epilogue = (node for node in products.nodes if node not in products.anchors)
        read = {operand.root for node in epilogue for operand in node.inputs}
        return (
            held <= _MOST_NORMALISED_BYTES
            and set(self._readers[x]) == set(products.anchors)
            and read.isdisjoint(norm.outputs)
            and not any(y.dtype.itemsize > 4 for y in norm.values)
        )

    def _join(self, members: Sequence[Partition], views: Iterable[Node], group: Group) -> None:
        """Unless something outside reads one of their results before the last of them has run."""
        nodes = sorted(
            {*views, *(n for p in members for n in p.nodes)}, key=self._position.__getitem__
        )
        outputs = []
        for y in (y for member in members for y in member.outputs):
            outside = [reader for reader in self._readers[y] if reader not in nodes]
            if any(self._position[reader] < self._position[nodes[-1]] for reader in outside):
                return
            if outside or y in self._returned:
                outputs.append(y)
        last = self._owner[nodes[-1]]
        joined = dataclasses.replace(last, nodes=tuple(nodes), outputs=tuple(outputs), group=group)
        self._owner.update(dict.fromkeys(nodes, joined))
