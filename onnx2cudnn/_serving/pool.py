"""A batcher's threads, and the queue that they serve."""

from __future__ import annotations

import threading

from onnx2cudnn._api.internals import context_of
from onnx2cudnn._api.session import Session
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._serving.buffers import HostBuffers
from onnx2cudnn._serving.callbacks import Callbacks
from onnx2cudnn._serving.queue import BatchQueue
from onnx2cudnn._serving.worker import Worker

_WORKERS = 2  # one uploads or answers, while the other computes
# The collector may run on a thread that holds the session, which the workers are waiting for.
_SECONDS_TO_ABANDON = 1.0


class WorkerPool:
    def __init__(self, session: Session, max_wait_seconds: float, max_queued: int) -> None:
        device = context_of(session).device
        self._buffers = HostBuffers(device.gpu if isinstance(device, CudaDevice) else None)
        self.queue = BatchQueue(self._buffers, max_wait_seconds, max_queued)
        self.callbacks = Callbacks(max_queued)
        self._working = threading.Semaphore(_WORKERS - 1)  # the last to leave finds none left
        workers = [Worker(session, self.queue, self._buffers) for _ in range(_WORKERS)]
        self._workers = [
            threading.Thread(target=self._work, args=[x], name="onnx2cudnn batcher", daemon=True)
            for x in workers
        ]
        for thread in (*self._workers, self.callbacks):
            thread.start()

    def close(self, timeout: float | None = None) -> None:
        """Waits for the answers to what is queued, and for their callbacks unless it is one."""
        self.queue.close()
        current = threading.current_thread()
        for thread in () if current in self._workers else (*self._workers, self.callbacks):
            if thread is not current:
                thread.join(timeout)

    def abandon(self) -> None:
        """For a batcher that is dropped, or still open when the interpreter exits."""
        self.close(_SECONDS_TO_ABANDON if threading.main_thread().is_alive() else None)

    def _work(self, worker: Worker) -> None:
        worker.serve()
        if not self._working.acquire(blocking=False):
            self._buffers.close()
            self.callbacks.close()
