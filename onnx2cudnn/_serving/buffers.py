"""The memory that batches are gathered in, and their way to the GPU."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from onnx2cudnn._device import memory
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.driver import OutOfMemory
from onnx2cudnn._device.gpu import Gpu, Stream
from onnx2cudnn._device.memory import DeviceMemory, PinnedMemory
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._serving.rows import Arrays

_WORTH_PINNING = 1 << 20  # bytes
_MOST_IDLE = 16
MOST_BYTES = 512 << 20  # of all batches


class HostBuffers:
    """A pool of host buffers. Large ones are pinned, so that they upload with no other copy."""

    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self._idle: deque[PinnedMemory] = deque(maxlen=_MOST_IDLE)
        self._lent: dict[int, PinnedMemory] = {}  # by address

    def take(self, type: TensorType) -> Array:
        if not self._gpu or type.nbytes < _WORTH_PINNING:
            return np.empty(type.shape, type.dtype)
        if block := next((x for x in self._idle if x.nbytes / 2 < type.nbytes <= x.nbytes), None):
            self._idle.remove(block)
        else:
            self._make_room(type.nbytes)
            block = PinnedMemory(self._gpu, type.nbytes)
        self._lent[block.address] = block
        return block.view(type)

    def _make_room(self, nbytes: int) -> None:
        """Frees the blocks that have been idle longest."""
        held = sum(block.nbytes for block in (*self._idle, *self._lent.values()))
        while self._idle and held + nbytes > MOST_BYTES:
            held -= self._idle.pop().nbytes

    def give_back(self, array: Array) -> None:
        if block := self._lent.pop(array.ctypes.data, None):
            self._idle.appendleft(block)

    def is_pinned(self, array: Array) -> bool:
        return array.ctypes.data in self._lent

    def close(self) -> None:
        self._idle.clear()


class Uploader:
    """Copies a batch on a stream of its own, while the session computes the batch before."""

    def __init__(self, device: CudaDevice, buffers: HostBuffers) -> None:
        self._gpu, self._budget, self._buffers = device.gpu, device.budget, buffers
        self._stream = Stream(device.gpu)
        self._blocks: dict[str, DeviceMemory] = {}

    def upload(self, arrays: Arrays) -> dict[str, Any]:
        """The tensors hold until the next call. Small ones are left to the session."""
        moved: dict[str, Any] = dict(arrays)
        with self._gpu:
            for name, x in arrays.items():
                if self._buffers.is_pinned(x) and (block := self._block(name, x.nbytes)):
                    memory.copy(self._stream, block.address, x.ctypes.data, x.nbytes)
                    type = TensorType(x.dtype, x.shape)
                    moved[name] = DeviceArray(self._gpu, block.address, type, block)
            self._stream.synchronize()
        return moved

    def _block(self, name: str, nbytes: int) -> DeviceMemory | None:
        """None where memory is short, since the session can do without it."""
        if name not in self._blocks or self._blocks[name].nbytes < nbytes:
            self._blocks.pop(name, None)
            size = 1 << (nbytes - 1).bit_length()
            try:
                self._blocks[name] = DeviceMemory(self._gpu, size, self._budget)
            except OutOfMemory:
                return None
        return self._blocks[name]

    def free_memory(self) -> None:
        self._blocks.clear()
