"""Runs batches, and answers their requests."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from onnx2cudnn._api.internals import context_of, run_to_host
from onnx2cudnn._api.session import Session
from onnx2cudnn._ir.types import Array
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._serving.buffers import HostBuffers, Uploader
from onnx2cudnn._serving.queue import Batch, BatchQueue, Request
from onnx2cudnn._serving.rows import Arrays, check_rows

Answer: TypeAlias = dict[str, Array] | Exception

_QUICKLY_COPIED_BYTES = 1 << 16


def _copied(x: Array) -> Array:
    """NumPy's copy gives up the GIL, and getting that back from busy callers takes far longer."""
    if x.nbytes > _QUICKLY_COPIED_BYTES:
        return x.copy()
    return np.ndarray(x.shape, x.dtype, bytearray(x.tobytes()))


class Worker:
    def __init__(self, session: Session, queue: BatchQueue, buffers: HostBuffers) -> None:
        self._session, self._queue = session, queue
        device = context_of(session).device
        self._uploader = Uploader(device, buffers) if isinstance(device, CudaDevice) else None

    def serve(self) -> None:
        while batch := self._queue.take():
            self._answer(batch)
            del batch  # its memory would stay for as long as no other comes

    def _answer(self, batch: Batch) -> None:
        wanted = [each.future.set_running_or_notify_cancel() for each in batch.requests]
        answers = zip(batch.requests, self._answers(batch, batch.requests), strict=True)
        self._queue.release(batch)  # first, so that whoever has an answer finds it in the counts
        for (_, future), answer in itertools.compress(answers, wanted):
            if isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(answer)

    def _answers(self, batch: Batch, requests: Sequence[Request]) -> list[Answer]:
        """A batch that fails is halved, until the requests at fault stand alone."""
        first, end = requests[0].rows.start, requests[-1].rows.stop
        try:
            outputs = self._run({name: x[first:end] for name, x in batch.arrays.items()})
            if len(requests) == 1:
                return [dict(outputs)]
            check_rows(outputs, end - first)
            parts = (slice(rows.start - first, rows.stop - first) for rows, _ in requests)
            return [{name: _copied(y[part]) for name, y in outputs.items()} for part in parts]
        except Exception as error:
            if self._uploader:
                self._uploader.free_memory()
            if len(requests) == 1:
                return [error]
        half = len(requests) // 2
        return self._answers(batch, requests[:half]) + self._answers(batch, requests[half:])

    def _run(self, arrays: Arrays) -> Arrays:
        return run_to_host(
            self._session, self._uploader.upload(arrays) if self._uploader else arrays
        )
