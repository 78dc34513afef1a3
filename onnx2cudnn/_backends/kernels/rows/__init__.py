"""Reductions, softmax and norms."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family
from onnx2cudnn._backends.kernels.rows.generator import generate
from onnx2cudnn._ir import ops

FAMILY = Family(name="rows", anchors=(ops.RowOp,), variants=generate, sized=True)
