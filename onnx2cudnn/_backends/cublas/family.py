"""What cuBLASLt offers for a partition."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.fixed_epilogue import FixedEpilogue, match_epilogue
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.types import FLOAT64, FLOATS, NARROW_FLOATS

_BUILT_IN = "cuBLASLt has this built in, and cuDNN would take about a second to compile it"


def built_in_epilogue(partition: Partition) -> FixedEpilogue:
    """As much of a GEMM's epilogue as cuBLASLt can take."""
    y = partition.nodes[0].output
    if y.dtype == FLOAT64 or partition.nodes[0].inputs[1].rank > 2:
        return FixedEpilogue()
    # Its GELU uses a hardware tanh, which is only as exact as a 16-bit result needs.
    activations = ["relu", "gelu_tanh"] if y.layout.dtype in NARROW_FLOATS else ["relu"]
    return match_epilogue(partition, y.rank - 1, activations, scales=True)


def _offer(request: Request) -> list[Offer] | Declined:
    partition = request.partition
    if (dtype := partition.nodes[0].inputs[0].dtype) not in FLOATS:
        return Declined(f"cuBLASLt is not used for {dtype}")
    length = built_in_epilogue(partition).length
    if all(isinstance(node.op, ops.Copy) for node in partition.nodes[length:]):
        fused = Offer(Standing.BUILT_IN, _BUILT_IN, length)
    else:
        fused = Offer(Standing.SPLIT, length=length)
    return [fused, Offer(Standing.RESERVE, length=1)] if length > 1 else [fused]


FAMILY = Family("cublas", "cublas", (ops.MatMul,), _offer)
