"""The undo log of a state's runs, which write into its KV caches in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._runtime.kv_cache.store import KVCacheEntry, KVCacheStore, Rows
from onnx2cudnn._runtime.kv_cache.writes import CacheWrite
from onnx2cudnn._util.errors import InputError

# For caches that are written together, how many rows each sample fills.
Lengths: TypeAlias = dict[frozenset[str], list[int]]


class Journal:
    """What has been written since the last commit, into the KV caches among `carried`.

    A cache is all zeros past each sample's length, since attention reads such rows with a weight of
    zero, and NaN would get through. So a write at that length is undone by clearing it, and only a
    rewind has rows to save. Caches that `lengths` leaves out are taken to be full.
    """

    def __init__(self, store: KVCacheStore, carried: Mapping[str, Any], lengths: Lengths) -> None:
        self._store, self._carried, self.lengths = store, carried, lengths
        self._entries: list[tuple[CacheWrite, Rows | None]] | None = None

    def record(self, writes: Sequence[CacheWrite]) -> None:
        """Logs the writes of the program that is about to run, and clears any tokens they drop."""
        if self._entries is None:
            self._entries = []
        for write in writes:
            if write.starts == self.lengths.get(write.names):
                self._entries.append((write, None))
                continue
            saved = self._read(write, until=max(self._checked_lengths(write) + write.ends))
            self._entries.append((write, saved))
            self._store.truncate(saved, write.starts)

    def new_lengths(self) -> Lengths:
        return {write.names: write.ends for write, _ in self._entries or ()}

    def roll_back(self) -> None:
        """Undoes the writes. It can be interrupted, and called again."""
        if self._entries is None:
            return
        for write, saved in reversed(self._entries):
            if saved:
                self._store.write_rows(saved)
            else:
                self._store.truncate(self._read(write, until=max(write.ends)), write.starts)
        for name, x in self._carried.items():
            if isinstance(x, KVCacheEntry) and x.content is None:
                self._store.clear_tail(name, x.type)
        self._entries = None

    def _checked_lengths(self, write: CacheWrite) -> list[int]:
        types = self._types(write)
        full = [max(type.length for type in types.values())] * len(write.starts)
        lengths = self.lengths.get(write.names, full)
        for sample, (start, length) in enumerate(zip(write.starts, lengths, strict=True)):
            if start > length:
                raise InputError(
                    f"the mask or lengths count {start} earlier tokens for sample {sample}, "
                    f"and {min(types)!r} holds {length}"
                )
        return lengths

    def _types(self, write: CacheWrite) -> dict[str, CacheType]:
        return {name: self._carried[name].type for name in write.names}

    def _read(self, write: CacheWrite, until: int) -> Rows:
        return self._store.read_rows(self._types(write), min(write.starts), until)
