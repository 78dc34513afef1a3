"""Ways into a session for the package's own commands and servers, and for tests and tools."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx2cudnn._api.session import GivenShapes, Session
from onnx2cudnn._compile.options import Stage
from onnx2cudnn._report.ir import ir_text
from onnx2cudnn._runtime.context import Context


def context_of(session: Session) -> Context:
    """The way in for what has to see a session's programs: `verify`, the tests and the tools."""
    return session._context


def run_to_host(session: Session, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """As `run`, with NumPy results wherever the inputs are."""
    return session._run(inputs, on_device=False)


def to_device(session: Session, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs as the device holds them, so that a run can be timed without their copies."""
    with session._in_use():
        feeds = session._dispatcher.accept(inputs)
        moved = {name: session._exchange.hand_over(x, True, set()) for name, x in feeds.items()}
        session._exchange.finish()
    return moved


def ir_after(
    session: Session,
    stage: Stage,
    shapes: GivenShapes | None = None,
    origins: bool = True,
) -> str:
    ranges = session._resolve(shapes)
    with session._in_use():
        return ir_text(session._engine, session._inspect(ranges), stage, origins)
