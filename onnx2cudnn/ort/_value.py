"""`OrtValue`: a tensor in host or device memory, a sequence of them, or nothing."""

from __future__ import annotations

import ctypes
import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from onnx2cudnn._device import memory
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.borrowing import borrow, is_on_device
from onnx2cudnn._device.gpu import Gpu, Stream, open_gpu
from onnx2cudnn._importer.reading.files import element_type
from onnx2cudnn._ir.types import DTYPES, Array, DType, TensorType, packed_bits
from onnx2cudnn.ort._exceptions import InvalidArgument, translated

Tensor: TypeAlias = Array | DeviceArray
Content: TypeAlias = Tensor | list[Tensor] | None
Place: TypeAlias = Gpu | None  # None is the host


class OrtDeviceVendorId(enum.IntEnum):
    """PCI vendor IDs."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


@dataclass(frozen=True)
class OrtDevice:
    """Names the host or a GPU, which need not exist."""

    _is_gpu: bool
    _id: int
    _vendor_id: int

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """A negative `vendor_id` stands for the vendor that the name implies, if any."""
        implied = OrtDeviceVendorId.NVIDIA if ort_device_name == "cuda" else OrtDeviceVendorId.NONE
        return cls(_names_gpu(ort_device_name), device_id, implied if vendor_id < 0 else vendor_id)

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        """ONNX Runtime's number for the kind of device."""
        return 1 if self._is_gpu else 0

    def device_vendor_id(self) -> int:
        return int(self._vendor_id)

    def device_mem_type(self) -> int:
        """ONNX Runtime's number for a device's ordinary memory."""
        return 0


class OrtValue:
    """Made by the class methods, and by runs."""

    def __init__(self, content: Content) -> None:
        self._content = content

    @classmethod
    @translated()
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU, it shares the memory of a contiguous array."""
        array = np.asarray(numpy_obj, order="C")
        _dtype(array.dtype)
        return cls(moved(array, place(device_type, device_id, vendor_id)))

    @classmethod
    @translated()
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """The bits of `data`, read as another type of the same width."""
        dtype = _dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise InvalidArgument(f"{data.dtype} is not as wide as {dtype}, so cannot hold it")
        if dtype != data.dtype:
            _check_not_packed(dtype)
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    @translated()
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: None = None,
    ) -> OrtValue:
        if memory_info is not None:
            raise InvalidArgument("memory_info is not supported; give device_type and device_id")
        where = place(device_type, device_id, vendor_id)
        return cls(_allocate(tensor_type(element_type, shape), where))

    @classmethod
    @translated()
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Shares the memory of another library's contiguous tensor."""
        if not hasattr(data, "__dlpack__"):
            raise InvalidArgument("give the tensor itself, and not its DLPack capsule")
        if not is_on_device(data):
            if not (array := np.from_dlpack(data)).flags.c_contiguous:
                raise InvalidArgument("the tensor must be contiguous")
            return cls(array)
        stream = _stream(open_gpu(data.__dlpack_device__()[1]))
        with stream.gpu:
            tensor = borrow(data, stream)
            stream.synchronize()
        return cls(tensor)

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return self.has_value() and not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        if isinstance(self._content, list):
            return f"seq({type_name(self._content[0].dtype if self._content else None)})"
        return type_name(self._tensor.dtype)

    def element_type(self) -> int:
        return onnx.helper.np_dtype_to_tensor_dtype(self._tensor.dtype)

    def tensor_size_in_bytes(self) -> int:
        return type_of(self._tensor).nbytes

    def device_name(self) -> str:
        return "cpu" if place_of(self._tensor) is None else "cuda"

    def data_ptr(self) -> int:
        return _address(self._tensor)

    @translated()
    def numpy(self) -> Array:
        """On the CPU, the value's own memory. Otherwise a copy."""
        tensor = self._tensor
        return tensor.numpy() if isinstance(tensor, DeviceArray) else tensor

    @translated()
    def update_inplace(self, data: Array | OrtValue) -> None:
        overwrite(self._tensor, data._tensor if isinstance(data, OrtValue) else np.asarray(data))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    @property
    def _tensor(self) -> Tensor:
        if self._content is None or isinstance(self._content, list):
            raise InvalidArgument("this OrtValue holds no tensor; ask is_tensor() first")
        return self._content


def type_name(dtype: DType | None) -> str:
    code = 0 if dtype is None else onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"


def type_of(tensor: Tensor) -> TensorType:
    return TensorType(tensor.dtype, tensor.shape)


def tensor_type(element: Any, shape: Sequence[int]) -> TensorType:
    if min(sizes := tuple(map(int, shape)), default=0) < 0:
        raise InvalidArgument(f"the shape {sizes} has a negative size")
    return TensorType(_dtype(element), sizes)


def place(device_type: str, device_id: int, vendor_id: int = -1) -> Place:
    if not _names_gpu(device_type):
        return None
    if vendor_id > 0 and vendor_id != OrtDeviceVendorId.NVIDIA:
        raise InvalidArgument(f"vendor_id is {vendor_id:#x}; only NVIDIA's GPUs can hold a value")
    return open_gpu(device_id or 0)


def _names_gpu(device_type: str) -> bool:
    if device_type.lower() not in ("cpu", "cuda", "gpu"):
        raise InvalidArgument(f"device_type is {device_type!r}; choose from 'cpu', 'cuda'")
    return device_type.lower() != "cpu"


def place_of(tensor: Tensor) -> Place:
    return tensor._gpu if isinstance(tensor, DeviceArray) else None


def at_address(address: int, type: TensorType, where: Place) -> Tensor:
    """A view of memory that the caller keeps alive."""
    if not address and type.size:
        raise InvalidArgument("buffer_ptr is null")
    _check_not_packed(type.dtype)
    if where is not None:
        return DeviceArray(where, address, type, None)
    raw = (ctypes.c_char * type.nbytes).from_address(address)
    return np.frombuffer(memoryview(raw), type.dtype).reshape(type.shape)


def _check_not_packed(dtype: DType) -> None:
    """ONNX Runtime packs several such elements into a byte, and here each has its own."""
    if packed_bits(dtype) in (2, 4):
        raise InvalidArgument(
            f"packed memory cannot be read as {dtype}; give an array of ml_dtypes.{dtype}"
        )


def moved(content: Content, where: Place) -> Content:
    """`content` itself if it is there already, and otherwise a copy."""
    if isinstance(content, list):
        return [_moved(tensor, where) for tensor in content]
    return None if content is None else _moved(content, where)


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copies between any two places, and waits for the copy."""
    held, given = type_of(target), type_of(source)
    if (held.dtype, held.size) != (given.dtype, given.size):
        raise InvalidArgument(f"a buffer of {held} cannot hold {given}")
    if isinstance(target, np.ndarray):
        host = source.numpy() if isinstance(source, DeviceArray) else source
        target[...] = host.reshape(held.shape)
    elif held.size:
        source = source if isinstance(source, DeviceArray) else np.ascontiguousarray(source)
        stream = _stream(target._gpu)
        with stream.gpu:
            memory.copy(stream, _address(target), _address(source), held.nbytes)
            stream.synchronize()


def _moved(tensor: Tensor, where: Place) -> Tensor:
    if place_of(tensor) is where:
        return tensor
    if isinstance(tensor, DeviceArray) and where is None:
        return tensor.numpy()
    overwrite(copy := _allocate(type_of(tensor), where), tensor)
    return copy


def _allocate(type: TensorType, where: Place) -> Tensor:
    if where is None:
        return np.empty(type.shape, type.dtype)
    block = memory.DeviceMemory(where, type.nbytes)
    return DeviceArray(where, block.address, type, block)


def _dtype(element: Any) -> DType:
    """Takes NumPy's name for a type, or ONNX's number."""
    dtype = element_type(element) if isinstance(element, int) else np.dtype(element)
    if dtype not in DTYPES:
        raise InvalidArgument(f"a tensor cannot hold {dtype}; convert it to a native number type")
    return dtype


def _address(tensor: Tensor) -> int:
    return tensor._address if isinstance(tensor, DeviceArray) else int(tensor.ctypes.data)


@functools.cache
def _stream(gpu: Gpu) -> Stream:
    return Stream(gpu)
