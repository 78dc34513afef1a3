"""One replica of a deployment: it hands the requests that Ray Serve brings to a `Batcher`."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message

from onnx2cudnn._api.session import Session
from onnx2cudnn._http.app import Endpoints
from onnx2cudnn._http.bodies import Bodies
from onnx2cudnn._http.model import ServedModel
from onnx2cudnn._importer.reading.files import ModelSource
from onnx2cudnn._serving.batcher import Batcher
from onnx2cudnn.ray._bodies import format_of
from onnx2cudnn.ray._opening import open_session

_BODY_SECONDS = 30


class Replica:
    def __init__(
        self,
        model: Session | ModelSource,
        options: Mapping[str, Any],
        batching: Mapping[str, Any],
        max_request_bytes: int,
        name: str = "model",
    ) -> None:
        session = open_session(model, options)
        self._batcher = Batcher(session, **batching)
        # Ray Serve bounds the queue itself.
        self._model = ServedModel(name, batching.get("max_batch", 64), max_queued=sys.maxsize)
        self._model.start(session, self._batcher)
        self._bodies = Bodies(max_request_bytes, _BODY_SECONDS)
        endpoints = Endpoints([self._model], self._bodies)
        by_name = Route("/{path:path}", endpoints.guarded(self._answer), methods=["POST"])
        self._app = endpoints.app([by_name])

    async def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """For a deployment handle: `handle.run.remote(inputs)`."""
        return await self._batcher.run_async(inputs)

    async def check_health(self) -> None:
        """Ray Serve replaces a replica for which this raises."""
        await asyncio.to_thread(self._model.check_device)
        self._model.check_ready()

    async def __call__(self, request: Request) -> Response:
        messages: list[Message] = []

        async def send(message: Message) -> None:
            messages.append(message)

        await self._app(request.scope, request.receive, send)
        start, *parts = messages
        response = Response(b"".join(part["body"] for part in parts), start["status"])
        response.raw_headers = start["headers"]
        return response

    async def _answer(self, request: Request) -> Response:
        """For inputs by name, as JSON or .npz."""
        async with self._bodies.of(request) as body:
            format = format_of(body)
            inputs = await asyncio.to_thread(format.decode, body, self._bodies.most_bytes)
            content = await asyncio.to_thread(format.encode, await self.run(inputs))
        return Response(content, media_type=format.media_type)
