"""Questions about what a value means, whichever way an exporter spelled it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, scalar
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOATS, DType, with_axis

Polynomial: TypeAlias = dict[tuple[int, ...], float]  # exponents of the variables -> coefficient


def operands(value: Value, name: str) -> tuple[Value, ...]:
    """The inputs of the op that gives `value` if it has this name, else nothing."""
    return value.node.inputs if value.node and value.node.op.name == name else ()


def sole_variable(node: Node) -> Value | None:
    """The one operand that is not a constant, if there is just one."""
    variables = [x for x in node.inputs if not isinstance(x, Constant)]
    return variables[0] if len(variables) == 1 else None


def keeps_last_axis(x: Value) -> bool:
    return isinstance(x.op, ops.Reshape) and x.source.shape[-1:] == x.shape[-1:]


def either_order(value: Value, name: str) -> list[tuple[Value, ...]]:
    found = operands(value, name)
    return [found, found[::-1]] if found else []


def equal_orders(node: Node) -> list[tuple[Value, ...]]:
    """The operands of an arithmetic or logical op, in each order that means the same."""
    return [node.inputs] if node.op.name in ("sub", "div") else [node.inputs, node.inputs[::-1]]


def uncast(value: Value) -> Value:
    """Looks through casts from one float type to another, but not through a round trip."""
    while isinstance(value.op, ops.Cast) and {value.dtype, value.source.dtype} <= FLOATS:
        if ends_round_trip(value):
            return value.source
        value = value.source
    return value


def ends_round_trip(value: Value) -> bool:
    """Whether `value` widens what a cast has just narrowed: the two are there to round."""
    if not (isinstance(value.op, ops.Cast) and isinstance(value.source.op, ops.Cast)):
        return False
    dtypes = before, between, after = value.source.source.dtype, value.source.dtype, value.dtype
    return FLOATS.issuperset(dtypes) and between.itemsize < min(before.itemsize, after.itemsize)


def needs_copy(value: Value) -> bool:
    """Whether `value` merges axes that a transpose has parted, as a window partition does."""
    if not isinstance(value.op, ops.Reshape):
        return False
    if not isinstance((moved := value.source).op, ops.Transpose):
        return False
    layout = moved.op.relayout(Layout.dense(moved.dtype, moved.source.shape), moved.source.shape)
    return layout.reshaped(moved.shape, value.shape) is None


def piece_of_concatenation(node: Node) -> Value | None:
    """The piece that a slice takes back out, as GatherND does with joined coordinates."""
    whole = node.inputs[0]
    if not (isinstance(node.op, ops.Slice) and isinstance(whole.op, ops.Concat) and whole.node):
        return None
    axis, start = whole.op.axis, 0
    for piece in whole.node.inputs:
        starts = with_axis((0,) * whole.rank, axis, start)
        if node.op == ops.Slice(starts, (1,) * whole.rank, piece.shape):
            return piece
        start += piece.shape[axis]
    return None


def with_scalar(value: Value, name: str) -> tuple[Value, float] | None:
    """Matches a commutative op between any value and a number."""
    for x, other in either_order(value, name):
        if (number := scalar(other)) is not None and x.shape == value.shape:
            return x, number
    return None


def scaled(value: Value) -> tuple[Value, float] | None:
    """Matches a float multiplied or divided by a finite number other than zero."""
    found = with_scalar(value, "mul")
    if (quotient := operands(value, "div")) and quotient[0].shape == value.shape:
        found = (quotient[0], 1 / divisor) if (divisor := scalar(quotient[1])) else None
    return found if found and value.dtype in FLOATS and 0 < abs(found[1]) < math.inf else None


def factors(value: Value, keep: Value | None = None, depth: int = 3) -> list[tuple[Value, int]]:
    """`value` as a product of powers 1 and -1, leaving `keep` whole."""
    value = uncast(value)
    if value is not keep and depth and value.node and value.node.op.name in ("mul", "div"):
        left, right = (factors(x, keep, depth - 1) for x in value.node.inputs)
        sign = 1 if value.node.op.name == "mul" else -1
        return left + [(x, power * sign) for x, power in right]
    return [] if scalar(value) == 1 else [(value, 1)]


def polynomial(value: Value, variables: Sequence[Value], depth: int = 6) -> Polynomial | None:
    """`value` as a polynomial in `variables`, if it is nothing more."""
    value = uncast(value)
    if value in variables:
        return {tuple(int(x is value) for x in variables): 1.0}
    if (number := scalar(value)) is not None:
        return {(0,) * len(variables): number}
    if not depth or not value.node:
        return None
    if found := scaled(value):
        inner = polynomial(found[0], variables, depth - 1)
        return inner and {term: c * found[1] for term, c in inner.items()}
    if value.node.op.name not in ("add", "mul"):
        return None
    left, right = (polynomial(x, variables, depth - 1) for x in value.node.inputs)
    if left is None or right is None:
        return None
    terms = [*left.items(), *right.items()]
    if value.node.op.name == "mul":
        pairs = itertools.product(left.items(), right.items())
        terms = [(tuple(map(sum, zip(s, t, strict=True))), c * d) for (s, c), (t, d) in pairs]
    result: Polynomial = {}
    for term, coefficient in terms:
        result[term] = result.get(term, 0) + coefficient
    return result


def is_close(found: Polynomial | None, wanted: Polynomial, dtype: DType) -> bool:
    """Whether the coefficients agree as far as `dtype` can write them down."""
    tolerance = {FLOAT16: 2e-3, BFLOAT16: 1.6e-2, FLOAT32: 2e-6}.get(dtype, 1e-14)
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[term], c, rel_tol=tolerance) for term, c in wanted.items())
