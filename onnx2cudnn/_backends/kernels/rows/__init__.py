"""Reductions, softmax and norms."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernels.codegen import reasons
from onnx2cudnn._backends.kernels.rows.generator import generate
from onnx2cudnn._ir import ops


def offer(request: Request) -> list[Offer]:
    return [Offer(Standing.UNRIVALLED, reasons.MEMORY_SPEED)]


FAMILY = Family("rows", "kernel", (ops.RowOp,), offer, generate, sized=True)
