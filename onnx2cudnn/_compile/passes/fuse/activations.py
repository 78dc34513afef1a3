"""Recognises spelled-out GELU, SiLU and softmax."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx2cudnn._compile.analysis.chains import reachable
from onnx2cudnn._compile.analysis.matching import (
    Polynomial,
    factors,
    is_close,
    keeps_last_axis,
    operands,
    polynomial,
    uncast,
)
from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Node, Value


class _Gated(NamedTuple):
    """An activation that is a polynomial in x and gate(polynomial in x)."""

    function: str
    argument: Polynomial
    result: Polynomial


_HALF_AND_HALF: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_SLOPE = math.sqrt(2 / math.pi)
_BY_GATE = {
    "erf": _Gated("gelu", {(1,): math.sqrt(0.5)}, _HALF_AND_HALF),
    "tanh": _Gated("gelu_tanh", {(1,): _SLOPE, (3,): _SLOPE * 0.044715}, _HALF_AND_HALF),
    "sigmoid": _Gated("silu", {(1,): 1}, {(1, 1): 1}),
}


def _terms(y: Value) -> list[Value]:
    """The variables that `y` is a sum, product or quotient of."""
    if not (y.node and y.node.op.name in ("add", "mul", "div")):
        return []
    return [uncast(x) for x in y.node.inputs if not isinstance(x, Constant)]


@rule("mul", "div")
def gated_activation(b: Rewriter, node: Node) -> Value | None:
    """x * (1 + erf(x / sqrt 2)) / 2 and its kin, in any order of operations."""
    y = node.output
    for gate in reachable(y, _terms, 3):
        if not gate.op or not (known := _BY_GATE.get(gate.op.name)):
            continue
        for x in reachable(uncast(gate.source), _terms, 2):
            if (
                x.shape == y.shape
                and is_close(polynomial(gate.source, [x]), known.argument, gate.dtype)
                and is_close(polynomial(y, [x, gate]), known.result, y.dtype)
            ):
                b.absorb_between(y, x)
                return b.apply(known.function, b.cast(x, y.dtype))
    return None


@rule("mul", "div")
def softmax(b: Rewriter, node: Node) -> Value | None:
    """exp(x - max(x)) / sum(exp(x - max(x)))"""
    match sorted(factors(node.output, depth=2), key=lambda factor: factor[1]):
        case [(total, -1), (weights, 1)] if operands(total, "reduce_sum") and operands(
            weights, "exp"
        ):
            shifted = operands(uncast(weights.source), "sub")
        case _:
            return None
    assert isinstance(total.op, ops.Reduce)
    if not shifted or uncast(total.source) is not weights or weights.shape != node.output.shape:
        return None
    x, peak = map(uncast, shifted)
    if peak.op != ops.Reduce(total.op.axes, "max") or uncast(peak.source) is not x:
        return None
    b.absorb_between(node.output, x)
    return b.emit(ops.Softmax(total.op.axes), b.cast(x, node.output.dtype))


@rule("reshape")
def flattened_softmax(b: Rewriter, node: Node) -> Value | None:
    """reshape(softmax(flatten(x)))  ->  softmax(x), as ONNX's version converter leaves it."""
    (weights,), y = node.inputs, node.output
    if weights.op != ops.Softmax((weights.rank - 1,)) or not keeps_last_axis(
        flat := weights.source
    ):
        return None
    if flat.source.shape != y.shape or not b.is_exclusive(weights):
        return None
    b.absorb(flat, weights)
    return b.emit(ops.Softmax((y.rank - 1,)), flat.source)


RULES = [gated_activation, softmax, flattened_softmax]
