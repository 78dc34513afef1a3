"""Builds cuBLASLt's plans for partitions."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from onnx2cudnn._backends.cublas.family import built_in_epilogue
from onnx2cudnn._backends.cublas.library import (
    ComputeType,
    DataType,
    Descriptor,
    EpilogueFlag,
    HeuristicResult,
    LayoutAttribute,
    MatmulAttribute,
    Operation,
    PreferenceAttribute,
    ReductionScheme,
    check,
    library,
)
from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.plan import NoPlan, Plan
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.cuda_graph import GpuCommand, LibraryLaunch
from onnx2cudnn._device.gpu import Command, Resource, Stream
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.products import matrix_strides
from onnx2cudnn._ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, compute_dtype

_DATA_TYPES = {
    FLOAT32: DataType.R_32F,
    FLOAT64: DataType.R_64F,
    FLOAT16: DataType.R_16F,
    BFLOAT16: DataType.R_16BF,
}
_ACTIVATIONS = {None: EpilogueFlag(0), "relu": EpilogueFlag.RELU, "gelu_tanh": EpilogueFlag.GELU}
_ALIGNMENT = 16
_WORKSPACE_LIMIT = 16 << 20


class _Problem:
    """cuBLAS is column-major, so it is given the transposed problem: y.T = b.T @ a.T."""

    def __init__(self, partition: Partition, exact: bool) -> None:
        node = partition.nodes[0]
        (a, b), y = node.inputs, node.output
        epilogue = built_in_epilogue(partition)
        self.alpha, self.beta = epilogue.scale, 1.0 if epilogue.residual else 0.0
        self._epilogue = _ACTIVATIONS[epilogue.activation]
        if epilogue.bias:
            self._epilogue |= EpilogueFlag.BIAS
        self.dtype = y.layout.dtype
        self._compute_type = {
            FLOAT64: ComputeType.F64,
            FLOAT32: ComputeType.F32 if exact else ComputeType.F32_FAST_TF32,
        }.get(self.dtype, ComputeType.F32)

        shared_weights = b.rank == 2
        left, self._left_operation = self._matrix(b, shared_weights)
        right, self._right_operation = self._matrix(a, shared_weights)
        result, _ = self._matrix(y, shared_weights)
        # Both lists are in cuBLASLt's order: A, B, C and D.
        self.layouts = [left, right, result, result]
        stored = partition.outputs[0]
        operands = b, a, epilogue.residual or stored, stored
        self.positions = [partition.operands.index(x) for x in operands]
        self.bias_position = partition.operands.index(epilogue.bias) if epilogue.bias else None

    def _matrix(self, x: Value, shared_weights: bool) -> tuple[Descriptor, Operation]:
        strides = matrix_strides(x, shared_weights)
        assert strides
        stack, down, across = strides
        columns = x.shape[-1]
        rows = x.size // columns if shared_weights else x.shape[-2]
        transposed = across != 1
        shape = (rows, columns, across) if transposed else (columns, rows, down)
        matrix = Descriptor("MatrixLayout", _DATA_TYPES[self.dtype], *map(c_int64, shape))
        if (count := x.size // (rows * columns)) > 1:
            matrix[LayoutAttribute.BATCH_COUNT] = c_int(count)
            matrix[LayoutAttribute.STRIDED_BATCH_OFFSET] = c_int64(stack)
        return matrix, Operation.T if transposed else Operation.N

    def matmul(self, bias_address: int) -> Descriptor:
        scale_type = _DATA_TYPES[compute_dtype(self.dtype)]
        matmul = Descriptor("MatmulDesc", self._compute_type, scale_type)
        matmul[MatmulAttribute.TRANSA] = c_int(self._left_operation)
        matmul[MatmulAttribute.TRANSB] = c_int(self._right_operation)
        if EpilogueFlag.BIAS in self._epilogue:
            matmul[MatmulAttribute.BIAS_POINTER] = c_void_p(bias_address)
        matmul[MatmulAttribute.EPILOGUE] = c_int(self._epilogue or EpilogueFlag.DEFAULT)
        return matmul


@dataclass(frozen=True)
class _Matmul:
    """A call of `cublasLtMatmul`, with the algorithm that the heuristics put at `rank`."""

    handle: Resource
    stream: Stream
    problem: _Problem
    heuristic: HeuristicResult
    rank: int

    def bind(self, addresses: Sequence[int], workspace: int) -> GpuCommand:
        problem = self.problem
        matmul = problem.matmul(
            0 if problem.bias_position is None else addresses[problem.bias_position]
        )
        number = ctypes.c_double if problem.dtype == FLOAT64 else ctypes.c_float
        a, b, c, d = (
            (c_void_p(addresses[position]), layout.pointer)
            for position, layout in zip(problem.positions, problem.layouts, strict=True)
        )
        arguments = (
            self.handle.handle,
            matmul.pointer,
            byref(number(problem.alpha)),
            *a,
            *b,
            byref(number(problem.beta)),
            *c,
            *d,
            byref(self.heuristic),
            c_void_p(workspace),
            c_size_t(self.heuristic.workspace_bytes),
        )
        multiply = library().cublasLtMatmul

        def on(stream: int, _keep_alive: object = (matmul, problem)) -> Command:
            return lambda: check(multiply(*arguments, c_void_p(stream)))

        return LibraryLaunch(self.stream, on)

    def recipe(self) -> int:
        return self.rank


class Cublas:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        handle = c_void_p()
        check(library().cublasLtCreate(byref(handle)))
        self._handle = Resource(stream.gpu, handle, library().cublasLtDestroy)

    def build(self, request: Request) -> list[Plan]:
        problem = _Problem(request.partition, request.exact)
        matmul = problem.matmul(bias_address=_ALIGNMENT)
        preference = _preference(request.partition)
        results, count = (HeuristicResult * request.effort.candidates)(), c_int()
        status = library().cublasLtMatmulAlgoGetHeuristic(
            self._handle.handle,
            matmul.pointer,
            *(layout.pointer for layout in problem.layouts),
            preference.pointer,
            len(results),
            results,
            byref(count),
        )
        if status or not count.value:
            raise NoPlan("cuBLASLt has no algorithm for it")
        return [
            Plan(
                f"heuristic {rank}",
                (_Matmul(self._handle, self._stream, problem, result, rank),),
                result.workspace_bytes,
            )
            for rank, result in enumerate(results[: count.value])
        ]

    def restore(self, request: Request, recipe: Any) -> Plan:
        return self.build(request)[int(recipe)]

    def close(self) -> None:
        self._handle.close()


def _preference(partition: Partition) -> Descriptor:
    preference = Descriptor("MatmulPreference")
    # Splitting K needs room for partial results, which only small GEMMs gain from.
    limit = min(_WORKSPACE_LIMIT, 32 * partition.outputs[0].type.nbytes + (1 << 16))
    preference[PreferenceAttribute.MAX_WORKSPACE_BYTES] = c_uint64(limit)
    preference[PreferenceAttribute.REDUCTION_SCHEME_MASK] = c_int(ReductionScheme.COMPUTE_TYPE)
    for matrix in "ABCD":
        preference[PreferenceAttribute[f"MIN_ALIGNMENT_{matrix}_BYTES"]] = c_int(_ALIGNMENT)
    return preference
