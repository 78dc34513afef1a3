"""The public way to serve many callers from one session."""

from __future__ import annotations

import asyncio
import math
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from onnx2cudnn._errors import InputError, ModelError
from onnx2cudnn._inputs import check_count
from onnx2cudnn._ir.types import Array
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._runtime.ranges import greatest
from onnx2cudnn._serving import rows
from onnx2cudnn._serving.buffers import HostBuffers
from onnx2cudnn._serving.independence import check_independence, made_up_row
from onnx2cudnn._serving.queue import BatchQueue
from onnx2cudnn._serving.worker import Worker
from onnx2cudnn._session import Session, context_of

_WORKERS = 2  # one uploads or answers, while the other computes


class Batcher:
    """Runs requests together, joined along their first axis, where their other sizes agree.

    It refuses a model whose rows are not independent. If only the first axis is open, it prepares
    the session for every batch up to `max_batch`.

    Args:
        session: It stays open when the batcher closes, and others may use it meanwhile.
        max_batch: The most rows in a batch. A request that has more runs alone.
        max_wait_ms: How long a request may wait for others.
        max_queued: The most requests that are unanswered. Beyond it, callers wait.
    """

    __module__ = "onnx2cudnn"

    def __init__(
        self,
        session: Session,
        max_batch: int = 64,
        max_wait_ms: float = 1.0,
        max_queued: int = 1024,
    ) -> None:
        if not isinstance(session, Session):
            raise InputError(f"a Batcher takes a Session, and this is a {type(session).__name__}")
        max_batch = check_count("max_batch", max_batch, "rows")
        max_queued = check_count("max_queued", max_queued, "requests")
        if not (isinstance(max_wait_ms, int | float) and 0 <= max_wait_ms < math.inf):
            raise InputError(f"max_wait_ms is {max_wait_ms!r}; give milliseconds, 0 or more")
        rows.check_declarations(session._model)
        self._session, self._checking, self._is_checked = session, threading.Lock(), False
        self._prepare(max_batch)
        try:
            self._check(made_up_row(session, greatest(next(iter(session._prepared), {}))))
        except rows.NotBatchable:
            raise
        except (InputError, ModelError):
            pass  # it takes no such inputs, so the first request is tried in their place

        device = context_of(session).device
        self._buffers = HostBuffers(device.gpu if isinstance(device, CudaDevice) else None)
        self._queue = BatchQueue(self._buffers, max_batch, max_wait_ms / 1e3, max_queued)
        workers = [Worker(session, self._queue, self._buffers) for _ in range(_WORKERS)]
        self._threads = [
            threading.Thread(target=worker.serve, name="onnx2cudnn batcher", daemon=True)
            for worker in workers
        ]
        for thread in self._threads:
            thread.start()
        self._finish = weakref.finalize(self, _finish, self._queue, self._threads)

    def submit(self, inputs: Mapping[str, Any]) -> Future[dict[str, Array]]:
        """Queues a copy of the inputs. Whatever is wrong with them is the future's exception."""
        future: Future[dict[str, Array]] = Future()
        self._put(inputs, future, block=True)
        return future

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Gives what `session.run` would."""
        return self.submit(inputs).result()

    async def run_async(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """As `run`. A full queue does not block the event loop."""
        future: Future[dict[str, Array]] = Future()
        if not (self._is_checked and self._put(inputs, future, block=False)):
            future = await asyncio.to_thread(self.submit, inputs)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Answers the requests that are queued, and takes no more."""
        self._finish.detach()
        _finish(self._queue, self._threads)
        self._buffers.close()

    def __enter__(self) -> Batcher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _put(self, inputs: Mapping[str, Any], future: Future[Any], block: bool) -> bool:
        try:
            arrays = rows.checked_request(self._session._model, inputs)
            if not self._is_checked:
                self._check({name: x[:1] for name, x in arrays.items()})
        except (InputError, ModelError) as error:
            future.set_exception(error)
            return True
        return self._queue.put(arrays, future, block)

    def _check(self, row: rows.Arrays) -> None:
        with self._checking:
            if not self._is_checked:
                check_independence(self._session, row)
                self._is_checked = True

    def _prepare(self, max_batch: int) -> None:
        shapes = {x.name: x.shape or (None, None) for x in self._session.inputs}
        if all(isinstance(size, int) for shape in shapes.values() for size in shape[1:]):
            ranges: Any = {name: ((1, max_batch), *shape[1:]) for name, shape in shapes.items()}
            try:
                self._session.prepare(ranges)
            except ModelError as error:
                raise rows.NotBatchable(f"it fails on {max_batch} rows: {error}") from None


def _finish(queue: BatchQueue, threads: list[threading.Thread]) -> None:
    queue.close()
    if threading.current_thread() not in threads:  # as it is in a future's callback
        for thread in threads:
            thread.join()
