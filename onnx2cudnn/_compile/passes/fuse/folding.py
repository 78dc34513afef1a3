"""Folds scales, shifts and padding into convolutions and matrix products."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np

from onnx2cudnn._compile.analysis.magnitudes import LARGEST_PEAK, fits
from onnx2cudnn._compile.analysis.matching import either_order, equal_orders
from onnx2cudnn._compile.analysis.precision import may_be_float16
from onnx2cudnn._compile.passes.rewriter import Rewriter, Rule, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, magnitude, scalar
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.products import channel_axis
from onnx2cudnn._ir.types import FLOATS, Array, widened, with_axis, with_rank

# Factors up to this far from 1 leave any weights well inside float32's range.
_MODERATE = 2.0**40


def rules(options: Options) -> list[Rule]:
    scales = Rule(["mul", "div"], functools.partial(fold_scale, options=options))
    return [scales, scale_before_gather, fold_shift, fold_padding]


def _channel_axis(y: Value) -> int | None:
    """The axis of output channels, if `y` comes from a linear op with constant weights."""
    if y.node and isinstance(y.op, ops.Conv | ops.ConvTranspose | ops.MatMul):
        if isinstance(y.node.inputs[1], Constant) and y.dtype in FLOATS:
            return channel_axis(y.node)
    return None


def _is_per_channel(value: Value, y: Value) -> bool:
    axis = _channel_axis(y)
    if axis is None or not isinstance(value, Constant) or value.rank > y.rank:
        return False
    along = with_rank(value.shape, y.rank)[axis]
    return along == value.size and along in (1, y.shape[axis]) and value.fact(magnitude) < math.inf


def _linear_and_bias(b: Rewriter, x: Value) -> tuple[Value, Value | None]:
    for linear, bias in either_order(x, "add") if b.is_exclusive(x) else ():
        if _is_per_channel(bias, linear):
            return linear, bias
    return x, None


def _with_constant(node: Node) -> list[tuple[Value, ...]]:
    return [pair for pair in equal_orders(node) if isinstance(pair[1], Constant)]


def _scaled_weights(b: Rewriter, op: ops.Op, w: Value, scale: Value) -> Value:
    if isinstance(op, ops.MatMul):
        return b.mul(w, b.reshape(scale, (scale.size,)))
    if isinstance(op, ops.ConvTranspose) and scale.size > 1:
        grouped = b.reshape(w, (op.groups, w.shape[0] // op.groups, *w.shape[1:]))
        scale = b.reshape(scale, (op.groups, 1, w.shape[1]) + (1,) * op.window.rank)
        return b.reshape(b.mul(grouped, scale), w.shape)
    return b.mul(w, b.along(scale, 0, w.rank))


def _least_magnitude(array: Array) -> float:
    """Zeros aside, since they stay exact. It is 1 if there is nothing else."""
    sizes = np.abs(widened(array))
    return float(sizes[sizes > 0].min()) if sizes.any() else 1.0


def _survives_scaling(w: Value, bias: Value | None, scale: Value, options: Options) -> bool:
    """Whether each channel's weights, and the bias, still suit their storage type when scaled.

    An extreme factor also stays in sight of the precision analysis, as a sign of extreme data.
    """
    assert isinstance(w, Constant) and isinstance(scale, Constant)
    least, most = scale.fact(_least_magnitude), scale.fact(magnitude)
    if not may_be_float16(w, options):
        return least > 1 / _MODERATE and most < _MODERATE
    if isinstance(bias, Constant) and bias.fact(magnitude) * most > LARGEST_PEAK:
        return False
    peak = w.fact(magnitude)
    return all(map(fits, (most, peak * least, peak * most)))


def fold_scale(b: Rewriter, node: Node, options: Options) -> Value | None:
    """(linear(x, w) + bias) * s  ->  linear(x, w * s) + bias * s"""
    for x, operand in _with_constant(node):
        linear, bias = _linear_and_bias(b, x)
        if not (linear.node and b.is_exclusive(linear) and _is_per_channel(operand, linear)):
            continue
        # A reciprocal in 16 bits would be rounded, or subnormal.
        scale = b.div(1, b.widen(operand)) if node.op.name == "div" else b.widen(operand)
        data, w = linear.node.inputs
        if not _survives_scaling(w, bias, scale, options):
            return None
        b.absorb(linear, x)
        weights = b.cast(_scaled_weights(b, linear.node.op, b.widen(w), scale), w.dtype)
        y = b.emit(linear.node.op, data, weights)
        return b.add(y, b.cast(b.mul(b.widen(bias), scale), y.dtype)) if bias else y
    return None


@rule("mul", "div")
def scale_before_gather(b: Rewriter, node: Node) -> Value | None:
    """gather(linear(x, w), i) * s  ->  gather(linear(x, w) * s, i), where `s` is one number."""
    for taken, number in _with_constant(node):
        is_gather = taken.node and taken.node.op.kind == "gather" and b.is_exclusive(taken)
        if taken.node and is_gather and number.size == 1 and taken.shape == node.output.shape:
            linear, indices = taken.node.inputs
            is_plain = 0 < abs(scalar(number)) < math.inf and _channel_axis(linear) is not None
            if is_plain and b.is_exclusive(linear):
                scaled = b.emit(node.op, linear, b.reshape(number, ()))
                b.absorb(taken)
                return b.emit(taken.node.op, scaled, indices)
    return None


@rule("add", "sub")
def fold_shift(b: Rewriter, node: Node) -> Value | None:
    """linear(x, w) + bias + c  ->  linear(x, w) + (bias + c), with one entry for each channel."""
    for x, shift in _with_constant(node):
        linear, bias = _linear_and_bias(b, x)
        if (axis := _channel_axis(linear)) is None or not _is_per_channel(shift, linear):
            continue
        # Huge terms may overflow together, or be there to round what they are added to.
        if (
            bias
            and sum(c.fact(magnitude) for c in (bias, shift) if isinstance(c, Constant))
            > LARGEST_PEAK
        ):
            continue
        total = b.apply("neg", shift) if node.op.name == "sub" else shift
        total = b.add(bias, total) if bias else total
        if total.size < linear.shape[axis]:
            total = b.expand(total, with_axis((1,) * linear.rank, axis, linear.shape[axis]))
        if total is not shift:
            if bias:
                b.absorb(x)
            return b.add(linear, total)
    return None


@rule("conv")
def fold_padding(b: Rewriter, node: Node) -> Value | None:
    """conv(pad(x, 0))  ->  conv(x) with more padding"""
    x, w = node.inputs
    pad, conv = x.op, node.op
    if not isinstance(pad, ops.Pad) or not isinstance(conv, ops.Conv) or not x.node:
        return None
    if any(pad.before[:2] + pad.after[:2]) or scalar(x.node.inputs[1]) != 0 or not x.source.size:
        return None
    before, after = (
        tuple(a + b for a, b in zip(own, added[2:], strict=True))
        for own, added in ((conv.window.before, pad.before), (conv.window.after, pad.after))
    )
    b.absorb(x)
    window = dataclasses.replace(conv.window, before=before, after=after)
    return b.emit(ops.Conv(window, conv.groups), x.source, w)
