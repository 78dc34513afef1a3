"""Device memory and page-locked host memory."""

from __future__ import annotations

import ctypes
from collections import deque

import numpy as np

from onnx2cudnn._device.budget import Budget
from onnx2cudnn._device.driver import OutOfMemory, check, cu
from onnx2cudnn._device.gpu import Event, Gpu, Resource, Stream
from onnx2cudnn._ir.types import Array, TensorType


class DeviceMemory(Resource):
    def __init__(self, gpu: Gpu, nbytes: int, budget: Budget | None = None) -> None:
        charge = budget.charge(nbytes) if budget else None
        with gpu:
            try:
                handle = check(cu.cuMemAlloc(min(max(nbytes, 1), 1 << 62)))
            except OutOfMemory:
                free = cu.cuMemGetInfo()[1]
                raise OutOfMemory(
                    f"out of device memory: {nbytes:,} bytes are needed, and {free:,} of "
                    f"{gpu.memory_bytes:,} are free; try a smaller batch, or precision fp16"
                ) from None
        super().__init__(gpu, handle, cu.cuMemFree)
        self.address, self.nbytes, self._charge = int(handle), nbytes, charge

    def close(self) -> None:
        if self.handle is not None:
            super().close()
            self._charge = None


class PinnedMemory(Resource):
    """Host memory that kernels and copy engines can reach. Its views end with it."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        with gpu:
            self.address: int = check(
                cu.cuMemHostAlloc(max(nbytes, 1), cu.CU_MEMHOSTALLOC_DEVICEMAP)
            )
        super().__init__(gpu, self.address, cu.cuMemFreeHost)
        self.nbytes = nbytes
        self._bytes = memoryview((ctypes.c_char * nbytes).from_address(self.address))

    def view(self, type: TensorType, offset: int = 0) -> Array:
        return np.ndarray(type.shape, type.dtype, self._bytes, offset)


def copy(stream: Stream, target: int, source: int, nbytes: int) -> None:
    """Queues a copy between any two addresses. Pageable host memory is read before this returns."""
    check(cu.cuMemcpyAsync(target, source, nbytes, stream.handle))


def fill(stream: Stream, address: int, byte: int, nbytes: int) -> None:
    check(cu.cuMemsetD8Async(address, byte, nbytes, stream.handle))


def upload(stream: Stream, array: Array, budget: Budget | None = None) -> DeviceMemory:
    array = np.ascontiguousarray(array)
    memory = DeviceMemory(stream.gpu, array.nbytes, budget)
    copy(stream, memory.address, array.ctypes.data, array.nbytes)
    return memory


def download(stream: Stream, address: int, type: TensorType) -> Array:
    array = np.empty(type.shape, type.dtype)
    if array.size:
        copy(stream, array.ctypes.data, address, array.nbytes)
    stream.synchronize()
    return array


class MemoryPool:
    """Recycles the blocks of one stream's results, since freeing one would stall the device.

    Another library may give a block back while it still has reads of it queued, on a stream that it
    never named or has destroyed. Such a block waits behind a fence: an event after every stream.
    """

    _SPARE_BYTES = 256 << 20  # for each size of block, both idle and behind fences

    def __init__(self, stream: Stream, budget: Budget) -> None:
        self._stream, self._budget = stream, budget
        self._idle: dict[int, list[DeviceMemory]] = {}
        # Were a loan its block's only owner, the cycle collector would finalise both at once,
        # and the block would come back freed.
        self._lent: set[DeviceMemory] = set()
        self._returned: list[DeviceMemory] = []
        self._fenced: deque[tuple[Event, list[DeviceMemory]]] = deque()

    def take(self, nbytes: int) -> Loan:
        size = 1 << max(nbytes - 1, 511).bit_length()
        idle = self._idle.setdefault(size, [])
        if self._fenced and not idle:
            self._reclaim(most_fences=min(max(self._SPARE_BYTES // size, 2), 256))
        try:
            memory = idle.pop() if idle else self._new(size)
        except OutOfMemory:
            self.clear()
            memory = self._new(nbytes)
        loan = Loan(memory, self)
        self._lent.add(memory)
        return loan

    def _new(self, nbytes: int) -> DeviceMemory:
        return DeviceMemory(self._stream.gpu, nbytes, self._budget)

    def give_back(self, memory: DeviceMemory, exported: bool) -> None:
        """Returns a block to the pool. Any thread may call this, at any time."""
        self._lent.discard(memory)
        if (idle := self._idle.get(memory.nbytes)) is None:
            return
        if exported:
            self._returned.append(memory)
        elif len(idle) < max(self._SPARE_BYTES // memory.nbytes, 16):
            idle.append(memory)

    def fence(self) -> None:
        if count := len(self._returned):
            event = self._stream.gpu.mark()
            self._fenced.append((event, [self._returned.pop(0) for _ in range(count)]))

    def _reclaim(self, most_fences: int) -> None:
        fenced = self._fenced
        while fenced and (fenced[0][0].has_passed() or len(fenced) > most_fences):
            event, blocks = fenced.popleft()
            event.hold_back(self._stream.handle)
            for memory in blocks:
                self.give_back(memory, exported=False)

    def clear(self) -> None:
        self._idle, self._returned, self._fenced = {}, [], deque()


class Loan:
    __slots__ = ("_memory", "_pool", "address", "exported")

    def __init__(self, memory: DeviceMemory, pool: MemoryPool) -> None:
        self._memory, self._pool, self.address, self.exported = memory, pool, memory.address, False

    def __del__(self) -> None:
        self._pool.give_back(self._memory, self.exported)
