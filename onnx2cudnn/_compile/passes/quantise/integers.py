"""Multiplies 8-bit codes as they are stored, and accounts for their zero points afterwards.

(x - z) (w - t)  ->  x w  -  z sum(w)  -  sum(x - z) t
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from onnx2cudnn._compile.analysis.matching import operands
from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.passes.quantise.codes import fits_int8
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.products import CODE_COLUMNS, CODE_TERMS
from onnx2cudnn._ir.types import INT8, INT32, UINT8, round_up, with_rank

_FEWEST_WEIGHTS = 256  # in one matrix, below which plain loops are as quick


class Centred(NamedTuple):
    """`codes - zero`, in int32."""

    codes: Value
    zero: Value | None = None


def centred_codes(x: Value) -> Centred | None:
    """What an integer product's operand is made of, with the zero point in its own type."""
    wide, *zero = operands(x, "sub") or (x,)
    if (
        wide.op != ops.Cast(INT32)
        or wide.source.dtype not in (INT8, UINT8)
        or wide.shape != x.shape
    ):
        return None
    return Centred(wide.source, *(z.source if isinstance(z.op, ops.Cast) else z for z in zero))


def sums_of_codes(b: Rewriter, op: ops.Op, x: Centred, w: Value) -> Value:
    """product(x.codes - x.zero, w), for codes `w`."""
    codes = x.codes
    if x.zero and isinstance(op, ops.Conv):
        # A kernel pads with zeros, and this border must be the zero point.
        window, none = op.window, (0,) * op.window.rank
        fill = b.cast(x.zero, codes.dtype)
        codes = b.pad(codes, (0, 0, *window.before), (0, 0, *window.after), fill)
        op = ops.Conv(dataclasses.replace(window, before=none, after=none), op.groups)
    sums = b.emit(op, codes, w)
    if not x.zero:
        return sums
    if isinstance(op, ops.Conv):
        totals = b.along(b.reduce("sum", b.cast(w, INT32), range(1, w.rank)), 1, sums.rank)
    else:
        totals = b.reduce("sum", b.cast(w, INT32), [-2])
    zero = x.zero.source if isinstance(x.zero.op, ops.Cast) else x.zero
    return b.sub(sums, b.mul(b.cast(zero, INT32), totals))


def integer_product(b: Rewriter, node: Node, backends: Capabilities) -> Value | None:
    """A product of centred codes with no scale, or of two activations."""
    op, (left, right), y = node.op, node.inputs, node.output
    if left.dtype != INT32 or is_symbolic(right.shape[-2:]):
        return None
    is_conv = isinstance(op, ops.Conv)
    x_terms, w_terms, w_columns, y_columns = (1, 1, 0, 1) if is_conv else (-1, -2, -1, -1)
    x, w = centred_codes(left), _second_operand(b, right, w_terms)
    if not (x and w and _is_even_along(x, x_terms) and _is_even_along(w, w_terms)):
        return None
    if is_conv and (w.zero or not isinstance(right, Constant) or (x.zero and x.zero.rank)):
        return None
    if x.zero and x.zero.dtype != x.codes.dtype and not _are_codes(x.zero, x.codes):
        return None
    if np.prod(right.shape if is_conv else right.shape[-2:]) < _FEWEST_WEIGHTS:
        return None
    weights = _padded(b, _padded(b, w.codes, w_terms, CODE_TERMS), w_columns, CODE_COLUMNS)
    if backends.why_not_8_bit(op, x.codes.dtype, weights.dtype, weights.shape, bool(x.zero)):
        return None
    b.absorb_between(left, *filter(None, x))
    b.absorb_between(right, *filter(None, w))
    sums = sums_of_codes(b, op, x._replace(codes=_padded(b, x.codes, x_terms, CODE_TERMS)), weights)
    sums = b.narrow(sums, y.axis(y_columns), 0, y.shape[y_columns])
    if w.zero:
        sums = b.sub(sums, b.mul(b.reduce("sum", left, [-1]), b.cast(w.zero, INT32)))
    return sums


def _second_operand(b: Rewriter, w: Value, terms: int) -> Centred | None:
    """A constant has had its zero points folded in, so new ones bring its columns into int8."""
    if not isinstance(w, Constant):
        return centred_codes(w)
    if w.fact(fits_int8):
        return Centred(b.cast(w, INT8))
    array = w.array
    lowest, highest = (f(array, terms, keepdims=True).astype(np.int64) for f in (np.min, np.max))
    if (highest - lowest).max() > 255 or np.abs(lowest).max() > 255:
        return None
    zero = b.constant(-128 - lowest, INT32)
    return Centred(b.cast(b.add(w, zero), INT8), zero)


def _is_even_along(x: Centred, axis: int) -> bool:
    return not x.zero or with_rank(x.zero.shape, x.codes.rank)[axis] == 1


def _are_codes(zero: Value, codes: Value) -> bool:
    return isinstance(zero, Constant) and np.array_equal(zero.array.astype(codes.dtype), zero.array)


def _padded(b: Rewriter, x: Value, axis: int, multiple: int) -> Value:
    return b.pad_end(x, axis, round_up(x.shape[axis], multiple) - x.shape[axis])
