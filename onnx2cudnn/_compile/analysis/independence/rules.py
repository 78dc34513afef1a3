"""Derives the fact about a primitive's results from the facts about its operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol, cast

from onnx2cudnn._compile.analysis.independence import integers
from onnx2cudnn._compile.analysis.independence.axes import carried_axes
from onnx2cudnn._compile.analysis.independence.facts import (
    Certainty,
    Dependence,
    Fact,
    NotSeparable,
    RowCount,
    Rows,
    Separable,
    ratio,
)
from onnx2cudnn._compile.analysis.matching import piece_of_concatenation
from onnx2cudnn._importer.model import OnnxNode
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import Shape, with_axis

# Each reads or writes its first operand along `axis`, where its second says.
_Indexing = ops.Gather | ops.GatherElements | ops.Scatter | ops.Interpolate
# What these do to the rows, a later node may undo: a sort by length, say, and its inverse.
_Rearranging = _Indexing | ops.Pad | ops.ArgSort | ops.Top | ops.Cumulative
# The ONNX ops that rearrange in several primitives, none of which undoes another.
_ORDERING = ("TopK", "CumSum", "CumProd")

_COMBINES = "computes across the rows"
_MOVES = "takes rows from other rows' places"
_USES_COUNT = "depends on how many rows there are"
_REGROUPS = "arranges the rows in a way that cannot be followed"


class Knowledge(Protocol):
    """What the rules ask of the trace."""

    count: RowCount

    def fact_of(self, x: Value) -> Fact: ...

    def assume_in_own_row(self, index: Value, rows: Rows, span: int) -> bool:
        """Makes that a precondition of the verdict, if it can be one."""


def derive(node: Node, known: Knowledge, source: OnnxNode) -> Fact:
    """`source` is the ONNX node which is being lowered."""
    if piece := piece_of_concatenation(node):
        return known.fact_of(piece)
    facts = [*map(known.fact_of, node.inputs)]
    if any(isinstance(x, Dependence) for x in facts):
        return _inherited(node, facts, known.count, source)
    try:
        return _separable(node, cast(list[Separable], facts), known)
    except NotSeparable as found:
        return Dependence(found.certainty, str(source), found.reason)


def use_of_position(fact: Separable) -> str:
    assert fact.integers
    what = "each row's place among the rows" if fact.integers.per_row else "the count of rows"
    return f"uses {what} as a number, which it has from {fact.integers.origin}"


def check_shape(shape: Shape, rows: Rows | None, count: RowCount) -> None:
    """Only the rows' axis may grow with their count, and it must hold whole rows."""
    axes = count.axes_of(shape)
    if len(axes) > 1 and rows and not rows.alike:
        raise NotSeparable(Certainty.UNLESS_UNDONE, "pairs each row with every other")
    if axes != ([rows.axis] if rows else []):
        raise NotSeparable(Certainty.UNKNOWN, _REGROUPS)
    if rows:
        share = count.per_row(shape[rows.axis])
        if share is None or ratio(share, rows.inner or 1) is None:
            raise NotSeparable(Certainty.UNKNOWN, _REGROUPS)


def _inherited(node: Node, facts: Sequence[Fact], count: RowCount, source: OnnxNode) -> Dependence:
    """The surest of the operands' dependences, once this node has had its chance to undo them."""
    op, shape, found = node.op, node.inputs[0].shape, []
    cuts_rows = isinstance(op, ops.Slice) and any(
        (op.steps[axis], op.shape[axis]) != (1, shape[axis]) for axis in count.axes_of(shape)
    )
    rearranges = cuts_rows or isinstance(op, _Indexing | ops.Concat)
    for place, fact in enumerate(facts):
        if not isinstance(fact, Dependence):
            continue
        if fact.certainty is Certainty.CERTAIN:  # as an index, it may only say where a row was put
            may_undo = isinstance(op, _Indexing) and place == 1
        else:
            may_undo = rearranges and fact.certainty is Certainty.UNLESS_UNDONE
        if may_undo and not (source.op_type in _ORDERING and fact.node == str(source)):
            doubt = "" if fact.node == str(source) else f", and {source} may or may not undo that"
            fact = Dependence(Certainty.UNKNOWN, fact.node, fact.reason + doubt)
        found.append(fact)
    return max(found, key=lambda x: x.certainty)


def _separable(node: Node, facts: list[Separable], known: Knowledge) -> Separable:
    op, count = node.op, known.count
    rows: Rows | None
    if isinstance(op, _Indexing) and facts[1].is_positional:
        rows = _at_own_rows(node, op, facts, known)
        facts[1] = Separable(facts[1].rows)
    elif isinstance(op, ops.Reshape):
        rows = facts[0].rows and _reshaped(node, facts[0].rows, count)
    elif isinstance(op, ops.Slice):
        rows = _sliced(node, op, facts[0].rows, count)
    elif isinstance(op, ops.Expand) and not facts[0].rows:
        rows = count.broadcast_rows(op.shape)
    elif not isinstance(op, ops.Expand) and count.affects(*op.sizes):
        raise NotSeparable(Certainty.UNKNOWN, _USES_COUNT)
    else:
        rows = _carried(node, [x.rows for x in facts], count)
    check_shape(node.output.shape, rows, count)
    found = integers.of_result(node, [x.integers for x in facts], count)
    if found is None and (positional := next((x for x in facts if x.is_positional), None)):
        raise NotSeparable(Certainty.UNLESS_UNDONE, use_of_position(positional))
    return Separable(rows, found or integers.of_type(node.output.dtype))


def _carried(node: Node, operands: Sequence[Rows | None], count: RowCount) -> Rows | None:
    """For a primitive that carries its operands' rows through to one axis of its result."""
    if not any(operands):
        return None
    op, shape = node.op, node.output.shape
    if (maps := carried_axes(node)) is None:
        raise NotSeparable(Certainty.UNKNOWN, f"needs a {op.name}, for which there is no rule")
    placed = []
    for rows, axes in zip(operands, maps, strict=True):
        if rows and rows.axis not in axes:
            _check_consumed(op, rows)
            return None
        if rows:
            placed.append(rows._replace(axis=axes[rows.axis]))
    axis, alike = placed[0].axis, all(rows.alike for rows in placed)
    if any(rows.axis != axis for rows in placed):
        raise NotSeparable(Certainty.UNLESS_UNDONE, "pairs each row with every other")
    if len(inners := {rows.inner for rows in placed} - {None}) > 1:
        raise NotSeparable(Certainty.UNKNOWN, "joins axes that hold the rows in different orders")
    if isinstance(op, ops.Concat) and op.axis == axis:
        joined = Rows(axis, next(iter(inners), 1), alike)
        for piece in node.inputs:
            check_shape(piece.shape, joined, count)
        return joined
    # These two take an operand that is too short as the first rows' own, and broadcast nothing.
    broadcasts = not isinstance(op, ops.GatherElements | ops.Scatter)
    for x, rows, axes in zip(node.inputs, operands, maps, strict=True):
        for size in (x.shape[source] for source, target in axes.items() if target == axis):
            if not (size == shape[axis] if rows else size == 1 and broadcasts):
                raise NotSeparable(Certainty.UNKNOWN, _REGROUPS)
    return Rows(axis, next(iter(inners), None), alike)


def _check_consumed(op: ops.Op, rows: Rows) -> None:
    """For a primitive that works along the rows' axis. Only a shared result gets past it."""
    if rows.alike and isinstance(op, ops.Reduce):
        if op.function in ("min", "max", "mean"):
            return
        raise NotSeparable(Certainty.UNLESS_UNDONE, _USES_COUNT)
    if rows.alike:
        raise NotSeparable(Certainty.UNKNOWN, "works along the rows")
    if isinstance(op, _Rearranging):
        reason = _MOVES if isinstance(op, _Indexing | ops.Pad) else _COMBINES
        raise NotSeparable(Certainty.UNLESS_UNDONE, reason)
    if isinstance(op, ops.DynamicQuantize):
        raise NotSeparable(Certainty.CERTAIN, "takes one scale from all the rows")
    raise NotSeparable(Certainty.CERTAIN, _COMBINES)


def _reshaped(node: Node, rows: Rows, count: RowCount) -> Rows:
    """A row's elements come in runs of one length, which a reshape does not change."""
    source, target = node.inputs[0].shape, node.output.shape
    if len(axes := count.axes_of(target)) != 1:
        raise NotSeparable(Certainty.UNKNOWN, _REGROUPS)
    (axis,) = axes
    before, after = math.prod(source[rows.axis + 1 :]), math.prod(target[axis + 1 :])
    if rows.inner is None and (before, source[rows.axis]) == (after, target[axis]):
        return rows._replace(axis=axis)
    inner = rows.inner or ratio(after, before) or 1
    check_shape(source, rows._replace(inner=inner), count)
    if (inner_now := ratio(inner * before, after)) is None:
        raise NotSeparable(Certainty.UNKNOWN, _REGROUPS)
    return Rows(axis, inner_now, rows.alike)


def _sliced(node: Node, op: ops.Slice, rows: Rows | None, count: RowCount) -> Rows | None:
    if count.affects(*(with_axis(op.starts, rows.axis, 0) if rows else op.starts)):
        raise NotSeparable(Certainty.UNLESS_UNDONE, _USES_COUNT)
    if rows is None:
        return None
    size = node.inputs[0].shape[rows.axis]
    start, step, taken = op.starts[rows.axis], op.steps[rows.axis], op.shape[rows.axis]
    if rows.inner is None or (rows.alike and size == count.size):
        return count.broadcast_rows(op.shape)
    skipped = count.per_row(start)
    if (
        step == 1
        and skipped is not None
        and count.per_row(taken)
        and ratio(skipped, rows.inner) is not None
    ):
        return rows
    if step > 1 and taken * step == size and (inner := ratio(rows.inner, step)):
        if not count.affects(start):  # it is below the step, as the slice fits
            return rows._replace(inner=inner)
    raise NotSeparable(Certainty.UNKNOWN if rows.alike else Certainty.UNLESS_UNDONE, _MOVES)


def _at_own_rows(node: Node, op: _Indexing, facts: Sequence[Separable], known: Knowledge) -> Rows:
    """For an index that is positional. It must take each row to that row's part of the data."""
    data, indices, *rest = facts
    index, count = indices.integers, known.count
    assert index
    if not (data.rows and data.rows.axis == op.axis):
        raise NotSeparable(Certainty.UNLESS_UNDONE, use_of_position(indices))
    inner = data.rows.inner or index.per_row
    is_own = index.per_row == inner and ratio(index.period, inner) is not None
    if is_own and indices.rows and not (index.low >= 0 and index.high < inner):
        is_own = not index.period and known.assume_in_own_row(node.inputs[1], indices.rows, inner)
    if not (is_own and indices.rows):
        raise NotSeparable(Certainty.UNKNOWN, "has an index that may reach into another row")
    check_shape(node.inputs[0].shape, data.rows._replace(inner=inner), count)
    if not isinstance(op, ops.Gather) and indices.rows.axis != (
        0 if isinstance(op, ops.Interpolate) else op.axis
    ):
        raise NotSeparable(Certainty.UNKNOWN, _REGROUPS)
    if not isinstance(op, ops.Scatter):
        return cast(Rows, _carried(node, [None, indices.rows, *(x.rows for x in rest)], count))
    updates = rest[0].rows
    if not updates or updates.inner not in (None, indices.rows.inner):
        raise NotSeparable(Certainty.UNKNOWN, _REGROUPS)
    return Rows(op.axis, inner)
