"""Runs batches, and answers their requests."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeAlias

from onnx2cudnn._api.inputs import with_maps
from onnx2cudnn._api.internals import context_of, run_to_host
from onnx2cudnn._api.session import Session
from onnx2cudnn._ir.types import Array
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._serving.batches import Batch, Request, answers_to
from onnx2cudnn._serving.buffers import HostBuffers, Uploader
from onnx2cudnn._serving.queue import BatchQueue
from onnx2cudnn._serving.rows import Arrays

Answer: TypeAlias = dict[str, Array] | Exception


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
        for (future, _, _, _), answer in itertools.compress(answers, wanted):
            if isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(with_maps(self._session._model, answer))

    def _answers(self, batch: Batch, requests: Sequence[Request]) -> list[Answer]:
        """A batch that fails is halved, until the requests at fault stand alone."""
        try:
            return [*answers_to(requests, self._run(batch.inputs_of(requests)))]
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
