"""Listens at once, prepares the models meanwhile, and ends by answering what is queued."""

from __future__ import annotations

import gc
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from onnx2cudnn._util.errors import InputError

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    return listener


def serve(app: ASGIApp, listener: socket.socket, load: Callable[[], None], grace: float) -> None:
    """Until SIGTERM or SIGINT, or until `load` fails. `grace` is the longest wait for clients."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        server_header=False,
        lifespan="off",
        proxy_headers=False,  # nothing reads a client's address
        backlog=_BACKLOG,
        timeout_graceful_shutdown=int(grace),
    )
    server, failures = uvicorn.Server(config), []

    def stop(*_: object) -> None:
        server.should_exit = True

    def loaded() -> None:
        try:
            load()
            gc.freeze()  # or each full collection would stall all requests, to walk the models' IR
        except Exception as error:
            failures.append(error)
            stop()

    # uvicorn raises a signal again once it has shut down, and this makes that a clean exit.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    threading.Thread(target=loaded, name="onnx2cudnn loading", daemon=True).start()
    server.run([listener])
    for error in failures:
        raise error
