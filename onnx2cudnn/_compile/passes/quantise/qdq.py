"""Canonicalises quantised ops to QDQ: float ops between a quantize and a dequantize."""

from __future__ import annotations

import functools
import math

from onnx2cudnn._compile.analysis.chains import chain
from onnx2cudnn._compile.analysis.matching import either_order, factors, operands
from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.passes.quantise.codes import coded_activation
from onnx2cudnn._compile.passes.quantise.integers import centred_codes
from onnx2cudnn._compile.passes.rewriter import Rewriter, Rule, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, scalar
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.products import channel_axis
from onnx2cudnn._ir.types import FLOAT32, INT8, INT32, INTEGERS, UINT8, with_rank

_MOST_UNPACKED = 1 << 25  # weights, at one time


def rules(backends: Capabilities) -> list[Rule]:
    unpack = functools.partial(unpack_in_parts, few_rows=backends.most_matvec_rows)
    return [
        requantised_alike,
        rounded_once,
        pool_codes,
        unsigned_codes,
        scaled_integer_product,
        gather_packed_rows,
        Rule(["matmul"], unpack),
    ]


@rule("quantize")
def requantised_alike(b: Rewriter, node: Node) -> Value | None:
    """quantize(dequantize(codes, s, z), s, z)  ->  codes"""
    x, scale, *zero = node.inputs
    if node.op != ops.Quantize(node.output.dtype) or x.dtype != FLOAT32:
        return None
    found = coded_activation(b, x)
    if not found or found.codes.type != node.output.type or found.codes.dtype not in INTEGERS:
        return None
    alike = [scale, *zero] == [*filter(None, found[1:])]
    return found.codes if alike and 1e-30 < (scalar(scale) or 0) < 1e30 else None


@rule("quantize")
def rounded_once(b: Rewriter, node: Node) -> Value | None:
    """quantize(relu(dequantize(quantize(x))))  ->  quantize(relu(x)), all with one scale"""
    rectified, *parameters = node.inputs
    (rounded,) = operands(rectified, "relu") or (None,)
    if not rounded or rounded.op != ops.Dequantize(FLOAT32) or not rounded.node:
        return None
    codes, *theirs = rounded.node.inputs
    if codes.op != node.op or theirs != parameters or [*operands(codes, "quantize")[1:]] != theirs:
        return None
    if codes.dtype not in INTEGERS or not (scalar(parameters[0]) or 0) > 0:
        return None
    b.absorb(rectified, rounded, codes)
    return b.emit(node.op, b.apply("relu", codes.source), *parameters)


@rule("max_pool")
def pool_codes(b: Rewriter, node: Node) -> Value | None:
    """max_pool(dequantize(codes))  ->  dequantize(max_pool(codes))"""
    (x,) = node.inputs
    if not isinstance(x.op, ops.Dequantize) or not (found := coded_activation(b, x)):
        return None
    if found.codes.dtype not in (INT8, UINT8) or not (scalar(found.scale) or 0) > 0:
        return None
    return b.emit(x.op, b.emit(node.op, found.codes), *filter(None, found[1:]))


@rule("dequantize")
def unsigned_codes(b: Rewriter, node: Node) -> Value | None:
    """Signed codes from a zero point of -128 become unsigned ones from 0, which TMA can pad."""
    codes, scale, *zero = node.inputs
    if not (codes.dtype == INT8 and zero and scalar(zero[0]) == -128):
        return None
    first, *moved = reversed(chain(codes, _before_selecting, 3))
    x, *parameters = operands(first, "quantize") or (first,)
    if first.op != ops.Quantize(INT8) or [*map(scalar, parameters[1:])] != [-128]:
        return None
    b.absorb(first, *moved)
    unsigned = b.emit(ops.Quantize(UINT8), x, parameters[0])
    for y in moved:
        assert y.op
        unsigned = b.emit(y.op, unsigned)
    return b.emit(node.op, unsigned, scale)


def _before_selecting(y: Value) -> Value | None:
    return y.source if isinstance(y.op, ops.View) or operands(y, "max_pool") else None


@rule("mul")
def scaled_integer_product(b: Rewriter, node: Node) -> Value | None:
    """float(product(x - z, w)) * s * t  ->  product(dequantize(x, s, z), w * t), with any bias"""
    y = node.output
    for total, factor in either_order(y, "mul"):
        if total.op != ops.Cast(FLOAT32) or total.source.dtype != INT32 or total.shape != y.shape:
            continue
        sums, bias = total.source, None
        if (terms := operands(sums, "add")) and isinstance(terms[1], Constant):
            sums, bias = terms
        if not (sums.node and isinstance(sums.op, ops.Conv | ops.MatMul) and sums.shape == y.shape):
            continue
        (x, w), axis = sums.node.inputs, channel_axis(sums.node)
        centred, scales = centred_codes(x), _scales(b, factor, y, axis)
        if not (centred and scales and isinstance(w, Constant)):
            continue
        (codes, *zero), (x_scale, w_scale) = filter(None, centred), scales
        if any(z.rank for z in zero):
            continue
        b.absorb_between(y, codes, x_scale, *zero)
        x = b.emit(ops.Dequantize(FLOAT32), codes, x_scale, *(b.cast(z, FLOAT32) for z in zero))
        along = b.along(w_scale, 0 if isinstance(sums.op, ops.Conv) else w.rank - 1, w.rank)
        result = b.emit(sums.op, x, b.emit(ops.Dequantize(FLOAT32), w, along))
        return b.add(result, b.mul(b.cast(bias, FLOAT32), factor)) if bias else result
    return None


def _scales(b: Rewriter, factor: Value, y: Value, axis: int) -> tuple[Value, Value] | None:
    """`factor` as one number that is known only in a run, times a constant for each channel."""
    found = factors(factor, depth=1)
    constants = [b.cast(x, FLOAT32) for x, _ in found if isinstance(x, Constant)]
    variables = [x for x, _ in found if not isinstance(x, Constant)]
    if any(power < 0 for _, power in found) or variables[1:] or any(x.size != 1 for x in variables):
        return None
    one: Value = b.constant(1, FLOAT32)
    fixed = functools.reduce(b.mul, constants, one)
    if fixed.size != with_rank(fixed.shape, y.rank)[axis]:
        return None
    return b.reshape(b.cast(variables[0], FLOAT32), ()) if variables else one, fixed


@rule("gather")
def gather_packed_rows(b: Rewriter, node: Node) -> Value | None:
    """gather(unpack(table))  ->  unpack(gather(table))"""
    table, indices = node.inputs
    if not (isinstance(node.op, ops.Gather) and isinstance(table.op, ops.Unpack) and table.node):
        return None
    if node.op.axis == table.rank - 1:
        return None
    return b.emit(table.op, *(b.emit(node.op, x, indices) for x in table.node.inputs))


def unpack_in_parts(b: Rewriter, node: Node, few_rows: int) -> Value | None:
    """For many rows, weights are unpacked into the arena: a large matrix a part at a time."""
    x, w = node.inputs
    table = w.source if isinstance(w.op, ops.Transpose) else w
    if table is w or w.rank != 2 or not (isinstance(table.op, ops.Unpack) and table.node):
        return None
    if table.op.rows or table.size <= _MOST_UNPACKED or math.prod(x.shape[:-1]) <= few_rows:
        return None
    (columns, terms), results = table.shape, []
    most = max(_MOST_UNPACKED // terms // 8 * 8, 8)
    for start in range(0, columns, most):
        part = b.emit(table.op.part(start, min(most, columns - start)), *table.node.inputs)
        results.append(b.matmul(x, b.move_axis(part, 0, 1)))
    return b.concat(results, x.rank - 1)
