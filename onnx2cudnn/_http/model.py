"""One model as the server has it: its queue, its health, and how it describes itself."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from onnx2cudnn._api.session import Session
from onnx2cudnn._http.protocol import DATATYPES, Refusal
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn._ir.types import Array
from onnx2cudnn._serving.batcher import Batcher
from onnx2cudnn._serving.rows import NotBatchable
from onnx2cudnn._util.errors import DeviceError, InputError, UnsupportedError

_PLATFORM = "onnx_onnxv1"


class ServedModel:
    """It is ready once it has been given its session. Only the event loop calls `run`."""

    session: Session

    def __init__(self, name: str, max_batch: int, max_queued: int) -> None:
        self.name, self.max_batch, self.max_queued = name, max_batch, max_queued
        self.is_ready, self.is_live = False, True
        self.queued = 0
        self.batcher: Batcher | None = None
        self._alone = ThreadPoolExecutor(1, "onnx2cudnn unbatched")

    def start(self, session: Session, batcher: Batcher | None) -> None:
        self.session, self.batcher, self.is_ready = session, batcher, True

    def check_ready(self) -> None:
        if not (self.is_ready and self.is_live):
            why = "is being prepared" if self.is_live else "has lost its GPU; restart the server"
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"model {self.name!r} {why}")

    async def run(self, inputs: dict[str, Array]) -> Mapping[str, Array]:
        if self.queued >= self.max_queued:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the model's queue is full; try again")
        self.queued += 1
        try:
            if self.batcher and self._has_rows(inputs):
                with suppress(NotBatchable):  # which a request of new sizes can show
                    return await self.batcher.run_async(inputs)
            return await asyncio.wrap_future(self._alone.submit(self.session.run, inputs))
        except DeviceError:
            await asyncio.to_thread(self.check_device)
            raise
        finally:
            self.queued -= 1

    def check_device(self) -> None:
        """After an error that has spoilt CUDA's context, even waiting for it fails."""
        try:
            self.session.synchronize()
        except DeviceError:
            self.is_live = False

    def _has_rows(self, inputs: Mapping[str, Array]) -> bool:
        counts = {x.shape[:1] for x in inputs.values()}
        is_usual = inputs.keys() == {x.name for x in self.session.inputs}
        return is_usual and len(counts) == 1 and not counts <= {(), (0,)}

    def metadata(self) -> dict[str, Any]:
        def described(info: TensorInfo) -> dict[str, Any]:
            return {"name": info.name, "datatype": _datatype(info), "shape": _dims(info)}

        inputs, outputs = (
            [*map(described, x)] for x in (self.session.inputs, self.session.outputs)
        )
        about = {"name": self.name, "versions": ["1"], "platform": _PLATFORM}
        return about | {"inputs": inputs, "outputs": outputs}

    def config(self) -> dict[str, Any]:
        """As Triton has it, where a batched model's `dims` leave out the batch."""

        def described(info: TensorInfo) -> dict[str, Any]:
            dims = _dims(info)[1:] if self.batcher else _dims(info)
            return {"name": info.name, "data_type": f"TYPE_{_datatype(info)}", "dims": dims}

        inputs, outputs = (
            [*map(described, x)] for x in (self.session.inputs, self.session.outputs)
        )
        most = self.max_batch if self.batcher else 0
        about = {"name": self.name, "platform": _PLATFORM, "max_batch_size": most}
        return about | {"input": inputs, "output": outputs}

    def close(self) -> None:
        self._alone.shutdown()
        if self.batcher:
            self.batcher.close()
        if self.is_ready and self.is_live:
            self.session.close()


def check_servable(session: Session) -> None:
    for info in (*session.inputs, *session.outputs):
        is_known = info.dtype is None or info.dtype in DATATYPES
        if info.kind != "tensor" or info.optional or not is_known:
            what = "a sequence or an optional" if is_known else f"of type {info.dtype}"
            raise UnsupportedError(f"{info.name!r} is {what}, which KServe's protocol cannot carry")


def check_name(name: str) -> None:
    if name in ("", ".", "..") or "/" in name or not name.isprintable():
        raise InputError(f"{name!r} cannot name a model in a URL; give another")


def _datatype(info: TensorInfo) -> str:
    return "INVALID" if info.dtype is None else DATATYPES.get(info.dtype, "INVALID")


def _dims(info: TensorInfo) -> list[int]:
    sizes = (None,) if info.shape is None else info.shape
    return [size if isinstance(size, int) else -1 for size in sizes]
