"""Builds cuBLASLt's plans for partitions."""

from __future__ import annotations

from ctypes import byref, c_int, c_uint64
from typing import Any

from onnx2cudnn._backends.cublas.family import built_in_epilogue
from onnx2cudnn._backends.family import Request
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.cublaslt import (
    ComputeType,
    DataType,
    Descriptor,
    EpilogueFlag,
    HeuristicResult,
    PreferenceAttribute,
    ReductionScheme,
    library,
)
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.products import matrix_strides
from onnx2cudnn._ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from onnx2cudnn._program.libraries import CublasCall, Gemm, Handles, Matrix
from onnx2cudnn._program.plan import NoPlan, Plan

_DATA_TYPES = {
    FLOAT32: DataType.R_32F,
    FLOAT64: DataType.R_64F,
    FLOAT16: DataType.R_16F,
    BFLOAT16: DataType.R_16BF,
}
_ACTIVATIONS = {None: EpilogueFlag(0), "relu": EpilogueFlag.RELU, "gelu_tanh": EpilogueFlag.GELU}
_ALIGNMENT = 16
_WORKSPACE_LIMIT = 16 << 20


def _gemm(partition: Partition, exact: bool) -> Gemm:
    """cuBLAS is column-major, so it is given the transposed problem: y.T = b.T @ a.T."""
    node, stored, epilogue = partition.nodes[0], partition.outputs[0], built_in_epilogue(partition)
    (a, b), y, position_of = node.inputs, node.output, partition.operands.index
    shared_weights = b.rank == 2

    def matrix(x: Value, operand: Value) -> Matrix:
        strides = matrix_strides(x, shared_weights)
        assert strides
        stack, down, across = strides
        columns = x.shape[-1]
        rows = x.size // columns if shared_weights else x.shape[-2]
        shape = (columns, rows, down) if across == 1 else (rows, columns, across)
        return Matrix(position_of(operand), *shape, x.size // (rows * columns), stack, across != 1)

    compute_type = {
        FLOAT64: ComputeType.F64,
        FLOAT32: ComputeType.F32 if exact else ComputeType.F32_FAST_TF32,
    }.get(y.layout.dtype, ComputeType.F32)
    return Gemm(
        (matrix(b, b), matrix(a, a), matrix(y, epilogue.residual or stored), matrix(y, stored)),
        _DATA_TYPES[y.layout.dtype],
        compute_type,
        _ACTIVATIONS[epilogue.activation] | (EpilogueFlag.BIAS if epilogue.bias else 0),
        alpha=epilogue.scale,
        beta=1.0 if epilogue.residual else 0.0,
        bias_position=position_of(epilogue.bias) if epilogue.bias else None,
    )


class Cublas:
    def __init__(self, handles: Handles) -> None:
        self._handle = handles.cublas

    def build(self, request: Request) -> list[Plan]:
        gemm = _gemm(request.partition, request.exact)
        matmul = gemm.description(bias_address=_ALIGNMENT)
        preference = _preference(request.partition)
        results, count = (HeuristicResult * request.effort.candidates)(), c_int()
        status = library().cublasLtMatmulAlgoGetHeuristic(
            self._handle.handle,
            matmul.pointer,
            *(layout.pointer for layout in gemm.layouts),
            preference.pointer,
            len(results),
            results,
            byref(count),
        )
        if status or not count.value:
            raise NoPlan("cuBLASLt has no algorithm for it")
        calls = (
            CublasCall(gemm, tuple(result.algorithm), result.workspace_bytes, rank)
            for rank, result in enumerate(results[: count.value])
        )
        return [Plan(f"heuristic {call.rank}", (call,), call.workspace_bytes) for call in calls]

    def restore(self, request: Request, recipe: Any) -> Plan:
        return self.build(request)[int(recipe)]


def _preference(partition: Partition) -> Descriptor:
    preference = Descriptor("MatmulPreference")
    # Splitting K needs room for partial results, which only small GEMMs gain from.
    limit = min(_WORKSPACE_LIMIT, 32 * partition.outputs[0].type.nbytes + (1 << 16))
    preference[PreferenceAttribute.MAX_WORKSPACE_BYTES] = c_uint64(limit)
    preference[PreferenceAttribute.REDUCTION_SCHEME_MASK] = c_int(ReductionScheme.COMPUTE_TYPE)
    for matrix in "ABCD":
        preference[PreferenceAttribute[f"MIN_ALIGNMENT_{matrix}_BYTES"]] = c_int(_ALIGNMENT)
    return preference
