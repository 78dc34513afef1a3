"""Proves that a mask is causal, perhaps with a window and with some keys hidden from all queries.

    where(key <= query and key > query - window and seen[key], 0, hidden)

Generated kernels find that in a mask's numbers as they run. cuDNN must be told when it compiles.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnx2cudnn._compile.passes.fuse.attention.expressions import (
    inline_mask,
    producer,
    varies_by_query_and_key,
    with_views_on_operands,
)
from onnx2cudnn._compile.passes.fuse.attention.scores import SWALLOWING
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.constants import Constant, scalar
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Lineage, Progression, Value
from onnx2cudnn._ir.types import BOOL, FLOAT32, INT32, INT64, Array

_MOST_STEPS = 16
_WIDEST_WINDOW = 1 << 24  # cuDNN compares positions in float32


class CausalMask(NamedTuple):
    window: int  # how many keys a query sees, its own included; 0 for all up to its own
    seen: Value | None  # which keys any query may see, if not all
    hidden: float  # what is added to the other scores
    conditions: list[Value]  # that all hold where a score is left as it is
    lineage: Lineage

    def blind_queries(self, b: Builder) -> Value:
        """Which queries see no key. It stores nothing of queries x keys."""
        visible = functools.reduce(functools.partial(b.apply, "and"), self.conditions)
        mask = inline_mask(b, b.where(visible, b.constant(0, FLOAT32), -math.inf))
        spans = b.emit(ops.KeySpans(mask.expression), *mask.operands)
        return b.apply("equal", b.narrow(spans, 3, 2, 1), 0)


class _Reach(NamedTuple):
    """The least and the most that a visible key lies behind its query."""

    least: int | None = None
    most: int | None = None


def causal_mask(b: Builder, mask: Value) -> CausalMask | None:
    """Takes an additive mask with no more queries than keys."""
    mask, lineage = with_views_on_operands(b, mask)
    if not (choice := _choice(b, mask)):
        return None
    test, shows_if, hidden = choice
    conditions, per_key, reaches = [], [], []
    for term, holds in _conjuncts(test, shows_if):
        conditions.append(term if holds else b.apply("not", term))
        if not term.rank or term.shape[2] == 1:
            per_key.append(conditions[-1])
        elif reach := _reach(term, holds):
            reaches.append(reach)
        else:
            return None
    # A symbolic offset counts earlier tokens. Inequalities guard that it is 0, and tie no symbols.
    least = max((x.least for x in reaches if x.least is not None), default=None)
    if least is None or not 0 <= least <= 0:
        return None
    windows = [x.most - least + 1 for x in reaches if x.most is not None]
    if is_symbolic(windows) or (window := min(windows, default=_WIDEST_WINDOW)) < 1:
        return None
    seen = functools.reduce(functools.partial(b.apply, "and"), per_key) if per_key else None
    return CausalMask(window if window < _WIDEST_WINDOW else 0, seen, hidden, conditions, lineage)


def _choice(b: Builder, mask: Value) -> tuple[Value, bool, float] | None:
    """A test, the answer for which the mask is 0, and what it is otherwise."""
    op, inputs = producer(mask)
    if isinstance(op, ops.Cast) and inputs[0].dtype.itemsize <= mask.dtype.itemsize:
        return _choice(b, inputs[0])
    if op and op.name == "where" and varies_by_query_and_key(inputs[0]):
        for shows_if, (zero, hidden) in ((True, inputs[1:]), (False, inputs[:0:-1])):
            if scalar(zero) == 0 and (number := scalar(hidden) or 0) <= SWALLOWING:
                return inputs[0], shows_if, number
    elif isinstance(mask, Constant) and mask.rank and (lowest := mask.fact(_sole_hiding_value)):
        return b.constant(mask.array == 0), True, lowest
    return None


def _sole_hiding_value(mask: Array) -> float | None:
    lowest = float(mask.min())
    return lowest if lowest <= SWALLOWING and ((mask == 0) | (mask == lowest)).all() else None


def _conjuncts(x: Value, holds: bool, depth: int = _MOST_STEPS) -> Iterator[tuple[Value, bool]]:
    """Tests, each with an answer, which all have those answers just where `x` is `holds`."""
    op, inputs = producer(x)
    name = op.name if op and depth and varies_by_query_and_key(x) else None
    if name == "not":
        yield from _conjuncts(inputs[0], not holds, depth - 1)
    elif name == ("and" if holds else "or") and x.dtype == BOOL:
        for each in inputs:
            yield from _conjuncts(each, holds, depth // 2)
    else:
        yield x, holds


def _reach(test: Value, holds: bool) -> _Reach | None:
    op, inputs = producer(test)
    if op and op.name in ("less", "less_equal"):
        left, right = map(_linear, inputs if holds else inputs[::-1])
        if left and right:  # visible where query * by_query + key * by_key + margin >= 0
            by_query, by_key, margin = (r - s for s, r in zip(left, right, strict=True))
            margin -= (op.name == "less") == holds
            found = {(1, -1): _Reach(least=-margin), (-1, 1): _Reach(most=margin)}
            return found.get((by_query, by_key))
    if isinstance(op, ops.Slice) and not any(op.starts) and set(op.steps) == {1}:
        test = inputs[0]
    if isinstance(test, Constant) and not test.is_vast and test.rank == 4:
        return test.fact(_true_band if holds else _false_band)
    return None


def _true_band(test: Array) -> _Reach | None:
    behind = np.subtract.outer(*(np.arange(n, dtype=np.int32) for n in test.shape[2:]))
    if not (shown := behind[test[0, 0]]).size:
        return None
    least, most = int(shown.min()), int(shown.max())
    if not (test == ((least <= behind) & (behind <= most))).all():
        return None
    return _Reach(least, None if most == behind.max() else most)


def _false_band(test: Array) -> _Reach | None:
    return _true_band(~test)


def _linear(x: Value, depth: int = _MOST_STEPS) -> tuple[int, int, int] | None:
    """Its step from query to query, its step from key to key, and its first element."""
    op, inputs = producer(x)
    if varies_by_query_and_key(x):
        if not (op and depth and op.name in ("add", "sub")):
            return None
        first, second = (_linear(each, depth // 2) for each in inputs)
        if not (first and second):
            return None
        sign = 1 if op.name == "add" else -1
        by_query, by_key, start = (m + sign * n for m, n in zip(first, second, strict=True))
        return by_query, by_key, start
    if x.size not in (1, *x.shape[2:]) or not (found := _progression(x, depth)):
        return None
    start, step = found
    return (step, 0, start) if x.rank and x.shape[2] != 1 else (0, step, start)


def _progression(x: Value, depth: int) -> tuple[int, int] | None:
    """The first element and the step of integers that vary along at most one axis."""
    if x.dtype not in (INT32, INT64) or not depth:
        return None
    if isinstance(x, Progression):
        return x.start, x.step
    if isinstance(x, Constant):
        return x.fact(_evenly_spaced)
    op, inputs = producer(x)
    if not op or any(each.size not in (1, x.size) for each in inputs):
        return None
    terms = [*filter(None, (_progression(each, depth - 1) for each in inputs))]
    if len(terms) < len(inputs):
        return None
    if isinstance(op, ops.Reshape | ops.Transpose) or op == ops.Cast(INT64):
        return terms[0]
    if op.name in ("add", "sub"):
        (a, da), (c, dc), sign = *terms, 1 if op.name == "add" else -1
        return a + sign * c, da + sign * dc
    return None


def _evenly_spaced(array: Array) -> tuple[int, int] | None:
    flat = array.ravel()
    steps = np.unique(np.diff(flat))
    return (int(flat[0]), int(steps.sum())) if len(steps) < 2 else None
