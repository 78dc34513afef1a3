"""Derives what is known of a primitive's padded result from what is known of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from onnx2cudnn._compile.analysis.independence.axes import carried_axes
from onnx2cudnn._compile.analysis.independence.evaluation import Formula
from onnx2cudnn._compile.analysis.matching import piece_of_concatenation
from onnx2cudnn._compile.analysis.padding.facts import (
    HIDING,
    Fill,
    Padded,
    PaddingShows,
    Precondition,
)
from onnx2cudnn._compile.analysis.padding.fills import fill_of_result, operand_at_risk
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, scalar, uniform_value
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.products import tensor_core_operands
from onnx2cudnn._ir.tables import Table
from onnx2cudnn._ir.types import FLOATS, INT32, INT64, Array, extremes

_VISIBLE = HIDING / 10  # a key whose mask is above this outweighs all padding


def _sees_a_key(mask: Array, length: int) -> bool:
    """A row that a finite mask hides averages all keys, and would take in the padding too."""
    return bool((mask.max(-1) > _VISIBLE).all())


def _is_inside(index: Array, length: int) -> bool:
    return bool(((index >= 0) & (index < length)).all())


def _is_at_most_length(count: Array, length: int) -> bool:
    return bool((count <= length).all())


class PaddingAnalysis:
    """Raises `PaddingShows`, unless the claim holds for each request that meets `preconditions`.

    `sources` has an input's name or a table for each of the graph's inputs.
    """

    def __init__(self, graph: Graph, sources: Mapping[Value, Table | str], length: int) -> None:
        self._length = length
        self._tables = {x: each for x, each in sources.items() if isinstance(each, Table)}
        self._names = {x: each for x, each in sources.items() if isinstance(each, str)}
        self._facts = {x: self._of_table(table) for x, table in self._tables.items()}
        for x, name in self._names.items():
            self._facts[x] = Padded(dict.fromkeys(self.axes_of(x), Fill(0, frozenset([name]))))
        self._tests: dict[tuple[Value, object], Precondition] = {}
        self.zeroed: set[str] = set()  # the inputs that must be padded with zeros
        for node in graph.nodes:
            fact = self._derive(node)
            for y in node.outputs:
                self.axes_of(y)
                self._facts[y] = fact if y is node.output else Padded(may_be_nan=fact.may_be_nan)
        if any(map(self._counts_positions, graph.outputs)):
            raise PaddingShows
        self.preconditions = [*self._tests.values()]

    def axes_of(self, x: Value) -> list[int]:
        """Its padded axes. No other size may depend on the length."""
        if is_symbolic(size for size in x.shape if size != self._length):
            raise PaddingShows
        return [axis for axis, size in enumerate(x.shape) if size == self._length]

    def _of_table(self, table: Table) -> Padded:
        return Padded(is_position=table.progression == (0, 1))

    def _counts_positions(self, x: Value) -> bool:
        """Whether its numbers depend on the length, as those of `Range(n)` do not."""
        return x.root in self._tables and not self._tables[x.root].progression

    def _fact(self, x: Value) -> Padded:
        return Padded() if isinstance(x, Constant) else self._facts[x]

    def _fill(self, x: Value, axis: int) -> Fill | None:
        if not isinstance(x, Constant):
            return self._facts[x].fills.get(axis)
        return None if (number := x.fact(uniform_value)) is None else Fill(number)

    def _rely_on(self, x: Value, axis: int, suits: Callable[[Fill], bool]) -> Fill:
        if not ((fill := self._fill(x, axis)) and suits(fill)):
            raise PaddingShows
        self.zeroed |= fill.zeroed
        return fill

    def _assume(self, x: Value, test: Callable[[Array, int], bool]) -> bool:
        """Makes the test a precondition, if the host can compute `x` cheaply."""
        if (x, test) not in self._tests:
            formula = Formula.of(x, self._tables, self._names)
            if not formula or any(map(tensor_core_operands, formula.graph.nodes)):
                return False
            self._tests[x, test] = Precondition(formula, test)
        return True

    def _derive(self, node: Node) -> Padded:
        op = node.op
        if piece := piece_of_concatenation(node):
            return self._fact(piece)
        if flat := self._flat_index(node):
            return flat
        if not isinstance(op, ops.View) and any(map(self._counts_positions, node.inputs)):
            raise PaddingShows
        if not any(is_symbolic(each.shape) for each in (*node.inputs, node.output)):
            if is_symbolic(op.sizes):
                raise PaddingShows
            return Padded()
        may_be_nan = any(self._fact(each).may_be_nan for each in node.inputs)
        if isinstance(op, ops.View):
            return self._view(node)
        if isinstance(op, ops.Elementwise):
            return self._pointwise(node, may_be_nan)
        if isinstance(op, ops.Attention):
            return self._attention(node, op)
        if is_symbolic(op.sizes) or (maps := carried_axes(node)) is None:
            raise PaddingShows
        each = zip(node.inputs, maps, strict=True)
        if not any(axis not in kept for y, kept in each for axis in self.axes_of(y)):
            return Padded(may_be_nan=may_be_nan or self._meets_huge_padding(node))
        return self._along_positions(node, may_be_nan)

    def _flat_index(self, node: Node) -> Padded | None:
        """Follows `row * length + index`, which is how exporters index a row's own positions."""
        name, facts = node.op.name, [*map(self._fact, node.inputs)]
        if name == "checked_index" and self._is_length(node.inputs[1]):
            return self._index(node.inputs[0])
        if name == "checked_index" and scalar(node.inputs[1]) == 1:
            return Padded(is_zero=True)
        if name == "mul" and any(fact.is_zero for fact in facts):
            return Padded(is_zero=True)
        if name == "add" and facts[0].is_zero and node.inputs[1].shape == node.output.shape:
            return None if self._counts_positions(node.inputs[1]) else facts[1]
        return None

    def _is_length(self, x: Value) -> bool:
        table = self._tables.get(x.root)
        return table is not None and table.is_listing and table.arguments == (self._length,)

    def _index(self, index: Value) -> Padded:
        """An index along a padded axis must not count from its end, nor reach its padding."""
        if not (self._fact(index).is_position or self._assume(index, _is_inside)):
            raise PaddingShows
        return Padded(is_position=self._fact(index).is_position)

    def _view(self, node: Node) -> Padded:
        op, (x,), y = node.op, node.inputs, node.output
        before, after = self.axes_of(x), self.axes_of(y)
        if isinstance(op, ops.Reshape):
            inner = [
                [math.prod(z.shape[a + 1 :]) for a in axes] for z, axes in ((x, before), (y, after))
            ]
            if inner[0] != inner[1]:
                raise PaddingShows
            moved = dict(zip(before, after, strict=True))
        elif isinstance(op, ops.Slice):
            moved = {axis: axis for axis in before if axis in after}
            if is_symbolic(op.starts) or any((op.starts[a], op.steps[a]) != (0, 1) for a in moved):
                raise PaddingShows
        else:
            (moved,) = carried_axes(node) or ()
        fact = self._fact(x)
        fills = {moved[axis]: fill for axis, fill in fact.fills.items() if axis in moved}
        is_position = fact.is_position and len(after) == 1 and before[0] in moved
        return Padded(fills, is_position, fact.may_be_nan and bool(after))

    def _pointwise(self, node: Node, may_be_nan: bool) -> Padded:
        x, y, fills = node.inputs[0], node.output, {}
        for axis in self.axes_of(y):
            operands = [self._fill(each, axis - y.rank + each.rank) for each in node.inputs]
            if fill := fill_of_result(node, operands, may_be_nan):
                fills[axis] = fill
        if node.op.name == "less" and self._fact(x).is_position:  # a mask made from lengths
            count = node.inputs[1]
            if not self.axes_of(count) and self._assume(count, _is_at_most_length):
                fills = dict.fromkeys(self.axes_of(y), Fill(False))
        may_be_nan |= (at_risk := operand_at_risk(node)) is not None and bool(self.axes_of(at_risk))
        may_be_nan |= any(
            axis + y.rank - each.rank not in fills
            for each in node.inputs
            for axis in self._huge_axes(each)
        )
        keeps_position = isinstance(node.op, ops.Cast) and y.dtype in (INT32, INT64)
        is_position = keeps_position and self._fact(x).is_position
        return Padded(fills, is_position, may_be_nan and y.dtype in FLOATS)

    def _huge_axes(self, x: Value) -> set[int]:
        """A rule that forgets such a fill must say that its result `may_be_nan`."""
        fills = self._fact(x).fills
        return {axis for axis in fills if not abs(fills[axis].number) < -HIDING}

    def _meets_huge_padding(self, node: Node) -> bool:
        return any(map(self._huge_axes, tensor_core_operands(node) or node.inputs))

    def _attention(self, node: Node, op: ops.Attention) -> Padded:
        q, k, v, masks, _, sinks = op.operands(node.inputs)
        if any(3 in self.axes_of(x) for x in (q, v)):
            raise PaddingShows
        may_be_nan = any(self._fact(x).may_be_nan for x in node.inputs)
        if 2 in self.axes_of(k):
            if (
                not masks
                or self._meets_huge_padding(node)
                or any(self._fact(x).may_be_nan for x in (k, v))
            ):
                raise PaddingShows
            fill = self._rely_on(mask := masks[0], 3, lambda fill: fill.number <= HIDING)
            if fill.number > -math.inf and not self._assume(mask, _sees_a_key):
                raise PaddingShows
            # A query in the padding may see no key at all.
            is_guarded = op.empty_rows or sinks or mask.shape[2] == 1
            may_be_nan |= fill.number == -math.inf and not is_guarded
        return Padded(may_be_nan=may_be_nan or self._meets_huge_padding(node))

    def _along_positions(self, node: Node, may_be_nan: bool) -> Padded:
        """For a primitive that works along a padded axis."""
        op, x = node.op, node.inputs[0]
        if isinstance(op, ops.Gather | ops.GatherElements):
            index, fill = node.inputs[1], self._fill(x, op.axis)
            may_be_nan |= bool(self._huge_axes(x) - {op.axis})
            if not (self._index(index).is_position and fill):
                return Padded(may_be_nan=may_be_nan and bool(self.axes_of(node.output)))
            first = op.axis if isinstance(op, ops.Gather) else 0
            return Padded({first + self.axes_of(index)[0]: fill}, may_be_nan=may_be_nan)
        if isinstance(op, ops.Cumulative):  # which runs forwards
            return Padded(may_be_nan=may_be_nan or self._meets_huge_padding(node))
        if isinstance(op, ops.Reduce):
            may_be_nan |= bool(self._huge_axes(x).difference(op.axes))
            for axis in set(op.axes).intersection(self.axes_of(x)):
                self._rely_on(x, axis, lambda fill: _is_neutral(fill, op.function, x))
            return Padded(may_be_nan=may_be_nan and bool(self.axes_of(node.output)))
        if isinstance(op, ops.Softmax) and len(op.axes) == 1:
            return self._softmax(x, op.axes[0], may_be_nan)
        if isinstance(op, ops.MatMul) and not (may_be_nan or self._meets_huge_padding(node)):
            factors = (x, x.rank - 1), (node.inputs[1], node.inputs[1].rank - 2)
            zero = max(factors, key=lambda factor: _is_zero(self._fill(*factor)))
            self._rely_on(*zero, _is_zero)
            return Padded()
        raise PaddingShows

    def _softmax(self, x: Value, axis: int, may_be_nan: bool) -> Padded:
        """Outside attention, as in a pooling with learnt weights."""
        fill = self._rely_on(x, axis, lambda fill: fill.number <= HIDING)
        if fill.number > -math.inf:
            assert x.node
            # Of the logits, the host can compute only the mask, and that must be all that hides.
            hiding = [each for each in x.node.inputs if self._fact(each).fills]
            if len(hiding) != 1 or axis != x.rank - 1 or not self._shows_a_key(x, hiding[0]):
                raise PaddingShows
        is_square = len(self.axes_of(x)) > 1
        return Padded({axis: Fill(0, fill.zeroed)}, may_be_nan=may_be_nan or is_square)

    def _shows_a_key(self, logits: Value, mask: Value) -> bool:
        assert logits.node
        if logits.node.op.name == "add":
            return self._assume(mask, _sees_a_key)
        if logits.node.op.name != "where" or mask is not logits.node.inputs[0]:
            return False
        is_hidden_if = self._facts[mask].fills[mask.rank - 1].number
        return self._assume(mask, lambda flags, _: bool((flags != is_hidden_if).any(-1).all()))


def _is_zero(fill: Fill | None) -> bool:
    return fill is not None and fill.is_exact and fill.number == 0


def _is_neutral(fill: Fill, function: str, x: Value) -> bool:
    """Whether a reduction can take it in and not change."""
    if function in ("sum", "prod"):
        return fill.is_exact and fill.number == (function == "prod")
    if function not in ("min", "max") or not fill.is_exact:
        return False
    least, most = extremes(x.dtype)
    return bool(fill.number <= least if function == "max" else fill.number >= most)
