"""`onnx2cudnn serve`"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnx2cudnn._cli import flags
from onnx2cudnn._cli.console import notice
from onnx2cudnn._util.errors import Error, InputError

if TYPE_CHECKING:
    from onnx2cudnn._api.session import Session
    from onnx2cudnn._http.model import ServedModel

_SECONDS_TO_FINISH = 60  # for what is queued, after the last body has arrived


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="[NAME=]MODEL...")
@flags.defaulted_option("--host", "127.0.0.1", "The address to listen on.")
@flags.defaulted_option("--port", 8000, "With 0, any that is free.", click.IntRange(0, 65535))
@flags.defaulted_option("--max-batch", 64, "The most rows in a batch.", click.IntRange(1))
@flags.defaulted_option("--max-wait-ms", 1.0, "A request's wait for others.", click.FloatRange(0))
@flags.defaulted_option("--max-queued", 1024, "A model's requests, before 503.", click.IntRange(1))
@flags.defaulted_option("--max-request-bytes", "64MiB", "The largest body.", flags.byte_count)
@flags.defaulted_option("--body-seconds", 30, "The time for a body to arrive.", click.IntRange(1))
@flags.session_options
def serve(
    models: Sequence[str],
    host: str,
    port: int,
    max_batch: int,
    max_wait_ms: float,
    max_queued: int,
    max_request_bytes: int,
    body_seconds: int,
    shapes: flags.Shapes,
    dims: flags.Dims,
    **options: Any,
) -> None:
    """Serve models over HTTP, with KServe's v2 protocol.

    A model is named by its file's stem, or by NAME=. Each --shape and --dim holds for the models
    that have that input or dimension.
    """
    try:
        from onnx2cudnn._http import app, bodies, model, server
    except ImportError as error:
        raise Error(f"serving needs the extra 'http': pip install '.[http]' ({error})") from None
    from onnx2cudnn._api.session import Session

    paths = _by_name(models)
    for name in paths:
        model.check_name(name)
    served = [model.ServedModel(name, max_batch, max_queued) for name in paths]
    endpoints = app.Endpoints(served, bodies.Bodies(max_request_bytes, body_seconds))

    def load() -> None:
        sessions = [Session(path, **options) for path in paths.values()]
        for session in sessions:
            model.check_servable(session)
        _check_known(sessions, shapes, dims)
        for each, session in zip(served, sessions, strict=True):
            _start(each, session, shapes, dims, max_wait_ms)
        notice(f"ready: {', '.join(paths)}")

    with ExitStack() as stack:
        listener = stack.enter_context(server.listen(host, port))
        for each in served:
            stack.enter_context(closing(each))
        address = f"[{host}]" if ":" in host else host
        notice(f"listening on http://{address}:{listener.getsockname()[1]}")
        server.serve(endpoints.app(), listener, load, body_seconds + _SECONDS_TO_FINISH)


def _by_name(arguments: Sequence[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for argument in arguments:
        name, is_named, path = argument.partition("=")
        if not is_named or os.path.exists(argument):
            name, path = Path(argument).stem, argument
        if name in paths:
            raise click.UsageError(f"two models are called {name!r}; name one, as in NAME={path}")
        paths[name] = os.path.expanduser(path)
    return paths


def _names(session: Session) -> tuple[set[str], set[object]]:
    """Those of its inputs, with "" for an only one, and those of its dimensions."""
    inputs = {x.name for x in session.inputs} | ({""} if len(session.inputs) == 1 else set())
    return inputs, {size for x in session.inputs for size in x.shape or ()}


def _check_known(sessions: Sequence[Session], shapes: flags.Shapes, dims: flags.Dims) -> None:
    inputs, sizes = (
        set[object]().union(*each) for each in zip(*map(_names, sessions), strict=True)
    )
    for kind, names in (
        ("input", dict(shapes).keys() - inputs),
        ("dimension", dims.keys() - sizes),
    ):
        if names:
            raise InputError(f"no model has the {kind} {min(names)!r}")


def _start(
    served: ServedModel, session: Session, shapes: flags.Shapes, dims: flags.Dims, wait_ms: float
) -> None:
    """Prepares the session for every batch, at the other sizes that are given."""
    from onnx2cudnn._api.preparing import plain_ranges
    from onnx2cudnn._api.shapes import SizesMissing
    from onnx2cudnn._cli.by_input import one_shape_each
    from onnx2cudnn._serving.batcher import Batcher
    from onnx2cudnn._serving.rows import NotBatchable

    batcher, (inputs, sizes) = None, _names(session)
    try:
        batcher = Batcher(session, served.max_batch, wait_ms, served.max_queued)
    except NotBatchable as error:
        notice(f"{served.name} runs one request at a time, since {error}")
    own = one_shape_each(session._model, [each for each in shapes if each[0] in inputs])
    named = {name: size for name, size in dims.items() if name in sizes}
    if own or named or not session._prepared:
        try:
            ranges = plain_ranges(session._engine, own, named)
        except SizesMissing as error:
            notice(f"warning: {served.name} compiles as requests come, since {error}")
        else:
            if batcher and not own and all(axes[0] == (1, 1) for axes in ranges.values()):
                ranges = {name: ((1, served.max_batch), *axes[1:]) for name, axes in ranges.items()}
            session.prepare(ranges)
    served.start(session, batcher)
