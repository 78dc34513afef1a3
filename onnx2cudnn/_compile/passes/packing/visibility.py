"""Builds flags for the tokens that attention's masks show, with no tensor of queries x keys.

A mask's expression is evaluated on intervals, which hold its value for every query.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnx2cudnn._compile.analysis.padding.facts import HIDING
from onnx2cudnn._compile.passes.fuse.attention.expressions import InlinedMask
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import BOOL, Shape, with_rank

# Far enough apart for a key below the first to have no weight beside one above the second.
_HIDDEN_UP_TO, _SHOWN_ABOVE = HIDING / 2, HIDING / 10


class _Interval(NamedTuple):
    low: Value
    high: Value


def may_be_seen(b: Builder, masks: Iterable[InlinedMask], shape: Shape) -> Value | None:
    """False, in `[batch, length]`, for each key that no query of any layer sees.

    None if a mask has a step that cannot be bounded.
    """
    flags = []
    for mask in masks:
        if not (bounds := _bounds(b, mask, on_diagonal=False)):
            return None
        hidden = b.apply("less_equal", _over_heads(b, "max", bounds.high), _HIDDEN_UP_TO)
        flags.append(b.apply("not", hidden))
    return b.expand(functools.reduce(functools.partial(b.apply, "or"), flags), shape)


def sees_itself(b: Builder, masks: Iterable[InlinedMask]) -> Value:
    """True for each query that is sure to. One that sees no key averages the hidden ones too."""

    def in_layer(mask: InlinedMask) -> Value:
        if not (bounds := _bounds(b, mask, on_diagonal=True)):
            return b.constant(False)
        return b.apply("less", _SHOWN_ABOVE, _over_heads(b, "min", bounds.low))

    return functools.reduce(functools.partial(b.apply, "and"), map(in_layer, masks))


def _over_heads(b: Builder, function: ops.rows.Reduction, x: Value) -> Value:
    x = b.reduce(function, b.reshape(x, with_rank(x.shape, 4)), [1])
    return b.squeeze(x, 1, 2)


def _bounds(b: Builder, mask: InlinedMask, on_diagonal: bool) -> _Interval | None:
    """For each key: over all queries, or `on_diagonal` for the key's own."""

    def of_operand(x: Value) -> _Interval:
        if x.rank and on_diagonal and x.shape[3] == 1:
            x = b.move_axis(x, 2, 3)
        if not x.rank or x.shape[2] == 1:
            return _Interval(x, x)
        return _Interval(b.reduce("min", x, [2]), b.reduce("max", x, [2]))

    terms: list[_Interval | None] = [*map(of_operand, mask.operands)]
    for op, taken in mask.expression.steps:
        known = [*filter(None, (terms[i] for i in taken))]
        terms.append(_result(b, op, known) if len(known) == len(taken) else None)
    return terms[-1]


def _result(b: Builder, op: ops.Op, operands: Sequence[_Interval]) -> _Interval | None:
    """Integers are taken not to wrap."""
    name, x = op.name, operands[0]
    corners = [b.emit(op, *ends) for ends in itertools.product(*map(dict.fromkeys, operands))]
    if len(corners) == 1:
        return _Interval(corners[0], corners[0])
    is_logic = x.low.dtype == BOOL
    if corners[0].dtype == BOOL and not (is_logic or name in ("less", "less_equal")):
        return _Interval(b.constant(False), b.constant(True))
    if name in ("and", "or", "xor", "not") and not is_logic:
        return None
    if name == "div" and operands[1].low is not operands[1].high:
        return None
    # All else that a mask's expression may hold has its extremes at the corners, or at zero.
    low, high = (
        functools.reduce(functools.partial(b.apply, end), corners) for end in ("min", "max")
    )
    return _Interval(b.mul(low, 0) if name == "abs" else low, high)
