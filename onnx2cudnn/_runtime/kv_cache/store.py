"""The device memory of one state's KV caches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.types import UINT8, Array, DType, Shape, TensorType
from onnx2cudnn._program.launch import WHOLE, Span
from onnx2cudnn._runtime.binding import Bindings, unbind
from onnx2cudnn._runtime.devices.base import Device, Memory, Tensor


@dataclass(eq=False)
class KVCacheEntry:
    """One KV cache between runs. It lies in its state's store, unless it is still in `content`.

    A run that replaces a cache leaves the store alone, so that its failure loses nothing.
    """

    type: CacheType
    content: Tensor | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape


class Rows(NamedTuple):
    """A copy on the host of some caches' rows from `first` on, as `[row, sample, byte]`."""

    first: int
    caches: Mapping[str, Array]


class KVCacheStore:
    """A block for each KV cache, by its input's name, and the programs that are bound to those.

    A block starts as zeros, since cuDNN's attention reads past a cache's end with weights of zero.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: dict[str, Memory] = {}
        self.bindings: Bindings = WeakKeyDictionary()

    def address(self, name: str, nbytes: int) -> int:
        """That of a cache's block, of at least `nbytes`. Growing keeps its content."""
        device, old = self._device, self._blocks.get(name)
        if old and old.nbytes >= nbytes:
            return old.address
        new = device.reserve(nbytes)
        device.clear(_whole(new))
        if old:
            self._write(new, self._copy_of(old, old.nbytes))
            self.unbind()
        self._blocks[name] = new
        if old:
            old.close()
        return new.address

    def take_in(self, name: str, entry: KVCacheEntry) -> None:
        """Moves an entry's content into its block, if it is not there yet."""
        if entry.content is not None:
            self._device.clear(_whole(self._blocks[name]))
            self._write(self._blocks[name], entry.content)
            entry.content = None

    def take_out(self, name: str, entry: KVCacheEntry) -> KVCacheEntry:
        """A copy that any store can take in."""
        if entry.content is not None:
            return KVCacheEntry(entry.type, entry.content)
        nbytes = entry.type.length * entry.type.row_bytes
        return KVCacheEntry(entry.type, self._copy_of(self._blocks[name], nbytes))

    def read_rows(self, types: Mapping[str, CacheType], first: int, until: int) -> Rows:
        """Downloads the rows from `first` up to `until`, as far as each cache reaches."""
        caches = {
            name: np.empty((count, type.shape[0], type.row_bytes // type.shape[0]), UINT8)
            for name, type in types.items()
            if (count := min(until, type.length) - first) > 0
        }
        self._device.read([(self._span(name, first, x), x) for name, x in caches.items()])
        return Rows(first, caches)

    def write_rows(self, rows: Rows) -> None:
        for name, x in rows.caches.items():
            self._device.write(self._span(name, rows.first, x), x)

    def truncate(self, rows: Rows, lengths: Sequence[int]) -> None:
        """Clears those of `rows` that lie past their sample's length."""
        for name, x in rows.caches.items():
            span = self._span(name, rows.first, x)
            is_kept = np.less.outer(rows.first + np.arange(len(x)), lengths)
            if is_kept.any():
                self._device.write(span, x * is_kept[..., None])
            else:
                self._device.clear(span)

    def clear_tail(self, name: str, type: CacheType) -> None:
        """Clears all that follows the cache in its block."""
        block, used = self._blocks[name], type.length * type.row_bytes
        if used < block.nbytes:
            self._device.clear(_part(block, used, block.nbytes - used))

    def _span(self, name: str, first: int, rows: Array) -> Span:
        return _part(self._blocks[name], first * rows[0].nbytes, rows.nbytes)

    def _copy_of(self, block: Memory, nbytes: int) -> Tensor:
        content = self._device.allocate(TensorType(UINT8, (nbytes,)))
        self._device.read([(_part(block, 0, nbytes), content)])
        return content

    def _write(self, block: Memory, content: Tensor) -> None:
        nbytes = TensorType(content.dtype, content.shape).nbytes
        self._device.write(_part(block, 0, nbytes), content)

    def unbind(self) -> None:
        unbind(self._device, self.bindings)

    def close(self) -> None:
        self.unbind()
        blocks, self._blocks = self._blocks, {}
        for block in blocks.values():
            block.close()


def _whole(block: Memory) -> Span:
    return _part(block, 0, block.nbytes)


def _part(block: Memory, offset: int, nbytes: int) -> Span:
    return Span(block.address + offset, block.address + offset, nbytes, WHOLE)
