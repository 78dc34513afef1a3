"""Follows integer arithmetic, to show that an index stays within its own row.

Comparisons of symbolic bounds record guards, so a result holds wherever the trace does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from onnx2cudnn._compile.analysis.independence.facts import Integers, RowCount, ratio
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.tables import Table, progression
from onnx2cudnn._ir.types import BOOL, INT32, INT64, INTEGERS, Array, DType, extremes

_INDEX_TYPES = (INT32, INT64)


def of_type(dtype: DType) -> Integers | None:
    """The bounds that need no knowledge of the value."""
    if dtype not in INTEGERS and dtype != BOOL:
        return None
    least, most = extremes(dtype)
    return Integers(int(least), int(most))


def of_constant(x: Constant) -> Integers | None:
    return x.fact(_extent) if x.dtype in _INDEX_TYPES and x.size else of_type(x.dtype)


def _extent(array: Array) -> Integers:
    return Integers(int(array.min()), int(array.max()))


def of_table(table: Table, count: RowCount) -> Integers | None:
    """For a list of sizes or a `Range`. A range that is as long as the rows has them outermost."""
    if (dtype := table.type.dtype) not in _INDEX_TYPES:
        return None
    if table.is_listing:
        return _fitted(_hull([_of_size(x, count) for x in table.arguments]), dtype, count)  # type: ignore[arg-type]
    if table.function not in (np.arange, progression):
        return None
    first, step = table.arguments[:2] if table.function is progression else (0, 1)
    (length,) = table.type.shape
    if (start := _of_size(first, count)) is None or count.affects(step):  # type: ignore[arg-type]
        return None
    if not count.affects(length):
        steps = Integers(0, length - 1)
    elif inner := count.per_row(length):
        steps = Integers(0, inner - 1, per_row=inner)
    else:
        return None
    return _fitted(_add(start, _scaled(steps, step)), dtype, count)  # type: ignore[arg-type]


def _of_size(size: int, count: RowCount) -> Integers | None:
    if not count.affects(size):
        return Integers(size, size)
    share = count.per_row(size)
    return None if share is None else Integers(0, 0, period=share, reach=abs(share))


def of_result(node: Node, operands: Sequence[Integers | None], count: RowCount) -> Integers | None:
    """None where no rule says more than the type does. A rule accounts for positional operands."""
    if of_type(node.output.dtype) is None:
        return None
    if isinstance(node.op, ops.Cast) and (x := operands[0]) and x.is_positional:
        if not _fits(x, node.inputs[0].dtype, count):  # it may have wrapped round
            return None
    found = _derived(node, operands)
    if found and found.is_positional:
        found = found._replace(origin=next((x.origin for x in operands if x and x.origin), ""))
    return _fitted(found, node.output.dtype, count)


def _derived(node: Node, operands: Sequence[Integers | None]) -> Integers | None:
    op, x = node.op, operands[0]
    if isinstance(op, ops.View | ops.Cast | ops.Copy | ops.Gather | ops.GatherElements):
        return x
    if isinstance(op, ops.Concat | ops.Pad):
        return _hull(operands)
    if isinstance(op, ops.Pointwise) and None not in operands:
        if op.function in _ON_POSITIONS:
            return _ON_POSITIONS[op.function](*operands)
    if any(each and each.is_positional for each in operands):
        return None
    if isinstance(op, ops.ArgSort | ops.Top):
        return Integers(0, node.inputs[0].shape[op.axis] - 1)
    if x is None or None in operands:
        return None
    if isinstance(op, ops.Reduce) and op.function in ("min", "max") and node.inputs[0].size:
        return x
    if isinstance(op, ops.Reduce) and op.function == "sum" and node.output.dtype != BOOL:
        return _scaled(x, op.length(node.inputs[0].shape))
    if isinstance(op, ops.Pointwise) and op.function in _ON_BOUNDS:
        return _ON_BOUNDS[op.function](*operands)
    return None


def _fitted(x: Integers | None, dtype: DType, count: RowCount) -> Integers | None:
    """Where the numbers might overflow `dtype`, only the multiple of the row is left."""
    if x is None or (x.is_positional and dtype not in _INDEX_TYPES):
        return None
    if _fits(x, dtype, count):
        return x
    least, most = extremes(dtype)
    return x._replace(low=least, high=most) if x.per_row and not x.period else None


def _fits(x: Integers, dtype: DType, count: RowCount) -> bool:
    (least, most), swing = map(int, extremes(dtype)), (abs(x.per_row) + x.reach) * count.size
    return bool(least <= x.low - swing and x.high + swing <= most)


def _hull(choices: Sequence[Integers | None]) -> Integers | None:
    """What holds of an element that comes from any one of `choices`."""

    def either(a: Integers | None, b: Integers | None) -> Integers | None:
        if not (a and b and a.per_row == b.per_row and _share_a_period(a, b)):
            return None
        low, high = min(a.low, b.low), max(a.high, b.high)
        return Integers(low, high, a.per_row, a.period or b.period, max(a.reach, b.reach))

    return reduce(either, choices)


def _share_a_period(a: Integers, b: Integers) -> bool:
    return not a.period or not b.period or a.period == b.period


def _scaled(x: Integers, factor: int) -> Integers:
    low, high = (x.low, x.high) if factor >= 0 else (x.high, x.low)
    size = abs(factor)
    return Integers(
        low * factor, high * factor, x.per_row * factor, x.period * size, x.reach * size
    )


def _add(a: Integers, b: Integers) -> Integers | None:
    period = a.period or b.period
    if not _share_a_period(a, b):
        period = b.period if ratio(a.period, b.period) else a.period
        if not ratio(b.period, period):
            return None
    return Integers(
        a.low + b.low, a.high + b.high, a.per_row + b.per_row, period, a.reach + b.reach
    )


def _multiply(a: Integers, b: Integers) -> Integers | None:
    for x, y in ((a, b), (b, a)):
        if y.exactly is not None:
            return _scaled(x, y.exactly)
    for x, y in ((a, b), (b, a)):
        if x.low == x.high == x.per_row == 0 and not y.is_positional:  # a multiple of the count
            return x._replace(reach=x.reach * max(-y.low, y.high))
    if a.is_positional or b.is_positional:
        return None
    products = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    return Integers(min(products), max(products))


def _is_never_negative(x: Integers) -> bool:
    return not x.period and x.per_row >= 0 and x.low >= 0


def _less(a: Integers, b: Integers) -> Integers | None:
    """Exporters test whether an index counts from the end."""
    return Integers(0, 0) if b.exactly == 0 and _is_never_negative(a) else None


def _where(condition: Integers, a: Integers, b: Integers) -> Integers | None:
    if condition.exactly in (0, 1):
        return a if condition.exactly else b
    return _hull([a, b])


def _checked_index(index: Integers, size: Integers, *_: Integers) -> Integers | None:
    if index.is_positional or size.is_positional:
        return index if _is_never_negative(index) else None
    return Integers(0, size.high - 1)


def _remainder(x: Integers, divisor: Integers) -> Integers | None:
    return Integers(0, divisor.high - 1) if divisor.low >= 1 else None


def _quotient(x: Integers, divisor: Integers) -> Integers | None:
    if x.low >= 0 and divisor.low >= 1:
        return Integers(x.low // divisor.high, x.high // divisor.low)
    return None


_ON_POSITIONS: dict[str, Callable[..., Integers | None]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _scaled(b, -1)),
    "mul": _multiply,
    "less": _less,
    "less_equal": lambda a, b: _less(b, a) and Integers(1, 1),
    "where": _where,
    "checked_index": _checked_index,
}
_ON_BOUNDS: dict[str, Callable[..., Integers | None]] = {
    "min": lambda a, b: Integers(min(a.low, b.low), min(a.high, b.high)),
    "max": lambda a, b: Integers(max(a.low, b.low), max(a.high, b.high)),
    "mod": _remainder,
    "fmod": lambda x, divisor: _remainder(x, divisor) if x.low >= 0 else None,
    "div": _quotient,
}
