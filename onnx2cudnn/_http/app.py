"""The routes, as an ASGI application."""

from __future__ import annotations

import asyncio
import hmac
import json
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any, TypeAlias

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from onnx2cudnn import __version__
from onnx2cudnn._http import protocol
from onnx2cudnn._http.bodies import Bodies
from onnx2cudnn._http.metrics import Metrics
from onnx2cudnn._http.model import ServedModel
from onnx2cudnn._http.protocol import JSON_LENGTH, Refusal
from onnx2cudnn._util.errors import Error, InputError, ModelError, UnsupportedError

Handler: TypeAlias = Callable[[Request], Awaitable[Response]]

_API_KEY = "ONNX2CUDNN_API_KEY"
# Work on fewer bytes than these takes less time than handing it to a thread.
_LITTLE_JSON, _LITTLE_BINARY = 1 << 13, 1 << 20


def json_response(document: Any, status: int = HTTPStatus.OK) -> Response:
    """In ASCII, since a name may hold what UTF-8 cannot."""
    return Response(json.dumps(document), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = json_response({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    status = HTTPStatus.INTERNAL_SERVER_ERROR
    if isinstance(error, Refusal):
        status = error.status
    # The model has opened, so a rule that it now breaks is broken by these inputs.
    elif isinstance(error, InputError | ModelError | UnsupportedError):
        status = HTTPStatus.BAD_REQUEST
    return json_response(
        {"error": str(error) if isinstance(error, Error) else status.phrase}, status
    )


class Endpoints:
    def __init__(self, models: Sequence[ServedModel], bodies: Bodies) -> None:
        self._models, self._bodies = {model.name: model for model in models}, bodies
        self._metrics, self._key = Metrics(models), os.environ.get(_API_KEY)
        if self._key == "":
            raise InputError(f"{_API_KEY} is empty; give it a key, or unset it")

    def app(self, others: Sequence[Route] = ()) -> ASGIApp:
        """Inference skips the router and its middleware, which are slow for small requests."""
        routed, infer = self._routed(others), self.guarded(self._infer)
        names = {("POST", f"/v2/models/{name}/infer"): name for name in self._models}

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            name = names.get((scope.get("method", ""), scope.get("path", "")))
            if not name or scope.get("root_path"):
                return await routed(scope, receive, send)
            scope["path_params"] = {"model": name}
            try:
                response = await infer(Request(scope, receive))
            except HTTPException as error:
                response = error_response(error)
            except Exception as error:
                await error_response(error)(scope, receive, send)
                raise  # for the server's log
            await response(scope, receive, send)

        return app

    def _routed(self, others: Sequence[Route]) -> Starlette:
        model_routes = [
            route
            for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
            for route in (
                Route(f"{model}/infer", self.guarded(self._infer), methods=["POST"]),
                Route(f"{model}/ready", self._model_ready),
                Route(f"{model}/config", self.guarded(self._config)),
                Route(model, self.guarded(self._metadata)),
            )
        ]
        routes = [
            *model_routes,
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2", self.guarded(self._server)),
            Route("/metrics", self.guarded(self._scrape)),
            *others,
        ]

        async def on_error(_: Request, error: Exception) -> Response:
            return error_response(error)

        handlers = dict.fromkeys((Error, HTTPException, Exception), on_error)
        return Starlette(routes=routes, exception_handlers=handlers)

    def guarded(self, handler: Handler) -> Handler:
        if self._key is None:
            return handler
        key = os.fsencode(self._key)

        async def checked(request: Request) -> Response:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), key):
                return await handler(request)
            advice = "send the server's key as a bearer token"
            raise HTTPException(HTTPStatus.UNAUTHORIZED, advice, {"WWW-Authenticate": "Bearer"})

        return checked

    def _model(self, request: Request) -> ServedModel:
        name, version = request.path_params["model"], request.path_params.get("version", "1")
        if name not in self._models or version != "1":
            raise Refusal(
                HTTPStatus.NOT_FOUND, f"there is no model {name!r} of version {version!r}"
            )
        return self._models[name]

    async def _live(self, _: Request) -> Response:
        return _health({"live": all(model.is_live for model in self._models.values())})

    async def _ready(self, _: Request) -> Response:
        return _health({"ready": all(x.is_ready and x.is_live for x in self._models.values())})

    async def _model_ready(self, request: Request) -> Response:
        model = self._model(request)
        return _health({"name": model.name, "ready": model.is_ready and model.is_live})

    async def _server(self, _: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration"]
        return json_response(
            {"name": "onnx2cudnn", "version": __version__, "extensions": extensions}
        )

    async def _metadata(self, request: Request) -> Response:
        (model := self._model(request)).check_ready()
        return json_response(model.metadata())

    async def _config(self, request: Request) -> Response:
        (model := self._model(request)).check_ready()
        return json_response(model.config())

    async def _scrape(self, _: Request) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def _infer(self, request: Request) -> Response:
        model, start = self._model(request), time.perf_counter()
        try:
            model.check_ready()
            async with self._bodies.of(request) as body:
                response = await _answer(model, body, request.headers.get(JSON_LENGTH))
        except Error as error:
            response = error_response(error)
        self._metrics.count(model, response.status_code, time.perf_counter() - start)
        return response


def _health(facts: Mapping[str, Any]) -> Response:
    """The protocol has a 4xx status for "no"."""
    return json_response(facts, HTTPStatus.OK if all(facts.values()) else HTTPStatus.BAD_REQUEST)


async def _answer(model: ServedModel, body: bytes, json_length: str | None) -> Response:
    outputs = [y.name for y in model.session.outputs]
    is_quick = len(body) < (_LITTLE_BINARY if json_length else _LITTLE_JSON)
    asked = await _call(is_quick, protocol.decode, body, json_length, outputs)
    results = await model.run(asked.inputs)
    is_quick = all(
        results[name].nbytes < (_LITTLE_BINARY if as_binary else _LITTLE_JSON)
        for name, as_binary in asked.outputs.items()
    )
    content, length = await _call(is_quick, protocol.encode, model.name, asked, results)
    if length is None:
        return Response(content, media_type="application/json")
    return Response(
        content, headers={JSON_LENGTH: str(length)}, media_type="application/octet-stream"
    )


async def _call(is_quick: bool, work: Callable[..., Any], *arguments: Any) -> Any:
    return work(*arguments) if is_quick else await asyncio.to_thread(work, *arguments)
