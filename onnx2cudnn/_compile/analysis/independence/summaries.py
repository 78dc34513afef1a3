"""Rules for whole ONNX nodes whose lowerings cannot be traced with a symbolic count of rows.

Those are loops, which the host drives, and ops whose definitions give them a batch axis, but whose
lowerings need its size as an integer, as LSTM's does, or put all samples in one table.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias, cast

from onnx2cudnn._compile.analysis.independence import rules
from onnx2cudnn._compile.analysis.independence.axes import Opaque
from onnx2cudnn._compile.analysis.independence.facts import (
    Certainty,
    Dependence,
    Fact,
    Rows,
    Separable,
)
from onnx2cudnn._compile.analysis.independence.tracing import FactTracer
from onnx2cudnn._importer.model import Block, Item, OnnxNode
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, is_filled_with
from onnx2cudnn._ir.dims import all_equal, equal, pinned
from onnx2cudnn._ir.graph import Lineage, Value
from onnx2cudnn._ir.types import BOOL, INT64, Shape, TensorType, require, with_axis


class ModelTracer(FactTracer):
    """Takes a node's results from its summary, if it has one, and otherwise from its lowering."""

    def lower_node(self, node: OnnxNode, callers: Lineage) -> None:
        try:
            super().lower_node(node, callers)
        finally:
            self.note_guards(node)

    def results_of(self, node: OnnxNode, items: list[Item]) -> Sequence[Item]:
        if node.op_type in _LOOPS:
            return _LOOPS[node.op_type](self, node, items)
        if node.op_type in _BATCHED and self._has_rows(items):
            return _BATCHED[node.op_type](self, node, items)
        if node.op_type == "Concat" and self._has_rows(items):
            pieces = cast(list[Value], items)
            if not any(x.size for x in pieces):  # caches before the first token
                return [_empty_concatenation(self, pieces, node.attributes["axis"])]
        results = super().results_of(node, items)
        if node.op_type in ("ArgMin", "ArgMax"):
            x, y = cast(Value, items[0]), cast(Value, results[0])
            self.bound(y, 0, x.shape[x.axis(node.attributes.get("axis", 0))] - 1)
        return results

    def _has_rows(self, items: Sequence[Item]) -> bool:
        return any(isinstance(x, Value) and self.count.affects(*x.shape) for x in items)


def _empty_concatenation(b: FactTracer, pieces: Sequence[Value], axis: int) -> Value:
    fullest = max(pieces, key=lambda x: x.rank)
    alike = (x.type for x in pieces if x.rank == fullest.rank)
    return b.empty(ops.Concat(fullest.axis(axis)).infer(*alike))


def _recurrent(b: FactTracer, node: OnnxNode, items: list[Item]) -> list[Item]:
    x, _, r = cast(list[Value], items[:3])
    require(x.rank == r.rank == 3, "X and R must have rank 3")
    directions, hidden, batch_first = r.shape[0], r.shape[2], node.attributes.get("layout", 0)
    axis = 0 if batch_first else 1
    batch, steps = x.shape[axis], x.shape[1 - axis]
    # X, W, R, B, the lengths, the two states and the peepholes.
    axes = (axis, None, None, None, 0, axis, axis, None)
    for operand, place in zip(items, axes, strict=False):
        if isinstance(operand, Value) and place is not None:
            require(equal(operand.shape[place], batch), "its inputs differ in their batch size")
    if batch_first:
        y, state = ((batch, steps, directions, hidden), 0), ((batch, directions, hidden), 0)
    else:
        y, state = ((steps, directions, batch, hidden), 2), ((directions, batch, hidden), 1)
    return [
        _opaque(b, name, TensorType(x.dtype, shape), place, items, axes)
        for name, (shape, place) in zip(node.outputs, (y, state, state), strict=False)
    ]


def _spectrum(b: FactTracer, node: OnnxNode, items: list[Item]) -> list[Item]:
    x, *others = cast(list[Value], items)
    settings = [each and b.constant(b.known(each)[0]) for each in others]
    if node.op_type == "DFT":
        given = settings[1].item() if settings[1:] and isinstance(settings[1], Constant) else None
        # With no axis given, it is the second, or from opset 20 on the last but one.
        if x.rank < 3 or x.axis(node.attributes.get("axis", 1) if given is None else given) == 0:
            b.stop("transforms along its first axis")
    return _sample_by_sample(b, node, [x, *settings], batched=[0])


def _sample_by_sample(
    b: FactTracer, node: OnnxNode, items: Sequence[Item], batched: Collection[int]
) -> list[Item]:
    """For an op whose `batched` inputs start with the batch. One sample gives its shape."""
    samples = list(items)
    for place, x in enumerate(items):
        if isinstance(x, Value) and (place in batched or not isinstance(x, Constant)):
            shape = with_axis(x.shape, 0, 1) if place in batched else x.shape
            samples[place] = Value(TensorType(x.dtype, tuple(map(pinned, shape))))
    (y,) = cast(list[Value], node.lower(Tracer(b.pool), node, samples))
    type = TensorType(y.dtype, with_axis(y.shape, 0, cast(Value, items[0]).shape[0]))
    axes = [0 if place in batched else None for place in range(len(items))]
    return [_opaque(b, node.outputs[0], type, 0, items, axes)]


def _grid_sample(b: FactTracer, node: OnnxNode, items: list[Item]) -> list[Item]:
    """Every mode reads what the linear one might: the pixels of a point's own image."""
    return [b.emit(ops.Sample(), *cast(list[Value], items))]


def _affine_grid(b: FactTracer, node: OnnxNode, items: list[Item]) -> list[Item]:
    theta, size = cast(list[Value], items)
    spatial = b.known_symbolically(size)[0].tolist()[2:]
    type = TensorType(theta.dtype, (theta.shape[0], *spatial, len(spatial)))
    return [_opaque(b, node.outputs[0], type, 0, [theta], [0])]


def _opaque(
    b: FactTracer,
    name: str,
    type: TensorType,
    axis: int,
    items: Sequence[Item],
    axes: Sequence[int | None],
) -> Value:
    given = [(x, place) for x, place in zip(items, axes, strict=False) if isinstance(x, Value)]
    op = Opaque(type, axis, tuple(place for _, place in given), f"{b.node}: {name}")
    return b.emit(op, *(x for x, _ in given))


def _loop(b: FactTracer, node: OnnxNode, items: list[Item]) -> list[Item]:
    body: Block = node.attributes["body"]
    trips, condition, *initial = cast(list[Value], [*items, None, None][: max(len(items), 2)])
    counter, flag = ((1,) if info.shape else () for info in body.declared_inputs[:2])
    state = [_forgetting_numbers(b, x) for x in initial]
    step = b.declare(TensorType(INT64, counter), Separable())
    goes_on, *results = _tensors(b, b.inline(body, [step, b.full(flag, True, BOOL), *state]))
    for decider in filter(None, (trips, condition, goes_on)):
        if not isinstance(fact := b.fact_of(decider), Separable) or fact.rows or fact.is_positional:
            b.stop_at_condition(decider)
    final, stacked = _settled(b, state, results)
    if not stacked:
        return [*final]
    if not (trips and all(is_filled_with(x, True) for x in filter(None, (condition, goes_on)))):
        b.stop("gives outputs whose length depends on data")
    length = b.known_symbolically(trips)[0].item()
    return [*final, *(_stacked(b, y, 0, length) for y in stacked)]


def _scan(b: FactTracer, node: OnnxNode, items: list[Item]) -> list[Item]:
    body: Block = node.attributes["body"]
    if len(items) != len(body.inputs):
        b.stop("has the batch axis of opset 8, for which there is no rule")
    tensors, count = _tensors(b, items), node.attributes["num_scan_inputs"]
    state, slices = [_forgetting_numbers(b, x) for x in tensors[:-count]], []
    axes = node.attributes.get("scan_input_axes", (0,) * count)
    for x, axis in zip(tensors[-count:], axes, strict=True):
        if b.count.affects(length := x.shape[x.axis(axis)]):
            b.stop("steps through the rows")
        slices.append(_forgetting_numbers(b, b.select(x, x.axis(axis), 0)))
    final, stacked = _settled(b, state, _tensors(b, b.inline(body, [*state, *slices])))
    axes = node.attributes.get("scan_output_axes", (0,) * len(stacked))
    pairs = zip(stacked, axes, strict=True)
    return [*final, *(_stacked(b, y, axis % (y.rank + 1), length) for y, axis in pairs)]


def _tensors(b: FactTracer, items: Sequence[Item]) -> list[Value]:
    if not all(isinstance(x, Value) for x in items):
        b.stop("carries a sequence or an optional")
    return cast(list[Value], list(items))


def _in_any_step(b: FactTracer, x: Value) -> Fact:
    """What holds of `x` in a loop, whose other steps give it other numbers."""
    if isinstance(fact := b.fact_of(x), Dependence):
        return fact
    if fact.is_positional:
        return Dependence(Certainty.UNKNOWN, str(b.node), rules.use_of_position(fact))
    return Separable(fact.rows and Rows(fact.rows.axis, fact.rows.inner or 1))


def _forgetting_numbers(b: FactTracer, item: Item) -> Value:
    (x,) = _tensors(b, [item])
    return b.declare(x.type, _in_any_step(b, x))


def _settled(
    b: FactTracer, state: Sequence[Value], results: Sequence[Value]
) -> tuple[list[Value], Sequence[Value]]:
    """A loop's last state, and its other results. By induction, each step must keep the facts."""
    require(len(results) >= len(state), "its body does not give the values that it carries")
    for before, after in zip(state, results, strict=False):
        if before.rank != after.rank or not all_equal(before.shape, after.shape):
            b.stop("carries a tensor that changes its shape")
        fact = _in_any_step(b, after)
        if isinstance(fact, Dependence):  # from the next step on, it may be in any result
            spoilt = [b.declare(y.type, fact) for y in results]
            return spoilt[: len(state)], spoilt[len(state) :]
        if isinstance(first := _in_any_step(b, before), Separable) and first != fact:
            b.stop("carries a tensor whose rows change their order")
    return [_forgetting_numbers(b, x) for x in state], results[len(state) :]


def _stacked(b: FactTracer, y: Value, axis: int, length: int) -> Value:
    if length < 1:
        b.stop("never runs")
    fact = _in_any_step(b, y)
    if isinstance(fact, Separable) and fact.rows and fact.rows.axis >= axis:
        fact = Separable(fact.rows._replace(axis=fact.rows.axis + 1))
    shape: Shape = (*y.shape[:axis], length, *y.shape[axis:])
    return b.declare(TensorType(y.dtype, shape), fact)


Summary: TypeAlias = Callable[[FactTracer, OnnxNode, list[Item]], list[Item]]
_LOOPS: dict[str, Summary] = {"Loop": _loop, "Scan": _scan}
_BATCHED: dict[str, Summary] = {
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
    **dict.fromkeys(("DFT", "STFT"), _spectrum),
    "DeformConv": functools.partial(_sample_by_sample, batched=[0, 2, 4]),
    "GridSample": _grid_sample,
    "AffineGrid": _affine_grid,
}
