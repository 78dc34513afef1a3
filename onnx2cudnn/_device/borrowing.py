"""Views other libraries' device tensors and streams."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from onnx2cudnn._device import dlpack
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import DTYPES, UINT8, Shape, TensorType
from onnx2cudnn._util.errors import InputError

_BY_NAME = {dtype.name: dtype for dtype in DTYPES}


def is_on_device(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray):  # it may view managed memory, and is still read on the host
        return False
    where = getattr(tensor, "__dlpack_device__", None)
    return where is not None and where()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)


def stream_handle(stream: Any) -> int:
    """The driver's handle of a PyTorch, CuPy or cuda.core stream."""
    handle: object
    if type(stream) is int:
        handle = stream
    elif hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "ptr", None)
    # 0, 1 and 2 name the default streams. Any other handle is an address.
    if type(handle) is not int or not (0 <= handle <= 2 or 1 << 16 <= handle < 1 << 64):
        raise InputError(
            f"stream is {stream!r}; give a PyTorch, CuPy or cuda.core stream, or its handle"
        )
    return handle


class Borrower:
    """Makes `stream` wait for each tensor that it views, and keeps the tensor until `release`."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._gpu = stream, stream.gpu
        self._followed: int | None = None
        self._kept: list[DeviceArray] = []

    def follow(self, handle: int) -> None:
        if handle != self._followed:
            self._stream.follow(handle)
            self._followed = handle

    def release(self) -> list[DeviceArray]:
        kept, self._kept, self._followed = self._kept, [], None
        return kept

    def view(self, tensor: Any, writable: bool = False) -> tuple[DeviceArray, Shape | None] | None:
        """The tensor, with its strides unless it is row-major. None if it is not on a GPU."""
        strides, torch = None, sys.modules.get("torch")
        from_torch = isinstance(tensor, getattr(torch, "Tensor", ()))
        if type(tensor) is DeviceArray:
            self._check_ordinal(tensor._gpu.ordinal)
            array = tensor
            if tensor._ready:
                tensor._ready.hold_back(self._stream.handle)
        elif from_torch:
            if not tensor.is_cuda:
                return None
            array, strides = self._from_torch(torch, tensor, writable)
        elif is_on_device(tensor):
            array, strides = self._from_dlpack(tensor, writable)
        else:
            return None
        self._kept.append(array)
        return array, strides

    def _from_torch(self, torch: Any, x: Any, writable: bool) -> tuple[DeviceArray, Shape | None]:
        """Asks the tensor itself, as PyTorch's `__dlpack__` takes longer than a small model."""
        self._check_ordinal(ordinal := x.get_device())
        if x.layout is not torch.strided or x.is_nested or x.is_neg():
            raise InputError("it is sparse, nested or lazily negated; make it a plain tensor")
        if writable and x.requires_grad:
            raise InputError("it requires a gradient; detach it")
        array = DeviceArray(self._gpu, x.data_ptr(), _torch_type(x.dtype, x.shape), x)
        if not array._address and array._type.size:
            raise InputError("it has no memory of its own; make it a plain tensor")
        self.follow(torch._C._cuda_getCurrentRawStream(ordinal))
        return array, None if x.is_contiguous() else x.stride()

    def _from_dlpack(self, x: Any, writable: bool) -> tuple[DeviceArray, Shape | None]:
        kind, ordinal = x.__dlpack_device__()
        if kind != dlpack.CUDA_MANAGED:  # which any GPU can reach
            self._check_ordinal(ordinal)
        try:
            address, tensor_type, strides, read_only, capsule = dlpack.take(x, self._stream.address)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"it cannot be shared through DLPack: {error}") from None
        # JAX's arrays are immutable, though its capsules do not say so.
        if writable and (read_only or type(x).__module__.startswith(("jax.", "jaxlib."))):
            raise InputError("it is read-only")
        row_major = not strides or not tensor_type.size or _is_row_major(tensor_type.shape, strides)
        return DeviceArray(self._gpu, address, tensor_type, capsule), None if row_major else strides

    def _check_ordinal(self, ordinal: int) -> None:
        if ordinal != self._gpu.ordinal:
            raise InputError(
                f"it is on cuda:{ordinal}, and the session on cuda:{self._gpu.ordinal}"
            )


def borrow(tensor: Any, stream: Stream) -> DeviceArray:
    """Views a row-major tensor, once `stream` has been made to wait for it."""
    viewed = Borrower(stream).view(tensor)
    if viewed is None or viewed[1]:
        raise InputError("it must be a contiguous tensor on the GPU")
    return viewed[0]


@functools.lru_cache(256)
def _torch_type(dtype: Any, shape: Any) -> TensorType:
    name = str(dtype).removeprefix("torch.")
    if name not in _BY_NAME:
        raise InputError(f"its type, {name}, is not supported")
    return TensorType(_BY_NAME[name], tuple(shape))


@functools.lru_cache(256)
def _is_row_major(shape: Shape, strides: Shape) -> bool:
    dense = Layout.dense(UINT8, shape).strides
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))
