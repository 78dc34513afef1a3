"""The batches that are being filled, or wait for their turn."""

from __future__ import annotations

import threading
import time
from collections.abc import Hashable
from concurrent.futures import Future

from onnx2cudnn._ir.types import Array
from onnx2cudnn._serving.admission import FEW_BATCHES, Terms
from onnx2cudnn._serving.batches import (
    Batch,
    InPlaceBatch,
    JoinedBatch,
    Request,
    is_copied_in_place,
)
from onnx2cudnn._serving.buffers import MOST_BYTES, HostBuffers
from onnx2cudnn._serving.rows import Arrays
from onnx2cudnn._util.errors import Error

_LATENESS_SECONDS = 3e-4  # of a timer, and of the thread that it wakes


class BatchQueue:
    """The dynamic batching queue. Each caller copies its request in, so copies run in parallel."""

    def __init__(self, buffers: HostBuffers, max_wait_seconds: float, max_queued: int) -> None:
        self._buffers, self._max_queued = buffers, max_queued
        self._patience = max(max_wait_seconds - _LATENESS_SECONDS, 0)
        self._lock = threading.RLock()  # the collector may call `close` on a thread that holds it
        self._has_room, self._has_work = (threading.Condition(self._lock) for _ in range(2))
        self._waiting: list[Batch] = []  # oldest first
        self._running: list[Batch] = []
        self._filling: dict[Hashable, list[Batch]] = {}  # by kind: several, if lengths differ
        self._requests = self._bytes = 0  # waiting or running
        self._served = {"requests": 0, "rows": 0, "batches": 0}
        self._is_closed = False

    def put(
        self, arrays: Arrays, terms: Terms, future: Future[dict[str, Array]], block: bool
    ) -> bool:
        """Adds a copy of a request to a batch. False if it may not wait for room."""
        contents = () if is_copied_in_place(terms) else [arrays[x].tobytes() for x in terms.types]
        with self._lock:
            while not (batch := self._with_room(terms)):
                if not block:
                    return False
                self._has_room.wait()
            first, had = batch.rows, batch.nbytes
            batch.add(Request(future, terms, first, contents))
            self._requests += 1
            self._bytes += batch.nbytes - had
            if batch.rows >= batch.capacity:
                self._seal(batch)
            if not isinstance(batch, InPlaceBatch):
                return True
            batch.writers += 1
        try:
            for name, x in arrays.items():
                batch.arrays[name][first : first + terms.rows] = x
        finally:
            with self._lock:
                batch.writers -= 1
                if not batch.writers and self._is_due(batch):
                    self._has_work.notify_all()
        return True

    def _with_room(self, terms: Terms) -> Batch | None:
        if self._is_closed:
            raise Error("the batcher is closed; open a new one")
        if self._requests == self._max_queued:
            return None
        in_place, capacity = is_copied_in_place(terms), max(terms.rows, terms.most_rows)
        batch = self._best_fit(terms, in_place) if terms.most_rows > 1 else None
        if batch and batch.is_in_place:
            return batch
        is_over = (
            self._bytes + (capacity if in_place else terms.rows) * terms.row_bytes > MOST_BYTES
        )
        if is_over and len(self._waiting) + len(self._running) >= FEW_BATCHES:
            for unfilled in self._waiting:  # so that the room they reserve comes back
                self._seal(unfilled)
            return None
        return batch or self._opened(terms, capacity, in_place)

    def _best_fit(self, terms: Terms, in_place: bool) -> Batch | None:
        """The batch that it adds the least padding to. With none, those that are full can go."""
        filling, best, least = self._filling.get(terms.kind, ()), None, 0
        for batch in filling:
            waste = batch.waste_with(terms) if batch.is_in_place or not in_place else None
            if waste is not None and (best is None or waste < least):
                best, least = batch, waste
        for batch in () if best else [*filling]:
            if not terms.padding or batch.rows + terms.rows > batch.capacity:
                self._seal(batch)
        return best

    def _opened(self, terms: Terms, capacity: int, in_place: bool) -> Batch:
        opening = terms.kind, capacity, time.monotonic() + self._patience
        batch = InPlaceBatch(*opening, terms, self._buffers) if in_place else JoinedBatch(*opening)
        if terms.most_rows > 1:
            self._filling.setdefault(terms.kind, []).append(batch)
        self._waiting.append(batch)
        self._bytes += batch.nbytes
        self._has_work.notify_all()  # so that the workers set their timers
        return batch

    def _is_filling(self, batch: Batch) -> bool:
        return batch in self._filling.get(batch.kind, ())

    def _seal(self, batch: Batch) -> None:
        if self._is_filling(batch):
            self._filling[batch.kind].remove(batch)
            if not self._filling[batch.kind]:
                del self._filling[batch.kind]
            self._has_work.notify_all()

    def _is_due(self, batch: Batch) -> bool:
        if self._is_closed or not self._is_filling(batch):
            return True
        return not self._is_held_back(batch) and batch.due <= time.monotonic()

    def _is_held_back(self, batch: Batch) -> bool:
        """It goes on filling while an older one of its kind runs, which it must wait for anyway."""
        return any(other.kind == batch.kind and other.due <= batch.due for other in self._running)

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
                timed = (
                    x for x in self._waiting if self._is_filling(x) and not self._is_held_back(x)
                )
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
            self._bytes -= batch.nbytes
            batch.release()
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
