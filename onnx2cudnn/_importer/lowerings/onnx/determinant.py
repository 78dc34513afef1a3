"""Determinants, by Gaussian elimination of a whole batch at a time."""

from __future__ import annotations

import math

from onnx2cudnn._importer.lowerings.onnx.reductions import position_of
from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits, ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT64, require


@lowers("Det", pins=True)
def determinant(b: Tracer, x: Value) -> Value:
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"{x.type} does not hold square matrices")
    limits.check_primitives(x.shape[-1])
    batch = math.prod(x.shape[:-2])
    rest = b.reshape(b.cast(x, FLOAT64), (batch, *x.shape[-2:]))
    product = b.full((batch, 1, 1), 1, FLOAT64)
    for size in range(x.shape[-1], 0, -1):
        best = position_of(b, "max", b.apply("abs", b.slice(rest, 2, range(1))), 1)
        row = b.positions(rest.shape, 1)
        order = b.where(
            b.apply("equal", row, 0), best, b.where(b.apply("equal", row, best), 0, row)
        )
        swapped = b.emit(ops.GatherElements(1), rest, b.expand(order, rest.shape))
        (pivot, across), (down, rest) = (
            b.split(rows, 2, (1, size - 1)) for rows in b.split(swapped, 1, (1, size - 1))
        )
        product = b.mul(product, b.where(b.apply("equal", best, 0), pivot, b.apply("neg", pivot)))
        # Below a pivot of zero there are only zeros, and nothing to eliminate.
        rest = b.sub(
            rest, b.mul(b.div(down, b.where(b.apply("equal", pivot, 0), 1, pivot)), across)
        )
    return b.reshape(b.cast(product, x.dtype), x.shape[:-2])
