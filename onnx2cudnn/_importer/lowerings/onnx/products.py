"""Matrix products."""

from __future__ import annotations

from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT64, FLOATS, require


@lowers("MatMul")
def matmul(b: Tracer, x: Value, y: Value) -> Value:
    return b.matmul(x, y)


@lowers("Gemm")
def gemm(
    b: Tracer,
    x: Value,
    y: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def scaled(value: Value, factor: float) -> Value:
        if value.dtype in FLOATS or factor == 1:
            return value if factor == 1 else b.mul(value, factor)
        return b.cast(b.mul(b.cast(value, FLOAT64), factor), value.dtype)

    require(y.rank == 2, f"{y.type} must be a matrix")
    x, y = (
        b.move_axis(m, -1, -2) if flip and m.rank > 1 else m
        for m, flip in ((x, transA), (y, transB))
    )
    product = scaled(b.matmul(x, y), alpha)
    return product if c is None or beta == 0 else b.add(product, scaled(c, beta))
