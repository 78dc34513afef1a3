"""FlashAttention on `mma.sync`, for any length, which can take its sizes as arguments."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.attention.mma.generator import (
    empty_row_filler,
    generate,
    tilings,
)
from onnx2cudnn._backends.kernels.codegen.mma import why_not_on_mma
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.types import FLOAT32
from onnx2cudnn._program.kernel import Kernel

__all__ = ["FAMILY", "empty_row_filler", "why_not_these_heads"]

# Wider heads would not fit in registers. Their two products are near their floors unfused.
_WIDEST_HEAD, _WIDEST_IN_TF32 = 256, 128


def why_not_these_heads(widths: Sequence[int], in_tf32: bool) -> Declined | None:
    widest = _WIDEST_IN_TF32 if in_tf32 else _WIDEST_HEAD
    for width in widths:
        if is_symbolic([width]) or not 0 < width <= widest:
            return Declined(f"heads are {width} wide, and a kernel takes a fixed 1 to {widest}")
    return None


def supports(request: Request) -> Declined | None:
    (node,) = request.partition.nodes
    assert isinstance(node.op, ops.Attention)
    is_one_query = not node.op.packed and request.partition.most(node.output.shape[2]) == 1
    if node.output.layout.dtype == FLOAT32 and is_one_query:
        return Declined("the kernel for one query is exact in float32")
    return why_not_on_mma(node.output.layout.dtype, request.target)


def variants(request: Request) -> list[Kernel]:
    partition, effort = request.partition, request.effort
    ranked = tilings(request)[: effort.candidates]
    return [generate(partition, effort.specialise, tiling) for tiling in ranked]


FAMILY = Family(
    name="attention", anchors=(ops.Attention,), supports=supports, variants=variants, sized=True
)
