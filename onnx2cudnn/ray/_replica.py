"""One replica of a deployment: it hands the requests that Ray Serve brings to a `Batcher`."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from onnx2cudnn._api.session import Session
from onnx2cudnn._importer.reading.files import ModelSource
from onnx2cudnn._serving.batcher import Batcher
from onnx2cudnn._util.errors import Error, InputError, ModelError, UnsupportedError
from onnx2cudnn.ray._bodies import TooLarge, check_size, format_of
from onnx2cudnn.ray._opening import open_session


class Replica:
    def __init__(
        self,
        model: Session | ModelSource,
        options: Mapping[str, Any],
        batching: Mapping[str, Any],
        max_request_bytes: int,
    ) -> None:
        session = open_session(model, options)
        self._batcher = Batcher(session, **batching)
        self._max_request_bytes = max_request_bytes

    async def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """For a deployment handle: `handle.run.remote(inputs)`."""
        return await self._batcher.run_async(inputs)

    async def __call__(self, request: Request) -> Response:
        if request.method != "POST":
            advice = {"error": "send the model's inputs in a POST"}
            return JSONResponse(advice, HTTPStatus.METHOD_NOT_ALLOWED, {"Allow": "POST"})
        try:
            body = await self._body_of(request)
            format = format_of(body)
            outputs = await self.run(format.decode(body, self._max_request_bytes))
        except Error as error:
            return JSONResponse({"error": str(error)}, _status_for(error))
        return Response(format.encode(outputs), media_type=format.media_type)

    async def _body_of(self, request: Request) -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            check_size(len(body), self._max_request_bytes)
        return bytes(body)


def _status_for(error: Error) -> HTTPStatus:
    if isinstance(error, TooLarge):
        return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    # The model has opened, so a rule that it now breaks is broken by these inputs.
    if isinstance(error, InputError | ModelError | UnsupportedError):
        return HTTPStatus.BAD_REQUEST
    return HTTPStatus.INTERNAL_SERVER_ERROR
