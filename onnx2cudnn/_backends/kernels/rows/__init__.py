"""Reductions, softmax and norms."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family
from onnx2cudnn._backends.kernels.rows.generator import generate
from onnx2cudnn._backends.kernels.rows.inlining import match
from onnx2cudnn._compile.partition.partition import INLINED
from onnx2cudnn._ir import ops

FAMILY = Family(
    name="rows",
    anchors=(ops.RowOp,),
    group=INLINED,
    match=match,
    variants=generate,
    sized=True,
    turn=1,
)
