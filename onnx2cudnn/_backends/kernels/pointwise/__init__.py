"""Pointwise ops, alone or after an anchor that one thread can compute for its own results."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.codegen import reasons
from onnx2cudnn._backends.kernels.pointwise.anchors import ANCHORS
from onnx2cudnn._backends.kernels.pointwise.generator import generate
from onnx2cudnn._compile.analysis.magnitudes import is_8_bit, is_depthwise
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.types import FLOATS


def offer(request: Request) -> list[Offer]:
    node = request.partition.anchor
    gemm = node and isinstance(node.op, ops.Conv | ops.ConvTranspose | ops.MatMul)
    if node and is_depthwise(node) and node.output.rank == 5:
        return [Offer(Standing.FAVOURITE, "cuDNN has no quick depthwise engine over three axes")]
    if node and gemm and (node.output.dtype in FLOATS or is_8_bit(node)):
        return [Offer(Standing.RESERVE)]  # plain loops, for what no library takes
    return [Offer(Standing.UNRIVALLED, reasons.MEMORY_SPEED)]


def variants(request: Request) -> list[Kernel]:
    return [generate(request.partition, request.effort.specialise)]


FAMILY = Family("pointwise", "kernel", (ops.Elementwise, *ANCHORS), offer, variants, sized=True)
