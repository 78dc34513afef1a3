"""Moves arrays between pageable host memory and the device, through page-locked memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager

import numpy as np

from onnx2cudnn._device import memory
from onnx2cudnn._device.gpu import Event, Stream
from onnx2cudnn._device.memory import PinnedMemory
from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT
from onnx2cudnn._ir.types import UINT8, Array, TensorType, round_up
from onnx2cudnn._util.threads import COPYING, thread_pool

# A large array goes in chunks, so that the bus carries one while the host copies another.
_SMALLEST_CHUNK, _MOST_CHUNKS = 1 << 20, 24
# One core copies at a fraction of the bus's speed, but below this, waking others takes longer.
_BYTES_WORTH_THREADS = 5 << 20
_MOST_QUEUED = 64 << 20  # bytes, beyond which staging waits for the stream in place of growing


def chunks(array: Array, staged: Array) -> Iterator[tuple[int, Array, Array]]:
    """Matching parts of an array and its row-major twin, each with its offset in bytes."""
    bits = f"u{array.itemsize}"
    rows = (array.reshape(-1) if array.flags.c_contiguous else array.squeeze()).view(bits)
    twin = staged.view(bits).reshape(rows.shape)
    step = -(-len(rows) // min(max(array.nbytes // _SMALLEST_CHUNK, 1), _MOST_CHUNKS))
    for start in range(0, len(rows), step):
        yield start * twin.strides[0], rows[start : start + step], twin[start : start + step]


class Download:
    """A copy to the host that has been queued."""

    def __init__(self, arrival: Event, staged: Array) -> None:
        self._arrival, self._array = arrival, staged
        self.is_staged = True

    def result(self) -> Array:
        if self.is_staged:
            self._arrival.synchronize()
            self._array, self.is_staged = self._array.copy(), False
        return self._array


class Staging:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._memory: PinnedMemory | None = None
        self._threads = thread_pool(COPYING)
        self._used = 0  # bytes, by copies that may not have finished
        self._downloads: list[Download] = []  # whose bytes may lie in `_memory`

    def drain(self) -> None:
        """Waits for the stream."""
        self._stream.synchronize()
        while self._downloads:
            self._downloads.pop().result()
        self._used = 0

    def upload(self, address: int, array: Array) -> None:
        """Queues a copy. The array has been read when this returns."""
        ((staged, view),) = self._reserve([TensorType(array.dtype, array.shape)])
        if array.nbytes < 2 * _SMALLEST_CHUNK:
            view[...] = array
            memory.copy(self._stream, address, staged, array.nbytes)
            return
        parts = list(chunks(array, view))
        if array.nbytes < _BYTES_WORTH_THREADS:
            for offset, part, twin in parts:
                twin[...] = part
                memory.copy(self._stream, address + offset, staged + offset, twin.nbytes)
            return
        with _finishing() as copies:
            copies.extend(self._threads.submit(np.copyto, twin, part) for _, part, twin in parts)
            for copy, (offset, _, twin) in zip(copies, parts, strict=True):
                copy.result()
                memory.copy(self._stream, address + offset, staged + offset, twin.nbytes)

    def upload_adjacent(self, transfers: Sequence[tuple[int, Array]]) -> None:
        """Queues one copy for small arrays, and for whatever lies between their addresses."""
        start = min([address for address, _ in transfers])
        nbytes = max([address + array.nbytes for address, array in transfers]) - start
        ((staged, block),) = self._reserve([TensorType(UINT8, (nbytes,))])
        for address, array in transfers:
            np.ndarray(array.shape, array.dtype, block, address - start)[...] = array
        memory.copy(self._stream, start, staged, nbytes)

    def download(self, transfers: Sequence[tuple[int, Array]]) -> None:
        """Fills each array from its device address, and waits for the stream."""
        slots = self._reserve([TensorType(array.dtype, array.shape) for _, array in transfers])
        small, large = [], []
        for (address, array), (staged, view) in zip(transfers, slots, strict=True):
            if array.nbytes < 2 * _SMALLEST_CHUNK:
                memory.copy(self._stream, staged, address, array.nbytes)
                small.append((array, view))
                continue
            for offset, part, twin in chunks(array, view):
                memory.copy(self._stream, staged + offset, address + offset, twin.nbytes)
                large.append((self._stream.mark(), part, twin))
        if large:
            self._copy_on_arrival(large)
        self.drain()
        for array, view in small:
            array[...] = view

    def download_later(self, address: int, type: TensorType) -> Download:
        ((staged, view),) = self._reserve([type])
        memory.copy(self._stream, staged, address, type.nbytes)
        self._downloads = [x for x in self._downloads if x.is_staged]
        self._downloads.append(download := Download(self._stream.mark(), view))
        return download

    def _copy_on_arrival(self, parts: Sequence[tuple[Event, Array, Array]]) -> None:
        if sum(part.nbytes for _, part, _ in parts) < _BYTES_WORTH_THREADS:
            for arrived, part, twin in parts:
                arrived.synchronize()
                part[...] = twin
            return
        with _finishing() as copies:
            for arrived, part, twin in parts:
                arrived.synchronize()
                copies.append(self._threads.submit(np.copyto, part, twin))
            for copy in copies:
                copy.result()

    def expect(self, nbytes: int) -> None:
        """Pins memory for a run's transfers ahead of it, since that takes milliseconds."""
        self._reserve([TensorType(UINT8, (min(nbytes, _MOST_QUEUED),))])
        self.drain()

    def _reserve(self, types: Sequence[TensorType]) -> list[tuple[int, Array]]:
        """An address and a view for each type, valid until the next call."""
        offsets = [0, *itertools.accumulate(round_up(t.nbytes, BUFFER_ALIGNMENT) for t in types)]
        needed = self._used + offsets[-1]
        if self._memory is None or needed > self._memory.nbytes:
            # Runs that overlap never drain it, and would fill any size.
            wanted = 0 if self._downloads else min(needed, _MOST_QUEUED)
            self.drain()
            if not self._memory or self._memory.nbytes < max(offsets[-1], wanted):
                self._memory = None
                self._memory = PinnedMemory(self._stream.gpu, max(needed * 5 // 4, 1 << 20))
        start, pinned = self._used, self._memory
        self._used += offsets[-1]
        return [
            (pinned.address + start + at, pinned.view(t, start + at))
            for t, at in zip(types, offsets, strict=False)
        ]

    def close(self) -> None:
        self._threads.shutdown()
        if self._memory:
            self._memory.close()


@contextmanager
def _finishing() -> Iterator[list[Future[None]]]:
    """Waits for the copying threads on any exit, so that none outlives its memory."""
    copies: list[Future[None]] = []
    try:
        yield copies
    except BaseException:
        wait(copies)
        raise
