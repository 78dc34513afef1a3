"""Restates a mask of queries x keys as an expression over smaller tensors, as FlexAttention does.

Pointwise ops whose results vary along both axes become its steps. What they read is still stored.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Lineage, Value
from onnx2cudnn._ir.types import SMALL_TYPES, Shape, with_rank

# Each layer and each head computes the steps again, so they must be cheap and few.
_CHEAP = frozenset(
    "add sub mul div neg abs min max relu where and or xor not equal less less_equal cast".split()
)
_MOST_STEPS = 24


class InlinedMask(NamedTuple):
    expression: ops.Expression
    operands: Sequence[Value]  # of rank 4, or scalar constants
    lineage: Lineage = ()  # of the steps


class _View(NamedTuple):
    """A view that keeps axes apart, so that it can also be applied to a broadcast operand."""

    op: ops.Op
    before: Shape
    after: Shape

    def of(self, b: Builder, x: Value) -> Value:
        x, op = b.reshape(x, with_rank(x.shape, len(self.before))), self.op
        if isinstance(op, ops.Transpose):
            return b.view(op, x)
        if isinstance(op, ops.Slice):
            for axis in (axis for axis, size in enumerate(x.shape) if size != 1):
                x = b.narrow(x, axis, op.starts[axis], op.shape[axis], op.steps[axis])
            return x
        sizes = (n for n, whole in zip(x.shape, self.before, strict=True) if whole != 1)
        return b.reshape(x, [1 if size == 1 else next(sizes) for size in self.after])


def varies_by_query_and_key(x: Value) -> bool:
    return 1 not in with_rank(x.shape, 2)[-2:]


def inline_mask(b: Builder, mask: Value) -> InlinedMask:
    mask, lineage = with_views_on_operands(b, mask)
    steps: dict[Value, tuple[ops.Op, Sequence[Value]]] = {}
    operands: dict[Value, None] = {}

    def visit(x: Value, depth: int) -> None:
        op, inputs = producer(x)
        if x in steps or x in operands:
            return
        if op and depth and len(steps) < _MOST_STEPS and _is_step(x):
            for each in inputs:
                visit(each, depth - 1)
            steps[x] = op, inputs
        else:
            operands[x] = None

    visit(mask, _MOST_STEPS)
    number = {x: i for i, x in enumerate((*operands, *steps))}
    code = tuple((op, tuple(number[x] for x in inputs)) for op, inputs in steps.values())
    return InlinedMask(ops.Expression(len(operands), code), list(operands), lineage)


def producer(x: Value) -> tuple[ops.Op | None, Sequence[Value]]:
    """With exact sizes, positions are constants, and what follows from them has been folded."""
    if isinstance(x, Constant):
        return x.recipe or (None, ())
    return x.op, x.node.inputs if x.node else ()


def _is_cheap(x: Value) -> bool:
    op, inputs = producer(x)
    is_plain = SMALL_TYPES.isdisjoint(each.dtype for each in (x, *inputs))
    return isinstance(op, ops.Elementwise) and op.name in _CHEAP and is_plain


def _is_step(x: Value) -> bool:
    return x.rank == 4 and varies_by_query_and_key(x) and _is_cheap(x)


def _keeps_axes_apart(op: ops.Op | None, before: Shape, after: Shape) -> bool:
    if isinstance(op, ops.Reshape):
        return [n for n in before if n != 1] == [n for n in after if n != 1]
    return isinstance(op, ops.Transpose | ops.Slice)


def with_views_on_operands(b: Builder, mask: Value) -> tuple[Value, Lineage]:
    """view(f(x, y))  ->  f(view(x), view(y)), which also leaves out what is only broadcast."""
    passed: list[Lineage] = []

    @functools.cache
    def rebuilt(x: Value, views: tuple[_View, ...], depth: int) -> Value:
        if isinstance(x, Constant) and x.size == 1:
            return b.reshape(x, ())
        seen = functools.reduce(lambda y, view: view.of(b, y), views, x)
        seen, (op, inputs) = b.reshape(seen, with_rank(seen.shape, 4)), producer(x)
        if not (op and depth and varies_by_query_and_key(seen)):
            return seen
        if isinstance(op, ops.Expand):
            return rebuilt(inputs[0], views, depth - 1)
        if _keeps_axes_apart(op, inputs[0].shape, x.shape):
            return rebuilt(inputs[0], (_View(op, inputs[0].shape, x.shape), *views), depth - 1)
        if not _is_cheap(x):
            return seen
        operands = [rebuilt(each, views, depth - 1) for each in inputs]
        passed.append(lineage := x.node.lineage if x.node else ())
        b.lineage = lineage
        y, b.lineage = b.emit(op, *operands), ()
        return y

    outer, b.lineage = b.lineage, ()
    y = rebuilt(mask, (), _MOST_STEPS)
    y, b.lineage = b.reshape(y, with_rank(y.shape, 4)), outer
    return y, tuple(passed)
