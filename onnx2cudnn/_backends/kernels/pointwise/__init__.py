"""Pointwise ops, alone or after an anchor that one thread can compute for its own results."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.codegen.anchors import ANCHORS
from onnx2cudnn._backends.kernels.pointwise import loop_fusion, siblings
from onnx2cudnn._backends.kernels.pointwise.generator import generate
from onnx2cudnn._backends.producers import LOOP_FUSION
from onnx2cudnn._ir import ops
from onnx2cudnn._program.kernel import Kernel


def variants(request: Request) -> list[Kernel]:
    return [generate(request.partition, request.effort.specialise)]


FAMILY = Family(
    name="pointwise",
    anchors=(ops.Elementwise, *ANCHORS),
    group=LOOP_FUSION,
    match=loop_fusion.match,
    variants=variants,
    sized=True,
)
SIBLINGS = Family(
    name="siblings",
    group=siblings.KIND,
    match=siblings.match,
    variants=variants,
    sized=True,
    turn=2,
)
