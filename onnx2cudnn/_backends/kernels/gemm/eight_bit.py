"""The products that run in 8 bits. Every GPU takes these on mma, and Hopper most on wgmma."""

from __future__ import annotations

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.products import CODE_COLUMNS, CODE_TERMS
from onnx2cudnn._ir.types import FLOAT8S, INT8, INT32, UINT8, DType, Shape


def why_not_these_codes(x: DType, w: DType, has_zero_point: bool, exact: bool) -> Declined | None:
    if {x, w} <= FLOAT8S and not has_zero_point:
        return (
            Declined("FP8 tensor cores keep fewer digits than 'fp32' asks for") if exact else None
        )
    if x in (INT8, UINT8) and w == INT32:
        return Declined("its weights, less their zero point, do not fit int8")
    if not {x, w} <= {INT8, UINT8}:
        return Declined(f"tensor cores do not multiply {x} by {w}")
    return None


def why_not_this_shape(op: ops.Op, weights: Shape) -> Declined | None:
    if isinstance(op, ops.Conv) and (op.groups > 1 or op.window.rank > 2):
        return Declined("the convolution has groups, or three spatial axes")
    k, n = weights[1::-1] if isinstance(op, ops.Conv) else weights[-2:]
    if k % CODE_TERMS or n % CODE_COLUMNS:
        return Declined(
            f"{k} channels in and {n} out are not multiples of {CODE_TERMS} and {CODE_COLUMNS}"
        )
    return None
