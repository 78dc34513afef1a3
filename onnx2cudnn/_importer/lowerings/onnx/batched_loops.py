"""Runs a loop whose trips are independent as one batch, as JAX's `vmap` would.

The body is lowered once. A value that differs from trip to trip gets a first axis of trips. One
whose length differs too, such as a bag of `EmbeddingBag`, is *ragged*: it is padded to the longest
where it is reduced. Anything that has no rule here leaves the loop to the host.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from onnx2cudnn._importer.lowerings.onnx.indexing import gather
from onnx2cudnn._importer.model import Block, Item, OnnxNode
from onnx2cudnn._importer.tracing.tracer import HostDriven, Tracer
from onnx2cudnn._ir.constants import scalar
from onnx2cudnn._ir.dims import all_equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import BOOL, FLOATS, INT64, with_rank

_POINTWISE = frozenset(
    """Abs Add And Cast CastLike Div Equal Exp Greater GreaterOrEqual Identity Less LessOrEqual Max
    Min Mul Neg Not Or Relu Sigmoid Sqrt Sub Tanh Where""".split()
)
_RESHAPING = frozenset({"Reshape", "Squeeze", "Unsqueeze"})
# By op type: its primitive, and what padding must hold.
_REDUCTIONS: dict[str, tuple[Any, float]] = {
    "ReduceSum": ("sum", 0),
    "ReduceMean": ("sum", 0),
    "ReduceMax": ("max", -math.inf),
    "ReduceMin": ("min", math.inf),
}
_OTHERS = frozenset({"Gather", "If", "SequenceInsert", "Shape", "Slice"})
_MOST_ELEMENTS = 1 << 27  # of one value for all the trips, beyond which they take turns


class _PerTrip(NamedTuple):
    stacked: Value
    offset: int | None = None  # if its one element is the trip's number plus this


class _Ragged(NamedTuple):
    """Each trip has the rows from its start up to its end."""

    starts: Value
    ends: Value
    shape: tuple[int, ...]  # of a row
    rows: Callable[[Value], Value]  # gives `[trips, n, *shape]` for indices of `[trips, n]`
    source: Value | None = None  # if they are plainly the rows of this


class _Appended(NamedTuple):
    """A carried sequence, and what each trip has added to it."""

    name: str
    element: _PerTrip | Value | None = None


_Term: TypeAlias = Value | _PerTrip | _Ragged | _Appended | None
_Scope: TypeAlias = MutableMapping[str, _Term]


def _need(condition: object) -> None:
    if not condition:
        raise HostDriven


def _has_rules(block: Block) -> bool:
    known = _POINTWISE | _RESHAPING | _REDUCTIONS.keys() | _OTHERS
    return all(
        node.op_type in known
        and "body" not in node.attributes  # a model's function may have any name
        and all(map(_has_rules, node.blocks))
        for node in block.nodes
    )


def batched_loop(b: Tracer, inputs: Sequence[Item], body: Block) -> tuple[Value, ...]:
    """A sequence that the loop fills is given as a stack, for its `ConcatFromSequence`."""
    node, (most, condition, *carried) = b.node, (*inputs, None, None)[: max(len(inputs), 2)]
    assert node
    _need(_has_rules(body) and len(body.inputs) == 2 + len(carried) < 2 + len(body.outputs))
    outer: _Scope = {name: _tensor(b.lookup(name)) for name in body.captures}
    # Of what a loop carries, only an unread counter and a sequence of its results can be batched.
    for x, name in zip(carried, node.outputs, strict=False):
        readers = [reader.op_type for reader in b.block.readers(name)] if name else []
        allowed = ["ConcatFromSequence"] if x == [] else []
        _need(readers == allowed and name not in b.block.outputs)
        _need(x == [] or (isinstance(x, Value) and x.dtype == INT64 and scalar(x) == 0))

    bound = _bound(b, node, body, outer) if most is None else _tensor(most)
    _need(bound.size == 1 and bound.dtype == INT64)
    _need(most is None or condition is None or scalar(_tensor(condition)))
    trips = _Trips(b, max(b.known_symbolically(bound)[0].item(), 0))
    _need(trips.count > 0)
    number, flag = ((1,) if x.shape else () for x in body.declared_inputs[:2])
    arguments: list[_Term] = [trips.numbers(number), b.full(flag, True, BOOL)]
    for x, name in zip(carried, body.inputs[2:], strict=True):
        arguments.append(trips.numbers(x.shape) if isinstance(x, Value) else _Appended(name))
    scope = ChainMap(dict(zip(body.inputs, arguments, strict=True)), outer)
    goes_on, *results = trips.run(body, scope)
    _need(most is None or (isinstance(goes_on, Value) and scalar(goes_on)))

    outputs = []
    for given, y in zip(arguments[2:], results, strict=False):
        if isinstance(given, _Appended):
            _need(isinstance(y, _Appended) and y.name == given.name)
            outputs.append(trips.stacked(cast(_Appended, y).element))
        else:
            _need(isinstance(y, _PerTrip) and y.offset == 1)
            outputs.append(bound)
    return *outputs, *map(trips.stacked, results[len(carried) :])


def _bound(b: Tracer, loop: OnnxNode, body: Block, outer: _Scope) -> Value:
    """The `n` of `while counter < n`, where the counter is carried."""
    before, after = b.block.producer(loop.inputs[1]), body.producer(body.outputs[0])
    if not (before and after and before.op_type == after.op_type == "Less" and not after.blocks):
        raise HostDriven
    counters = zip(loop.inputs[2:], body.outputs[1:], strict=False)
    _need((before.inputs[0], after.inputs[0]) in counters and before.inputs[1] == after.inputs[1])
    return _tensor(outer.get(after.inputs[1]))


def _tensor(x: object) -> Value:
    if not isinstance(x, Value):
        raise HostDriven
    return x


class _Trips:
    """Lowers a body's nodes for `count` trips at once. A plain `Value` is the same for all."""

    def __init__(self, b: Tracer, count: int) -> None:
        self._b, self.count = b, count

    def numbers(self, shape: tuple[int, ...]) -> _PerTrip:
        return _PerTrip(self._b.positions((self.count, *shape), 0), 0)

    def stacked(self, x: _Term) -> Value:
        if isinstance(x, _PerTrip):
            return x.stacked
        return self._b.expand(x := _tensor(x), (self.count, *x.shape))

    def run(self, block: Block, outer: _Scope, is_branch: bool = False) -> list[_Term]:
        """Every trip takes both branches of an `If`, so those may do nothing that can fail."""
        b, lineage = self._b, self._b.lineage
        scope: _Scope = ChainMap({}, outer, dict(block.constants))
        for node in block.nodes:
            _need(not (is_branch and node.op_type == "Gather"))
            b.lineage, terms = (*lineage, node.name), [*map(scope.get, node.inputs)]
            if node.op_type == "If":
                results = self._branch(node, terms[0], scope)
            else:
                results = [self._lowered(node, terms)]
            _need(all(y.stacked.size <= _MOST_ELEMENTS for y in results if isinstance(y, _PerTrip)))
            scope.update(zip(node.outputs, results, strict=True))
        b.lineage = lineage
        return [scope[name] for name in block.outputs]

    def _plainly(self, node: OnnxNode, operands: Sequence[Any]) -> Value:
        return _tensor(self._b.results_of(node, list(operands))[0])

    def _lowered(self, node: OnnxNode, terms: list[_Term]) -> _Term:
        op, (x, *others) = node.op_type, terms
        if op == "CastLike" and isinstance(like := others[0], _PerTrip):
            others = [self._b.constant(0, like.stacked.dtype)]
        are_shared = all(isinstance(each, Value | None) for each in others)
        if isinstance(x, Value) and are_shared:
            return self._plainly(node, [x, *others])
        if op == "Identity":
            return x
        if op in _POINTWISE:
            return self._pointwise(node, [x, *others])
        if op in _RESHAPING and are_shared:
            return self._reshaped(node, x, others)
        if op in _REDUCTIONS and are_shared and isinstance(x, _Ragged):
            return self._reduced(node, x, others)
        if op == "Slice" and len(others) >= 2:
            return self._sliced(_tensor(x), *others)
        if op == "Gather" and node.attributes.get("axis", 0) == 0:
            return self._gathered(_tensor(x), others[0])
        if op == "SequenceInsert" and isinstance(x, _Appended) and not x.element:
            if len(others) == 1 and isinstance(others[0], _PerTrip | Value):
                return x._replace(element=others[0])
        raise HostDriven

    def _aligned(self, terms: Sequence[_Term]) -> list[Value]:
        """Operands whose own axes broadcast as they would in one trip."""
        stacks = [
            x.stacked if isinstance(x, _PerTrip) else self._b.unsqueeze(_tensor(x), 0)
            for x in terms
        ]
        rank = max(x.rank for x in stacks) - 1
        return [self._b.reshape(x, (x.shape[0], *with_rank(x.shape[1:], rank))) for x in stacks]

    def _pointwise(self, node: OnnxNode, terms: list[_Term]) -> _Term:
        ragged = [x for x in terms if isinstance(x, _Ragged)]
        if not ragged:
            x, step = terms[0], scalar(terms[-1]) if isinstance(terms[-1], Value) else None
            counts = node.op_type == "Add" and isinstance(x, _PerTrip) and x.offset is not None
            offset = cast(Any, x).offset + step if counts and step is not None else None
            return _PerTrip(self._plainly(node, self._aligned(terms)), offset)
        first = ragged[0]
        _need(all(x[:2] == first[:2] and len(x.shape) == len(first.shape) for x in ragged))
        _need(all(_tensor(x).rank <= len(first.shape) for x in terms if x not in ragged))

        def rows(indices: Value) -> Value:
            return self._plainly(
                node, [x.rows(indices) if isinstance(x, _Ragged) else x for x in terms]
            )

        return self._mapped(first, rows)

    def _mapped(self, x: _Ragged, rows: Callable[[Value], Value]) -> _Ragged:
        return _Ragged(x.starts, x.ends, rows(self._b.unsqueeze(x.starts, 1)).shape[2:], rows)

    def _reshaped(self, node: OnnxNode, x: _Term, others: Sequence[_Term]) -> _Term:
        b = self._b
        if isinstance(x, _PerTrip):
            shape = self._plainly(node, [b.select(x.stacked, 0, 0), *others]).shape
            return x._replace(stacked=b.reshape(x.stacked, (self.count, *shape)))
        if not (isinstance(x, _Ragged) and node.op_type == "Unsqueeze"):
            raise HostDriven
        two_rows = self._plainly(node, [b.full((2, *x.shape), 0, INT64), *others]).shape
        _need(two_rows[0] == 2)
        return self._mapped(x, lambda at: b.reshape(x.rows(at), (*at.shape, *two_rows[1:])))

    def _gathered(self, table: Value, indices: _Term) -> _Term:
        if isinstance(indices, _Ragged):
            return self._mapped(indices, lambda at: gather(self._b, table, indices.rows(at)))
        return _PerTrip(gather(self._b, table, self.stacked(indices)))

    def _sliced(self, x: Value, start: _Term, end: _Term, *others: _Term) -> _Term:
        """Along the first axis, with a step of 1."""
        b, size = self._b, x.shape[0]
        _need(all(not y or scalar(_tensor(y)) == n for y, n in zip(others, (0, 1), strict=False)))
        first, last = (y.offset if isinstance(y, _PerTrip) else None for y in (start, end))
        if first is not None and last == first + 1 and 0 <= first <= size - self.count:
            return _PerTrip(b.unsqueeze(b.narrow(x, 0, first, self.count), 1))

        def clamped(bound: _Term) -> Value:
            at = b.cast(b.reshape(self.stacked(bound), (self.count,)), INT64)
            return b.clamp(b.where(b.apply("less", at, 0), b.add(at, size), at), 0, size)

        _need(size > 0)
        return _Ragged(clamped(start), clamped(end), x.shape[1:], lambda at: gather(b, x, at), x)

    def _reduced(self, node: OnnxNode, x: _Ragged, others: Sequence[_Term]) -> _PerTrip:
        b, (function, fill) = self._b, _REDUCTIONS[node.op_type]
        given = others[0] if others else b.constant(node.attributes.get("axes", ()), INT64)
        _need(scalar(_tensor(given)) == 0)
        lengths = b.unsqueeze(b.apply("max", b.sub(x.ends, x.starts), 0), 1)
        longest = b.known_symbolically(b.reduce("max", lengths, [0]))[0].item()
        _need(self.count * longest * math.prod(x.shape) <= _MOST_ELEMENTS)
        places, starts = b.positions((1, max(longest, 1)), 1), b.unsqueeze(x.starts, 1)
        # Padding repeats a row that some trip reads, so that it meets no index out of range.
        spare = b.reduce("max", b.where(b.apply("less", 0, lengths), starts, 0), [0])
        is_real = b.apply("less", places, lengths)
        rows = x.rows(b.where(is_real, b.add(starts, places), spare))
        _need(rows.dtype in FLOATS)
        rows = rows if longest > 0 else b.full(rows.shape, 0, rows.dtype)
        is_real, lengths = (b.reshape(y, y.shape + (1,) * len(x.shape)) for y in (is_real, lengths))
        y = b.reduce(function, b.where(is_real, b.widen(rows), fill), [1])
        if node.op_type == "ReduceMean":
            y = b.div(y, b.cast(lengths, y.dtype))
        y = b.cast(y, rows.dtype)
        return _PerTrip(y if node.attributes.get("keepdims", 1) else b.squeeze(y, 1))

    def _branch(self, node: OnnxNode, condition: _Term, scope: _Scope) -> list[_Term]:
        b, flags = self._b, self._b.reshape(self.stacked(condition), (self.count,))

        def chosen(yes: _Term, no: _Term) -> _Term:
            if isinstance(yes, _Ragged) and isinstance(no, _Ragged):
                _need(yes.source and yes.source is no.source)
                starts, ends = (b.where(flags, *pair) for pair in zip(yes[:2], no[:2], strict=True))
                return yes._replace(starts=starts, ends=ends)
            one, other = self.stacked(yes), self.stacked(no)
            _need(all_equal(one.shape, other.shape))
            return _PerTrip(b.where(b.along(flags, 0, one.rank), one, other))

        branches = (node.attributes[name] for name in ("then_branch", "else_branch"))
        return [*map(chosen, *(self.run(block, scope, is_branch=True) for block in branches))]
