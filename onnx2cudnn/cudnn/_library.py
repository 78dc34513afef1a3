"""libcudnn through ctypes: status codes, handles and backend descriptors."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from onnx2cudnn._device import libraries
from onnx2cudnn._device.cuda_graph import GpuCommand, LibraryLaunch
from onnx2cudnn._device.gpu import Command, Resource, Stream
from onnx2cudnn._ir.types import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    UINT8,
    DType,
)
from onnx2cudnn._util.errors import DeviceError
from onnx2cudnn.cudnn._enums import Attr, Kind, Type

OLDEST_VERSION = 91900
DATA_TYPES: dict[DType, int] = {
    FLOAT32: 0,
    FLOAT64: 1,
    FLOAT16: 2,
    INT8: 3,
    INT32: 4,
    UINT8: 6,
    BFLOAT16: 9,
    BOOL: 11,
    np.dtype(ml_dtypes.float8_e4m3fn): 12,
    np.dtype(ml_dtypes.float8_e5m2): 13,
}

_C_TYPES: dict[Type, Any] = {
    Type.BOOLEAN: ctypes.c_bool,
    Type.INT64: c_int64,
    Type.FLOAT: ctypes.c_float,
    Type.DOUBLE: ctypes.c_double,
    Type.CHAR: ctypes.c_char,
    Type.HANDLE: c_void_p,
    Type.VOID_PTR: c_void_p,
    Type.BACKEND_DESCRIPTOR: c_void_p,
}


class StatusError(DeviceError):
    """A call that failed. `detail` is cuDNN's own account of why."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(f"cuDNN reported {status}: {detail[:500]}")
        self.status, self.detail = status, detail


@functools.cache
def library() -> ctypes.CDLL:
    # cuDNN opens these two by name, and may abort the process if it finds none.
    libraries.locate("cublasLt")
    libraries.locate("nvrtc")
    cudnn = libraries.load("cudnn")
    cudnn.cudnnGetVersion.restype = c_size_t
    cudnn.cudnnGetErrorString.restype = ctypes.c_char_p
    if (found := cudnn.cudnnGetVersion()) < OLDEST_VERSION:
        raise DeviceError(
            f"cuDNN {_dotted(found)} is older than 9.19. It is at {libraries.locate('cudnn')}, "
            "and a process holds only one, so upgrade any package that loads it, such as PyTorch; "
            f"otherwise {libraries.INSTALL_HINT}"
        )
    return cudnn


def _dotted(number: int) -> str:
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def version() -> str:
    return _dotted(library().cudnnGetVersion())


def is_oldest_version() -> bool:
    """Where a later release has a fault, all after this one are suspected of it."""
    return version().rpartition(".")[0] == _dotted(OLDEST_VERSION).rpartition(".")[0]


def last_error() -> str:
    """Takes this thread's account of the last failure, which can list every engine."""
    text = ctypes.create_string_buffer(1 << 16)
    library().cudnnGetLastErrorString(text, c_size_t(len(text)))
    return text.value.decode(errors="replace")


def check(status: int) -> None:
    if status:
        raise StatusError(library().cudnnGetErrorString(status).decode(), last_error())


# cuDNN leaks 77 kB for each handle that is destroyed, so they are used again.
_spare_handles: dict[int, list[c_void_p]] = {}


def _put_by(spares: list[c_void_p], handle: c_void_p) -> None:
    library().cudnnSetStream(handle, None)  # its own is about to go
    spares.append(handle)


class Handle(Resource):
    """cuDNN's context for a stream. It serves one thread at a time."""

    def __init__(self, stream: Stream) -> None:
        spares = _spare_handles.setdefault(stream.gpu.ordinal, [])
        with stream.gpu:
            try:
                handle = spares.pop()
            except IndexError:
                check(library().cudnnCreate(byref(handle := c_void_p())))
            super().__init__(stream.gpu, handle, functools.partial(_put_by, spares))
            check(library().cudnnSetStream(handle, c_void_p(stream.address)))
        self.stream = stream

    def command(
        self, function: Callable[..., int], arguments: Sequence[Any], owner: object
    ) -> GpuCommand:
        """A call of `function` on a handle and `arguments`, which point into `owner`."""

        def on(stream: int, _keep_alive: object = owner) -> Command:
            if stream == self.stream.address:
                return lambda: check(function(self.handle, *arguments))
            handle = _capturing_handle(stream)
            return lambda: check(function(handle, *arguments))

        return LibraryLaunch(self.stream, on)


@functools.cache
def _capturing_handle(stream: int) -> c_void_p:
    """For the stream on which calls are captured, whose context is current.

    Some calls fork onto streams that a handle makes for itself, which must be of that context too.
    """
    check(library().cudnnCreate(byref(handle := c_void_p())))
    check(library().cudnnSetStream(handle, c_void_p(stream)))
    return handle


# An attribute's value: its type and contents, or descriptors, or integers.
Setting: TypeAlias = "tuple[Type, Any] | Descriptor | list[Descriptor] | list[int] | int | None"


class Descriptor:
    """A backend descriptor, which keeps alive those that it refers to."""

    def __init__(self, kind: Kind, settings: Mapping[Attr, Setting] | None = None) -> None:
        """With `settings`, it is also finalised. A setting of None is left out."""
        self.pointer = c_void_p()
        self._destroy = library().cudnnBackendDestroyDescriptor
        self._settings = settings
        check(library().cudnnBackendCreateDescriptor(kind, byref(self.pointer)))
        if settings is not None:
            for name, setting in settings.items():
                if setting is not None:
                    self._set(name, setting)
            check(library().cudnnBackendFinalize(self.pointer))

    def _set(self, name: Attr, setting: Setting) -> None:
        kind, content = setting if isinstance(setting, tuple) else (Type.INT64, setting)
        items = content if isinstance(content, list | bytes) else [content]
        if items and isinstance(items[0], Descriptor):
            kind, items = Type.BACKEND_DESCRIPTOR, [item.pointer for item in items]  # type: ignore[union-attr]
        array_type = _C_TYPES.get(kind, c_int) * len(items)
        array = array_type.from_buffer_copy(items) if kind == Type.CHAR else array_type(*items)
        check(
            library().cudnnBackendSetAttribute(self.pointer, name, kind, c_int64(len(items)), array)
        )

    def _get(self, name: Attr, kind: Type, array: Any) -> int:
        count, room = c_int64(), c_int64(len(array) if array else 0)
        check(
            library().cudnnBackendGetAttribute(self.pointer, name, kind, room, byref(count), array)
        )
        return count.value

    def count(self, name: Attr, kind: Type = Type.BACKEND_DESCRIPTOR) -> int:
        return self._get(name, kind, None)

    def values(self, name: Attr, kind: Type, most: int = 16) -> Any:
        array = (_C_TYPES.get(kind, c_int) * most)()
        return array[: self._get(name, kind, array)]

    def children(self, name: Attr, kind: Kind, most: int) -> list[Descriptor]:
        children = [Descriptor(kind) for _ in range(most)]
        pointers = (c_void_p * most)(*(child.pointer for child in children))
        return children[: self._get(name, Type.BACKEND_DESCRIPTOR, pointers)] if most else []

    def __del__(self) -> None:
        if self.pointer:
            self._destroy(self.pointer)


def data_type(dtype: DType) -> tuple[Type, int]:
    return Type.DATA_TYPE, DATA_TYPES[dtype]
