"""How much of a matrix product's partition cuBLASLt can run."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.fixed_epilogue import FixedEpilogue, match_epilogue
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.types import FLOAT64, FLOATS, NARROW_FLOATS

REASON = "cuBLASLt has this built in, and cuDNN would take about a second to compile it"


def built_in_epilogue(partition: Partition) -> FixedEpilogue:
    """As much of a GEMM's epilogue as cuBLASLt can take."""
    y = partition.nodes[0].output
    if y.dtype == FLOAT64 or partition.nodes[0].inputs[1].rank > 2:
        return FixedEpilogue()
    # Its GELU uses a hardware tanh, which is only as exact as a 16-bit result needs.
    activations = ["relu", "gelu_tanh"] if y.layout.dtype in NARROW_FLOATS else ["relu"]
    return match_epilogue(partition, y.rank - 1, activations, scales=True)


def takes_whole_epilogue(request: Request) -> bool:
    left = request.partition.nodes[built_in_epilogue(request.partition).length :]
    return all(isinstance(node.op, ops.Copy) for node in left)


def _supports(request: Request) -> Declined | None:
    dtype = request.partition.nodes[0].inputs[0].dtype
    return None if dtype in FLOATS else Declined(f"cuBLASLt is not used for {dtype}")


def _lengths(request: Request) -> list[int]:
    return [*dict.fromkeys((built_in_epilogue(request.partition).length, 1))]


FAMILY = Family(
    name="cublas", backend="cublas", anchors=(ops.MatMul,), supports=_supports, lengths=_lengths
)
