"""The batches that are being filled, or wait for their turn."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._serving.buffers import MOST_BYTES, HostBuffers
from onnx2cudnn._serving.rows import Arrays, Form, bytes_in_row, count_rows
from onnx2cudnn._util.errors import Error

_LATENESS_SECONDS = 3e-4  # of a timer, and of the thread that it wakes
# So many keep every stage busy: one fills, one uploads and one computes.
_FEW_BATCHES = 3


def rows_that_fit(form: Form, max_batch: int) -> int:
    """The most rows in a batch, such that a few batches stay within the bound on memory."""
    return max(1, min(max_batch, MOST_BYTES // _FEW_BATCHES // max(bytes_in_row(form), 1)))


class Request(NamedTuple):
    rows: slice
    future: Future[dict[str, Array]]


class Batch:
    def __init__(self, form: Form, arrays: Arrays, capacity: int, due: float) -> None:
        self.form, self.arrays, self.capacity, self.due = form, arrays, capacity, due
        self.requests: list[Request] = []
        self.rows = 0
        self.writers = 0  # threads that are still copying a request in


class BatchQueue:
    """The dynamic batching queue. Each caller copies its request in, so copies run in parallel."""

    def __init__(self, buffers: HostBuffers, max_wait_seconds: float, max_queued: int) -> None:
        self._buffers, self._max_queued = buffers, max_queued
        self._patience = max(max_wait_seconds - _LATENESS_SECONDS, 0)
        self._lock = threading.RLock()  # the collector may call `close` on a thread that holds it
        self._has_room, self._has_work = (threading.Condition(self._lock) for _ in range(2))
        self._waiting: list[Batch] = []  # oldest first
        self._running: list[Batch] = []
        self._filling: dict[Form, Batch] = {}
        self._requests = self._bytes = 0  # waiting or running
        self._served = {"requests": 0, "rows": 0, "batches": 0}
        self._is_closed = False

    def put(
        self, arrays: Arrays, form: Form, most: int, future: Future[dict[str, Array]], block: bool
    ) -> bool:
        """Adds a request to a batch of up to `most` rows. False if it may not wait for room."""
        count = count_rows(arrays)
        with self._lock:
            while not (batch := self._with_room(form, arrays, count, most)):
                if not block:
                    return False
                self._has_room.wait()
            request = Request(slice(batch.rows, batch.rows + count), future)
            batch.requests.append(request)
            batch.rows += count
            batch.writers += 1
            self._requests += 1
            if batch.rows == batch.capacity:
                self._seal(batch)
        try:
            for name, x in arrays.items():
                batch.arrays[name][request.rows] = x
        finally:
            with self._lock:
                batch.writers -= 1
                if not batch.writers and self._is_due(batch):
                    self._has_work.notify_all()
        return True

    def _with_room(self, form: Form, arrays: Arrays, count: int, most: int) -> Batch | None:
        if self._is_closed:
            raise Error("the batcher is closed; open a new one")
        batch = self._filling.get(form) if most > 1 else None
        if self._requests == self._max_queued:
            return None
        if batch and batch.rows + count <= batch.capacity:
            return batch
        if batch:
            self._seal(batch)
        capacity = max(count, most)
        is_over = self._bytes + capacity * bytes_in_row(form) > MOST_BYTES
        if is_over and len(self._waiting) + len(self._running) >= _FEW_BATCHES:
            for unfilled in [*self._filling.values()]:  # so that the room they reserve comes back
                self._seal(unfilled)
            return None
        due = time.monotonic() + self._patience
        types = {name: TensorType(x.dtype, (capacity, *x.shape[1:])) for name, x in arrays.items()}
        stored = {name: self._buffers.take(type) for name, type in types.items()}
        batch = Batch(form, stored, capacity, due)
        if most > 1:
            self._filling[form] = batch
        self._waiting.append(batch)
        self._bytes += _bytes_of(batch)
        self._has_work.notify_all()  # so that the workers set their timers
        return batch

    def _seal(self, batch: Batch) -> None:
        if self._filling.get(batch.form) is batch:
            del self._filling[batch.form]
            self._has_work.notify_all()

    def _is_due(self, batch: Batch) -> bool:
        if self._is_closed or self._filling.get(batch.form) is not batch:
            return True
        return not self._is_held_back(batch) and batch.due <= time.monotonic()

    def _is_held_back(self, batch: Batch) -> bool:
        """It goes on filling while one of its form runs, which it would have to wait for anyway."""
        return any(other.form == batch.form for other in self._running)

    def take(self) -> Batch | None:
        """Waits for a batch that is full or due. None once it is closed and empty."""
        with self._lock:
            while self._waiting or not self._is_closed:
                for batch in filter(self._is_due, self._waiting):
                    self._seal(batch)
                    if not batch.writers:
                        self._waiting.remove(batch)
                        self._running.append(batch)
                        return batch
                timed = (x for x in self._filling.values() if not self._is_held_back(x))
                soonest = min((batch.due for batch in timed), default=None)
                self._has_work.wait(soonest and soonest - time.monotonic())
            self._has_work.notify_all()
        return None

    def release(self, batch: Batch) -> None:
        with self._lock:
            self._requests -= len(batch.requests)
            self._served["requests"] += len(batch.requests)
            self._served["rows"] += batch.rows
            self._served["batches"] += 1
            self._running.remove(batch)
            self._bytes -= _bytes_of(batch)
            for array in batch.arrays.values():
                self._buffers.give_back(array)
            self._has_room.notify_all()
            if self._waiting:
                self._has_work.notify_all()

    def stats(self) -> dict[str, int]:
        with self._lock:
            return self._served | {"queued": self._requests}

    def close(self) -> None:
        """What is queued still runs."""
        with self._lock:
            self._is_closed = True
            self._has_room.notify_all()
            self._has_work.notify_all()


def _bytes_of(batch: Batch) -> int:
    return sum(array.nbytes for array in batch.arrays.values())
