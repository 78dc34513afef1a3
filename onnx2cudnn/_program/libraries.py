"""Calls of cuDNN and cuBLASLt with no addresses yet, and the handles that run them."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from onnx2cudnn._device import cublaslt
from onnx2cudnn._device.cublaslt import DataType, EpilogueFlag, LayoutAttribute, MatmulAttribute
from onnx2cudnn._device.cuda_graph import GpuCommand, LibraryLaunch
from onnx2cudnn._device.gpu import Command, Resource, Stream
from onnx2cudnn._ir.types import Array
from onnx2cudnn.cudnn._engines import ExecutionPlan
from onnx2cudnn.cudnn._library import Handle, version

VERSIONS = {"cuDNN": version, "cuBLASLt": cublaslt.version}


class Handles:
    """Those of one stream. A library is loaded only when a call needs it, as that takes a while."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self._opened = stream, list[Resource]()

    @cached_property
    def cudnn(self) -> Handle:
        self._opened.append(handle := Handle(self.stream))
        return handle

    @cached_property
    def cublas(self) -> Resource:
        library = cublaslt.library()
        with self.stream.gpu:
            cublaslt.check(library.cublasLtCreate(byref(pointer := c_void_p())))
        self._opened.append(handle := Resource(self.stream.gpu, pointer, library.cublasLtDestroy))
        return handle

    def close(self) -> None:
        for handle in self._opened:
            handle.close()


class LibraryCall(ABC):
    @abstractmethod
    def bind(self, handles: Handles, addresses: Sequence[int], workspace: int) -> GpuCommand:
        """Takes the addresses of the partition's operands."""

    @abstractmethod
    def recipe(self) -> Any:
        """JSON data from which `Library.restore` makes the same plan, with no search."""

    def portable(self) -> SerialisedCall | CublasCall | None:
        """The same call as plain data, which another process can bind with no partition."""
        return None


@dataclass(frozen=True)
class SerialisedCall(LibraryCall):
    """A cuDNN plan. By their tensors' UIDs, `positions` are operands and `scalars` are numbers."""

    LIBRARY = "cuDNN"

    text: str
    positions: Mapping[int, int]
    scalars: Mapping[int, Array]

    def bind(self, handles: Handles, addresses: Sequence[int], workspace: int) -> GpuCommand:
        if "plan" not in (cached := vars(self)):
            cached["plan"] = ExecutionPlan.deserialised(handles.cudnn, self.text)
        by_uid = {uid: addresses[position] for uid, position in self.positions.items()}
        plan: ExecutionPlan = cached["plan"]
        return plan.bind_by_uid(handles.cudnn, by_uid, self.scalars, workspace)

    def recipe(self) -> None:
        """It is a whole plan already."""


class Matrix(NamedTuple):
    """As cuBLASLt sees it, column-major. `position` is its place among the operands."""

    position: int
    rows: int
    columns: int
    pitch: int
    batch: int
    batch_stride: int
    is_transposed: bool


@dataclass(frozen=True)
class Gemm:
    """`d = epilogue(alpha * a @ b + beta * c)`, with cuBLASLt's codes for types and epilogue."""

    matrices: tuple[Matrix, ...]  # a, b, c and d
    data_type: int
    compute_type: int
    epilogue: int
    alpha: float
    beta: float
    bias_position: int | None

    @cached_property
    def layouts(self) -> list[cublaslt.Descriptor]:
        layouts = []
        for _, *shape, batch, batch_stride, _ in self.matrices:
            layout = cublaslt.Descriptor("MatrixLayout", self.data_type, *map(c_int64, shape))
            if batch > 1:
                layout[LayoutAttribute.BATCH_COUNT] = c_int(batch)
                layout[LayoutAttribute.STRIDED_BATCH_OFFSET] = c_int64(batch_stride)
            layouts.append(layout)
        return layouts

    def description(self, bias_address: int) -> cublaslt.Descriptor:
        scale_type = DataType.R_64F if self.data_type == DataType.R_64F else DataType.R_32F
        matmul = cublaslt.Descriptor("MatmulDesc", self.compute_type, scale_type)
        matmul[MatmulAttribute.TRANSA] = c_int(self.matrices[0].is_transposed)
        matmul[MatmulAttribute.TRANSB] = c_int(self.matrices[1].is_transposed)
        if self.bias_position is not None:
            matmul[MatmulAttribute.BIAS_POINTER] = c_void_p(bias_address)
        matmul[MatmulAttribute.EPILOGUE] = c_int(self.epilogue or EpilogueFlag.DEFAULT)
        return matmul


@dataclass(frozen=True)
class CublasCall(LibraryCall):
    """A call of `cublasLtMatmul`, with the algorithm that the heuristics put at `rank`."""

    LIBRARY = "cuBLASLt"

    gemm: Gemm
    algorithm: tuple[int, ...]
    workspace_bytes: int
    rank: int

    def bind(self, handles: Handles, addresses: Sequence[int], workspace: int) -> GpuCommand:
        gemm = self.gemm
        matmul = gemm.description(
            0 if gemm.bias_position is None else addresses[gemm.bias_position]
        )
        number = ctypes.c_double if gemm.data_type == DataType.R_64F else ctypes.c_float
        a, b, c, d = (
            (c_void_p(addresses[matrix.position]), layout.pointer)
            for matrix, layout in zip(gemm.matrices, gemm.layouts, strict=True)
        )
        arguments = (
            *(handles.cublas.handle, matmul.pointer),
            *(byref(number(gemm.alpha)), *a, *b),
            *(byref(number(gemm.beta)), *c, *d),
            cublaslt.Algorithm(*self.algorithm),
            *(c_void_p(workspace), c_size_t(self.workspace_bytes)),
        )
        multiply = cublaslt.library().cublasLtMatmul

        def on(stream: int, _keep_alive: object = (matmul, gemm)) -> Command:
            return lambda: cublaslt.check(multiply(*arguments, c_void_p(stream)))

        return LibraryLaunch(handles.stream, on)

    def recipe(self) -> int:
        return self.rank

    def portable(self) -> CublasCall:
        return self
