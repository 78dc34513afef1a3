"""Reads and writes DLPack capsules, as dlpack.h 1.x lays them out."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from onnx2cudnn._ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, INTEGERS, DType, Shape, TensorType

CUDA, CUDA_MANAGED = 2, 13  # kinds of device
_VERSION = 1, 1  # the first with float8
_READ_ONLY = 1
_CODES: dict[DType, int] = {
    **{dtype: int(dtype.kind == "u") for dtype in INTEGERS},
    **dict.fromkeys((FLOAT16, FLOAT32, FLOAT64), 2),
    np.dtype("bfloat16"): 4,
    BOOL: 6,
    np.dtype("float8_e4m3fn"): 10,
    np.dtype("float8_e4m3fnuz"): 11,
    np.dtype("float8_e5m2"): 12,
    np.dtype("float8_e5m2fnuz"): 13,
    np.dtype("float8_e8m0fnu"): 14,
}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_content_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_kind", ctypes.c_int32),
        ("device_ordinal", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class Shared(NamedTuple):
    """Another library's tensor. Its memory lasts as long as `capsule`."""

    address: int
    type: TensorType
    strides: Shape | None  # in elements
    read_only: bool
    capsule: Any


def take(tensor: Any, stream: int | None) -> Shared:
    """The tensor's own library makes `stream` wait until it is ready."""
    try:
        capsule = tensor.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # which is how the protocol tells of a library from before version 1
        capsule = tensor.__dlpack__(stream=stream)
    x, flags = _opened(capsule)
    if (dtype := _DTYPES.get((x.code, x.bits, x.lanes))) is None:
        raise BufferError(f"its type, {x.bits} bits of DLPack's code {x.code}, is not supported")
    type = TensorType(dtype, tuple(x.shape[: x.rank]))
    strides = tuple(x.strides[: x.rank]) if x.strides else None
    return Shared(x.data + x.byte_offset, type, strides, bool(flags & _READ_ONLY), capsule)


def export(
    address: int,
    type: TensorType,
    device: tuple[int, int],
    owner: object,
    max_version: tuple[int, int] | None,
) -> Any:
    """A capsule of a row-major tensor, which keeps `owner` alive.

    A capsule's deleter must be C code, since any thread may call it, even as Python exits. So NumPy
    makes the capsule, for integers at the same address that it never reads, and it is relabelled.
    """
    if type.dtype not in _CODES:
        raise BufferError(f"DLPack has no {type.dtype} of one element to a byte; use numpy()")
    layout = {"version": 3, "shape": type.shape, "typestr": f"<u{type.dtype.itemsize}"}
    interface = layout | {"data": (address or 1, False)}  # an empty tensor may have no address
    stand_in = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    capsule = stand_in.__dlpack__(max_version=max_version)
    x, _ = _opened(capsule)
    x.data, x.code, (x.device_kind, x.device_ordinal) = address, _CODES[type.dtype], device
    return capsule


def _opened(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor within a capsule, and its flags."""
    start = _content_of(capsule, name := _name_of(capsule))
    if name == b"dltensor":
        return _Tensor.from_address(start), 0
    if name != b"dltensor_versioned" or (content := _Versioned.from_address(start)).major != 1:
        raise BufferError("its capsule is used up, or is of a DLPack after version 1")
    return content.tensor, content.flags
