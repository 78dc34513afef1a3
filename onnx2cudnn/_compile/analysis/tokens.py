"""Follows a batch's tokens through the ops that treat each token on its own."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx2cudnn._compile.analysis.independence.axes import AxisMap, carried_axes
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import exact_quotient
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.types import Shape

_MOST_STEPS = 24  # back from queries and keys, in search of the input that they share


class Factor(NamedTuple):
    """A digit of a row-major index: it counts to `size`, and those before it count to `outer`.

    That is an axis, or a part of a merged one. No reshape changes it.
    """

    outer: int
    size: int

    def within(self, shape: Shape) -> tuple[int, int] | None:
        """The axis that holds it, and the part of that axis which is outside it."""
        before = 1
        for axis, size in enumerate(shape):
            part = exact_quotient(self.outer, before)
            if part is not None and exact_quotient(size, part * self.size) is not None:
                return axis, part
            before *= size
        return None

    def moved(self, before: Shape, after: Shape, axes: AxisMap) -> Factor | None:
        """In a tensor of the shape `after`, to which `axes` leads. None if it is not there."""
        if self.size == 1:
            return self
        axis, part = self.within(before) or (-1, 1)
        if axis not in axes or after[axes[axis]] != before[axis]:
            return None
        return Factor(math.prod(after[: axes[axis]]) * part, self.size)


class Tokens(NamedTuple):
    """Where a tensor has its batch's rows, and each row's positions."""

    row: Factor
    position: Factor

    @staticmethod
    def of_heads(x: Value) -> Tokens:
        batch, heads, length, _ = x.shape
        return Tokens(Factor(1, batch), Factor(batch * heads, length))

    def own_axes(self, shape: Shape) -> tuple[int, int] | None:
        """If each is a whole axis."""
        found = [factor.within(shape) for factor in self]
        axes = [at[0] for at, x in zip(found, self, strict=True) if at and shape[at[0]] == x.size]
        return (axes[0], axes[1]) if len(set(axes)) == 2 else None

    def split(self, shape: Shape) -> tuple[Shape, tuple[int, int]]:
        """A shape of the same elements in which each is a whole axis, and those axes."""
        if axes := self.own_axes(shape):
            return shape, axes
        is_by_row = exact_quotient(self.position.outer, math.prod(self.row)) is not None
        first, second = self if is_by_row else reversed(self)
        between, inner = second.outer // math.prod(first), math.prod(shape) // math.prod(second)
        return (*first, between, second.size, inner), (1, 3) if is_by_row else (3, 1)


def _axis_maps(node: Node) -> Sequence[AxisMap]:
    """As `carried_axes`, for only the ops that cope with any numbers in a token's place."""
    op, (x, *others) = node.op, node.inputs
    match op:
        case ops.Slice():
            return [{a: a for a in range(x.rank) if (op.starts[a], op.steps[a]) == (0, 1)}]
        case ops.Concat() | ops.Join():
            return [{a: a for a in range(x.rank) if a != op.axis}] * len(node.inputs)
        case ops.MatMul() if others[0].rank == 2:
            return [{a: a for a in range(x.rank - 1)}, {}]
        case ops.Elementwise() | ops.Expand() | ops.Transpose() | ops.Pad() | ops.Gather():
            return () if op.name == "checked_index" else carried_axes(node) or ()
        case ops.RowOp() if len(node.outputs) == 1:
            return carried_axes(node) or ()
    return ()


def in_result(node: Node, position: int, tokens: Tokens) -> Tokens | None:
    """Where the tokens of one operand are in the result, if the op keeps them apart."""
    if isinstance(node.op, ops.Reshape):
        return tokens
    if not (maps := _axis_maps(node)):
        return None
    shapes = node.inputs[position].shape, node.output.shape
    row, place = (factor.moved(*shapes, maps[position]) for factor in tokens)
    return Tokens(row, place) if row and place else None


class Operand(NamedTuple):
    """How an operand varies with the tokens of its op's result."""

    tokens: Tokens | None  # where it has them, if it has them whole
    varies: bool  # by row or by position


def in_operands(node: Node, tokens: Tokens) -> list[Operand] | None:
    """The way back from the result's `tokens`. None if the op does not keep them apart."""
    if isinstance(node.op, ops.Reshape):
        return [Operand(tokens, True)]
    found, shape = [], node.output.shape
    if not all(factor.size == 1 or factor.within(shape) for factor in tokens):
        return None
    for x, axes in zip(node.inputs, _axis_maps(node), strict=False):
        back = {after: before for before, after in axes.items()}
        row, place = (factor.moved(shape, x.shape, back) for factor in tokens)
        varies = any(factor and factor.size != 1 for factor in (row, place))
        found.append(Operand(Tokens(row, place) if row and place else None, varies))
    if isinstance(node.op, ops.Elementwise):
        return found or None
    is_whole = any(x.tokens for x in found) and all(x.tokens or not x.varies for x in found)
    return found if is_whole else None


@dataclass
class Stream:
    """Layers of self-attention over one batch's tokens, and the token-wise ops that follow them.

    `exits` are its values that something else reads: a node, or None for the graph's caller.
    """

    attentions: list[Node] = field(default_factory=list)
    tokens: dict[Value, Tokens] = field(default_factory=dict)
    exits: list[tuple[Value, Node | None]] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        batch, _, length, _ = self.attentions[0].output.shape
        return batch, length

    @property
    def masks(self) -> list[Value | None]:
        return [*dict.fromkeys(map(mask_of, self.attentions))]


def mask_of(attention: Node) -> Value | None:
    assert isinstance(attention.op, ops.Attention)
    return next(iter(attention.op.operands(attention.inputs).mask), None)


def streams(graph: Graph) -> Iterator[Stream]:
    """Each starts at self-attention with a mask that depends on the graph's inputs."""
    starts = [node for node in graph.nodes if _may_hide_padding(node)]
    order = {node: position for position, node in enumerate(graph.nodes if starts else ())}
    taken: set[Node] = set()
    for start in starts:
        if start not in taken and _is_self_attention(start):
            stream = _grown(graph, order, start)
            taken.update(stream.attentions)
            yield stream


def _may_hide_padding(node: Node) -> bool:
    if not isinstance(node.op, ops.Attention) or node.op.packed:
        return False
    mask, length = mask_of(node), node.output.shape[2]
    return mask is not None and not isinstance(mask, Constant) and mask.shape[3] == length != 1


def _is_self_attention(node: Node) -> bool:
    """Whether each token's query and key follow from one value. Equal lengths may be chance."""
    q, k = node.inputs[:2]
    return q.shape[2] == k.shape[2] and not _ancestors(q).isdisjoint(_ancestors(k))


def _ancestors(heads: Value) -> set[tuple[Value, Tokens]]:
    found = latest = {(heads, Tokens.of_heads(heads))}
    for _ in range(_MOST_STEPS):
        latest = {
            (x, operand.tokens)
            for y, tokens in latest
            if y.node
            for x, operand in zip(y.node.inputs, in_operands(y.node, tokens) or (), strict=False)
            if operand.tokens
        } - found
        found = found | latest
    return found


def _grown(graph: Graph, order: dict[Node, int], start: Node) -> Stream:
    stream, waiting, met = Stream(), [order[start]], {start}
    while waiting:
        node = graph.nodes[heapq.heappop(waiting)]
        inside = [(i, x) for i, x in enumerate(node.inputs) if x in stream.tokens]
        if isinstance(node.op, ops.Attention):
            tokens = _joined(stream, node, inside)
        else:
            found = {in_result(node, i, stream.tokens[x]) for i, x in inside}
            is_index = isinstance(node.op, ops.Gather) and node.inputs[1] in stream.tokens
            tokens = found.pop() if len(found) == 1 and not is_index else None
            tokens = tokens if tokens and in_operands(node, tokens) else None
        if not tokens:
            stream.exits += [(x, node) for _, x in inside]
            continue
        stream.tokens[node.output] = tokens
        for reader in set(graph.readers.get(node.output, ())) - met:
            met.add(reader)
            heapq.heappush(waiting, order[reader])
    stream.exits += [(y, None) for y in graph.outputs if y in stream.tokens]
    return stream


def _joined(stream: Stream, attention: Node, inside: Iterable[tuple[int, Value]]) -> Tokens | None:
    is_aligned = all(i < 3 and stream.tokens[x] == Tokens.of_heads(x) for i, x in inside)
    if stream.attentions and not (is_aligned and _is_self_attention(attention)):
        return None
    stream.attentions.append(attention)
    return Tokens.of_heads(attention.output)
