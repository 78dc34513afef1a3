"""Tensors in device memory, and their exchange with other libraries through DLPack."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from onnx2cudnn._device.driver import check, cu
from onnx2cudnn._device.gpu import Gpu, Stream
from onnx2cudnn._errors import InputError
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import (
    UINT8,
    Array,
    DType,
    Shape,
    TensorType,
)

_DLPACK_CUDA = 2


class DeviceArray:
    """A row-major tensor on a GPU. `torch.from_dlpack` and its kin take it with no copy."""

    __module__ = "onnx2cudnn"
    __slots__ = ("_address", "_gpu", "_owner", "_type")

    def __init__(self, gpu: Gpu, address: int, type: TensorType, owner: object) -> None:
        self._gpu, self._address, self._type, self._owner = gpu, address, type, owner

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def shape(self) -> Shape:
        return self._type.shape

    def numpy(self) -> Array:
        """A copy in host memory."""
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with self._gpu:
                check(cu.cuMemcpyDtoH(array.ctypes.data, self._address, array.nbytes))
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._gpu.ordinal

    def __dlpack__(self, *, stream: object = None, **options: Any) -> Any:
        from cuda.core import Buffer
        from cuda.core.utils import StridedMemoryView

        with self._gpu:
            buffer = Buffer.from_handle(self._address, self._type.nbytes, owner=self)
            view = StridedMemoryView.from_buffer(buffer, self.shape, dtype=self.dtype)
            return view.__dlpack__(**options)

    def __repr__(self) -> str:
        return f"DeviceArray({self._type}, cuda:{self._gpu.ordinal})"


def is_on_device(tensor: Any) -> bool:
    where = getattr(tensor, "__dlpack_device__", None)
    return where is not None and where()[0] == _DLPACK_CUDA


def borrow(tensor: Any, stream: Stream) -> DeviceArray:
    """Views another library's tensor, once `stream` has been made to wait for it."""
    gpu = stream.gpu
    if type(tensor) is DeviceArray:
        ordinal, array = tensor._gpu.ordinal, tensor
    else:
        view = _view_type().from_dlpack(tensor, stream.address)
        tensor_type = TensorType(view.dtype, view.shape)
        ordinal, array = view.device_id, DeviceArray(gpu, view.ptr, tensor_type, view)
        if view.strides and tensor_type.size and not _is_row_major(view.shape, view.strides):
            raise InputError("a tensor on the GPU must be contiguous")
    if ordinal != gpu.ordinal:
        raise InputError(f"it is on cuda:{ordinal}, and the session on cuda:{gpu.ordinal}")
    return array


@functools.cache
def _view_type() -> Any:
    from cuda.core.utils import StridedMemoryView  # slow to import, and NumPy inputs do without it

    return StridedMemoryView


@functools.lru_cache(256)
def _is_row_major(shape: Shape, strides: Shape) -> bool:
    dense = Layout.dense(UINT8, shape).strides
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))
