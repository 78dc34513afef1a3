"""libcublasLt through ctypes. The enums are those of cublasLt.h, without their prefixes."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from enum import IntEnum, IntFlag
from typing import Any, Literal

from onnx2cudnn._device import libraries
from onnx2cudnn._util.errors import DeviceError


class DataType(IntEnum):
    R_32F = 0
    R_64F = 1
    R_16F = 2
    R_16BF = 14


class ComputeType(IntEnum):
    F32 = 68
    F64 = 70
    F32_FAST_TF32 = 77


class MatmulAttribute(IntEnum):
    TRANSA = 3
    TRANSB = 4
    EPILOGUE = 7
    BIAS_POINTER = 8


class LayoutAttribute(IntEnum):
    BATCH_COUNT = 5
    STRIDED_BATCH_OFFSET = 6


class PreferenceAttribute(IntEnum):
    MAX_WORKSPACE_BYTES = 1
    REDUCTION_SCHEME_MASK = 3
    MIN_ALIGNMENT_A_BYTES = 5
    MIN_ALIGNMENT_B_BYTES = 6
    MIN_ALIGNMENT_C_BYTES = 7
    MIN_ALIGNMENT_D_BYTES = 8


class ReductionScheme(IntFlag):
    COMPUTE_TYPE = 2


class EpilogueFlag(IntFlag):
    DEFAULT = 1  # alone, for no epilogue
    RELU = 2
    BIAS = 4
    GELU = 32


Algorithm = c_uint64 * 8


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algorithm", Algorithm),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", ctypes.c_float),
        ("reserved", c_int * 4),
    )


def library() -> ctypes.CDLL:
    return libraries.load("cublasLt")


def version() -> str:
    number = library().cublasLtGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def check(status: int) -> None:
    if status:
        name = library().cublasLtGetStatusName
        name.restype = ctypes.c_char_p
        raise DeviceError(f"cuBLASLt reported {name(status).decode()}")


class Descriptor:
    def __init__(
        self, kind: Literal["MatmulDesc", "MatrixLayout", "MatmulPreference"], *arguments: Any
    ) -> None:
        self.pointer = c_void_p()
        self._set = getattr(library(), f"cublasLt{kind}SetAttribute")
        self._destroy = getattr(library(), f"cublasLt{kind}Destroy")
        check(getattr(library(), f"cublasLt{kind}Create")(byref(self.pointer), *arguments))

    def __setitem__(
        self, attribute: MatmulAttribute | LayoutAttribute | PreferenceAttribute, value: Any
    ) -> None:
        check(self._set(self.pointer, attribute, byref(value), c_size_t(ctypes.sizeof(value))))

    def __del__(self) -> None:
        if self.pointer:
            self._destroy(self.pointer)
