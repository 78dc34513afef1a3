"""Tensors in device memory, which other libraries take through DLPack."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx2cudnn._device import dlpack
from onnx2cudnn._device.driver import check, cu
from onnx2cudnn._device.gpu import Event, Gpu
from onnx2cudnn._device.memory import Loan
from onnx2cudnn._ir.types import Array, DType, Shape, TensorType

_LEGACY_STREAM, _NO_STREAM = 1, -1


class DeviceArray:
    """A row-major tensor on a GPU. `torch.from_dlpack` and its kin take it with no copy."""

    __module__ = "onnx2cudnn"
    __slots__ = ("_address", "_gpu", "_owner", "_ready", "_type")

    def __init__(self, gpu: Gpu, address: int, type: TensorType, owner: object) -> None:
        self._gpu, self._address, self._type, self._owner = gpu, address, type, owner
        self._ready: Event | None = None  # set by a run that did not wait for its work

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
                if self._ready:
                    self._ready.synchronize()
                check(cu.cuMemcpyDtoH(array.ctypes.data, self._address, array.nbytes))
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray shares its memory only; take it, then copy it")
        owner = self._owner
        while type(owner) is DeviceArray:
            owner = owner._owner
        if type(owner) is Loan:
            owner.exported = True
        if self._ready and stream != _NO_STREAM:
            with self._gpu:
                self._ready.hold_back(_LEGACY_STREAM if stream is None else stream)
        return dlpack.export(self._address, self._type, self.__dlpack_device__(), self, max_version)

    def __reduce__(self) -> Any:
        raise TypeError("a DeviceArray cannot be pickled or copied; use its numpy()")

    def __repr__(self) -> str:
        return f"DeviceArray({self._type}, cuda:{self._gpu.ordinal})"
