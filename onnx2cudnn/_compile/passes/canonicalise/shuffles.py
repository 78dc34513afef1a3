"""Makes one pass of a shuffle that would take several: shifted windows, or ShuffleNet's channels.

    partition(roll(roll(x)))  ->  gather(x, rows)
    interleave(concat(a, b))  ->  stack(a, b)

A roll is a concatenation of slices of one tensor. The table of rows is what the same ops make of
the rows' numbers. It leaves out the batch and the channels, which no op touches.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx2cudnn._compile.analysis.matching import needs_copy
from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.dims import guess, is_symbolic, known_factor
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.types import Array

_MOST_NODES = 32
_LEAST_ROW = 8  # elements, below which the table would be much of what is read


class _Shuffle(NamedTuple):
    """`source`, seen as [batch, rows, width], has its rows put in the order of `table`."""

    source: Value
    batch: int
    rows: int
    width: int
    table: Array


@rule("transpose")
def interleave_pieces(b: Rewriter, node: Node) -> Value | None:
    (parted,), op = node.inputs, node.op
    assert isinstance(op, ops.Transpose)
    if not isinstance(parted.op, ops.Reshape) or not b.is_exclusive(parted):
        return None
    joined = parted.source
    if not (joined.node and isinstance(joined.op, ops.Concat) and b.is_exclusive(joined)):
        return None
    axis, pieces = joined.op.axis, joined.node.inputs
    shape = pieces[0].shape
    stacked = (*shape[:axis], len(pieces), *shape[axis:])
    swap = (*range(axis), axis + 1, axis, *range(axis + 2, parted.rank))
    if op.permutation != swap or parted.shape != stacked or any(x.shape != shape for x in pieces):
        return None
    b.absorb(parted, joined)
    return b.stack(pieces, axis + 1)


def gather_shuffles(graph: Graph, pool: ConstantPool) -> Graph:
    if not any(map(_is_roll, graph.nodes)) or not (shuffles := dict(_shuffles(graph))):
        return graph
    b = Rewriter(graph, pool, ())

    def replace(node: Node) -> Value | None:
        if node not in shuffles:
            return None
        source, batch, rows, width, table = shuffles[node]
        b.absorb_between(node.output, source)
        x = b.reshape(b.new.get(source, source), (batch, rows, width))
        return b.reshape(b.emit(ops.Gather(1), x, b.constant(table)), node.output.shape)

    return b.sweep(replace)


def _is_roll(node: Node) -> bool:
    return isinstance(node.op, ops.Concat) and len({x.root for x in node.inputs}) == 1


def _shuffles(graph: Graph) -> Iterator[tuple[Node, _Shuffle]]:
    """Each with its last node."""
    position = {node.output: i for i, node in enumerate(graph.nodes)}
    taken: set[Node] = set()
    for last in reversed(graph.nodes):
        if last in taken:
            continue
        source, nodes = _moves_up_to(last, graph, position)
        rolls, copies = sum(map(_is_roll, nodes)), sum(needs_copy(n.output) for n in nodes)
        if rolls and rolls + copies > 1 and (shuffle := _tabulate(source, nodes)):
            taken.update(nodes)
            yield last, shuffle


def _moves_up_to(last: Node, graph: Graph, position: dict[Value, int]) -> tuple[Value, list[Node]]:
    """The earliest tensor whose rows only move on their way to `last`, and the nodes between."""
    source, count = last.output, 0
    nodes: list[Node] = []
    frontier = {last.output}
    while len(nodes) < _MOST_NODES:
        y = max(frontier, key=lambda x: position.get(x, -1))
        if not y.node or not _moves_rows(y.node):
            break
        if nodes and (y in graph.outputs or not set(graph.readers[y]) <= set(nodes)):
            break
        nodes.append(y.node)
        frontier = frontier - {y} | set(y.node.inputs)
        if len(frontier) == 1:
            (source,), count = frontier, len(nodes)
    return source, nodes[:count][::-1]


def _moves_rows(node: Node) -> bool:
    if isinstance(node.op, ops.Reshape):
        return True
    is_move = isinstance(node.op, ops.Transpose | ops.Slice) or _is_roll(node)
    if not is_move or not (axes := _touched(node)) or axes.stop == node.output.rank:
        return False
    sizes = [size for x in (*node.inputs, node.output) for size in x.shape[axes.start :]]
    return not is_symbolic([*sizes, *(node.op.starts if isinstance(node.op, ops.Slice) else ())])


def _touched(node: Node) -> range:
    """From the first axis along which anything moves, to the last."""
    op, x = node.op, node.inputs[0]
    if isinstance(op, ops.Transpose):
        axes = [axis for axis, old in enumerate(op.permutation) if axis != old]
    elif isinstance(op, ops.Slice):
        axes = [i for i in range(x.rank) if (op.steps[i], op.shape[i]) != (1, x.shape[i])]
    else:
        assert isinstance(op, ops.Concat)
        axes = [op.axis]
    return range(axes[0], axes[-1] + 1) if axes else range(0)


def _tabulate(source: Value, nodes: Sequence[Node]) -> _Shuffle | None:
    spans = {node: _touched(node) for node in nodes if not isinstance(node.op, ops.Reshape)}
    before = {node: math.prod(node.output.shape[: axes.start]) for node, axes in spans.items()}
    after = {node: math.prod(node.output.shape[axes.stop :]) for node, axes in spans.items()}
    batch, width = min(before.values(), key=guess), math.gcd(*after.values())
    repeats = {node: known_factor(size) // known_factor(batch) for node, size in before.items()}
    if width < _LEAST_ROW or any(before[node] != batch * repeats[node] for node in spans):
        return None
    rows = known_factor(source.size) // (known_factor(batch) * width)
    if source.size != batch * rows * width:
        return None

    tables: dict[Value, Array] = {source: np.arange(rows, dtype=np.int32)}
    for node in nodes:
        if axes := spans.get(node):
            outer, inner = repeats[node], after[node] // width
            shapes = ((outer, *x.shape[axes.start : axes.stop], inner) for x in node.inputs)
            operands = (tables[x].reshape(s) for x, s in zip(node.inputs, shapes, strict=True))
            tables[node.output] = _within(node.op, axes, outer, inner).evaluate(*operands).ravel()
        else:
            tables[node.output] = tables[node.inputs[0]]
    return _Shuffle(source, batch, rows, width, tables[nodes[-1].output])


def _within(op: ops.Op, axes: range, outer: int, inner: int) -> ops.Op:
    """The same op, where one axis stands for all those before `axes`, and one for those after."""
    if isinstance(op, ops.Transpose):
        moved = (op.permutation[axis] - axes.start + 1 for axis in axes)
        return ops.Transpose((0, *moved, len(axes) + 1))
    if isinstance(op, ops.Slice):
        part = slice(axes.start, axes.stop)
        starts, steps = (0, *op.starts[part], 0), (1, *op.steps[part], 1)
        return ops.Slice(starts, steps, (outer, *op.shape[part], inner))
    return ops.Concat(1)


RULES = [interleave_pieces]
