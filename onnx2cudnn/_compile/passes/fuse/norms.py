"""Recognises spelled-out layer norm and RMS norm."""

from __future__ import annotations

import functools
from typing import NamedTuple

from onnx2cudnn._compile.analysis.matching import (
    either_order,
    factors,
    operands,
    uncast,
    with_scalar,
)
from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import FLOAT32, NARROW_FLOATS, Shape


class _Deviation(NamedTuple):
    """sqrt(variance + epsilon) of the rows of `x`, about `mean` or, without one, about zero."""

    x: Value
    mean: Value | None
    op: ops.Norm


def _mean_of(value: Value) -> tuple[Value, Shape] | None:
    value = uncast(value)
    if isinstance(value.op, ops.Reduce) and value.op.function == "mean":
        return uncast(value.source), value.op.axes
    return None


def _square_of(value: Value) -> Value | None:
    pair = [*map(uncast, operands(uncast(value), "mul"))]
    return pair[0] if pair and pair[0] is pair[1] else None


def _difference(value: Value) -> tuple[Value, ...]:
    return tuple(map(uncast, operands(value, "sub")))


def _deviation(root: Value) -> _Deviation | None:
    if not operands(root, "sqrt"):
        return None
    variance, epsilon = with_scalar(uncast(root.source), "add") or (root.source, 0.0)
    variance = uncast(variance)
    # mean(x * x) - mean(x) ** 2, which JAX also keeps from going negative
    if moments := _difference(variance.source if operands(variance, "relu") else variance):
        second, mean = _mean_of(moments[0]), _square_of(moments[1])
        if second and mean and (x := _square_of(second[0])) and _mean_of(mean) == (x, second[1]):
            return _Deviation(x, mean, ops.Norm(second[1], epsilon))
        return None
    if not (second := _mean_of(variance)) or not (x := _square_of(second[0])):
        return None
    if (centred := _difference(x)) and _mean_of(centred[1]) == (centred[0], second[1]):
        return _Deviation(centred[0], centred[1], ops.Norm(second[1], epsilon))
    return _Deviation(x, None, ops.Norm(second[1], epsilon, centred=False))


def _divided_by_deviation(value: Value) -> tuple[_Deviation, list[Value]] | None:
    """Matches a product that is divided by one deviation, and gives its other factors."""
    for root, power in factors(value):
        if power == -1 and (deviation := _deviation(root)):
            every = factors(value, deviation.x)
            others = [factor for factor in every if factor != (root, -1)]
            if len(others) == len(every) - 1 and all(p == 1 for _, p in others):
                return deviation, [x for x, _ in others]
    return None


def _normalised(b: Rewriter, y: Value, deviation: _Deviation, scales: list[Value]) -> Value:
    x = deviation.x
    wide = b.cast(x, y.dtype) if y.dtype.itemsize > x.dtype.itemsize else x
    result = b.cast(b.emit(deviation.op, wide), y.dtype)
    return functools.reduce(b.mul, (b.cast(scale, y.dtype) for scale in scales), result)


@rule("mul", "div")
def norm(b: Rewriter, node: Node) -> Value | None:
    """(x - mean(x)) / sqrt(variance(x) + epsilon), or x / sqrt(mean(x * x) + epsilon)"""
    y = node.output
    if not (found := _divided_by_deviation(y)):
        return None
    deviation, others = found
    for factor in others:
        centred = _difference(factor) == (deviation.x, deviation.mean)
        if (centred if deviation.mean else factor is deviation.x) and factor.shape == y.shape:
            others.remove(factor)
            b.absorb_between(y, deviation.x, *others)
            return _normalised(b, y, deviation, others)
    return None


@rule("add")
def norm_as_multiply_add(b: Rewriter, node: Node) -> Value | None:
    """x * k + (bias - mean(x) * k) with k = scale / deviation(x), as TensorFlow writes it."""
    for product, shift in either_order(node.output, "add"):
        bias, moved = operands(shift, "sub") or (None, None)
        for x, k in either_order(product, "mul") if bias and moved else ():
            deviation, scales = _divided_by_deviation(k) or (None, [])
            if deviation and bias and moved and deviation.x is x and x.shape == product.shape:
                if (deviation.mean, k) in either_order(moved, "mul"):
                    b.absorb_between(node.output, x, bias, *scales)
                    return b.add(_normalised(b, product, deviation, scales), bias)
    return None


@rule("cast")
def casts_around_row_op(b: Rewriter, node: Node) -> Value | None:
    """Norms and softmax compute in float32 anyway, so widening for them is needless."""
    y, inner = node.output, node.inputs[0]
    if isinstance(inner.op, ops.Norm | ops.Softmax) and inner.dtype == FLOAT32:
        x = inner.source
        if operands(x, "cast") and x.source.dtype == y.dtype and y.dtype in NARROW_FLOATS:
            b.absorb(inner, x)
            return b.emit(inner.op, x.source)
    return None


RULES = [norm, norm_as_multiply_add, casts_around_row_op]
