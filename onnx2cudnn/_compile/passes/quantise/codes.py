"""Reads a float as the codes and the scale that it was dequantised from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx2cudnn._compile.analysis.chains import chain
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.constants import Constant, scalar
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOATS, INT8, INT32, INTEGERS, Array, with_axis, with_rank

_MOST_STEPS = 12  # of rearranging, since the codes were dequantised


class Coded(NamedTuple):
    """`(codes - zero) * scale`"""

    codes: Value
    scale: Value
    zero: Value | None = None


def coded_activation(b: Builder, x: Value) -> Coded | None:
    """`x` as codes with a per-tensor scale. Whatever rearranged `x` is done to the codes."""
    first, *moved = reversed(chain(x, _before_moving, _MOST_STEPS - 1))
    if not (first.node and isinstance(first.op, ops.Dequantize)):
        return None
    codes, *parameters = first.node.inputs
    if codes.shape != first.shape or any(each.size != 1 for each in parameters):
        return None
    coded = Coded(codes, *(b.reshape(each, ()) for each in parameters))
    for y in moved:
        assert y.op
        fill = [_zero_code(b, coded)] if isinstance(y.op, ops.Pad) else []
        coded = coded._replace(codes=b.emit(y.op, coded.codes, *fill))
    return coded


def _before_moving(y: Value) -> Value | None:
    """What `y` is a view, a copy or a zero-padding of."""
    pads = y.node and isinstance(y.op, ops.Pad) and scalar(y.node.inputs[1]) == 0
    return y.source if pads or isinstance(y.op, ops.View | ops.Copy) else None


def _zero_code(b: Builder, x: Coded) -> Value:
    return b.cast(x.zero, x.codes.dtype) if x.zero else b.constant(0, x.codes.dtype)


def fits_int8(array: Array) -> bool:
    return bool(array.min() >= -128 and array.max() <= 127)


def coded_weights(b: Builder, w: Value, depth: int = _MOST_STEPS) -> Coded | None:
    """Follows a constant's recipe. Its codes have no zero point, and its scale has its rank."""
    if not (depth and isinstance(w, Constant) and w.recipe):
        return None
    op, inputs = w.recipe
    if isinstance(op, ops.Dequantize):
        return _centred(b, Coded(*inputs)) if inputs[0].shape == w.shape else None
    sources = inputs if isinstance(op, ops.Concat) else inputs[:1]
    pieces = [piece for x in sources if (piece := coded_weights(b, x, depth - 1))]
    if len(pieces) < len(sources) or len({piece.codes.dtype for piece in pieces}) > 1:
        return None
    if isinstance(op, ops.Concat):
        return _joined(b, pieces, op.axis)
    codes, scale, _ = pieces[0]
    if isinstance(op, ops.Cast) and op.dtype in FLOATS:
        return pieces[0]
    if op.name == "mul" and codes.shape == w.shape:
        return Coded(codes, b.mul(scale, b.cast(inputs[1], scale.dtype)))
    if isinstance(op, ops.Transpose):
        return Coded(b.emit(op, codes), b.emit(op, scale))
    if isinstance(op, ops.Reshape) and scale.size in (1, *{scale.shape[0]} & {*w.shape[:1]}):
        return Coded(b.emit(op, codes), b.along(scale, 0, w.rank))
    if isinstance(op, ops.Gather) and inputs[1].rank == 1:
        scale = scale if scale.shape[op.axis] == 1 else b.emit(op, scale, inputs[1])
        return Coded(b.emit(op, codes, inputs[1]), scale)
    if isinstance(op, ops.Pad) and scalar(inputs[1]) == 0:
        if all(n in (1, size) for n, size in zip(scale.shape, w.shape, strict=True)):
            return Coded(b.pad(codes, op.before, op.after), scale)
    return None


def _centred(b: Builder, w: Coded) -> Coded:
    """As int8, if they are integers that fit it."""
    codes, scale = w.codes, b.reshape(w.scale, with_rank(w.scale.shape, w.codes.rank))
    if codes.dtype not in INTEGERS:
        return Coded(b.sub(b.cast(codes, w.zero.dtype), w.zero) if w.zero else codes, scale)
    if w.zero:
        codes = b.sub(b.cast(codes, INT32), b.cast(w.zero, INT32))
    assert isinstance(codes, Constant)
    return Coded(b.cast(codes, INT8) if codes.fact(fits_int8) else codes, scale)


def _joined(b: Builder, pieces: Sequence[Coded], axis: int) -> Coded | None:
    if any(scale.size != scale.shape[axis] for _, scale, _ in pieces):
        return None
    scales = [b.expand(s, with_axis(s.shape, axis, codes.shape[axis])) for codes, s, _ in pieces]
    return Coded(b.concat([piece.codes for piece in pieces], axis), b.concat(scales, axis))
