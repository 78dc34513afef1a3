"""Ways into a session for the package's own commands and servers, and for tests and tools."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx2cudnn._api.session import Session
from onnx2cudnn._api.shapes import GivenShapes
from onnx2cudnn._ir.options import Stage
from onnx2cudnn._report.ir import ir_text
from onnx2cudnn._report.report import Report
from onnx2cudnn._runtime.context import Context


def context_of(session: Session) -> Context:
    """A session's context, and through that its engine and device."""
    return session._context


def run_to_host(session: Session, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """As `run`, with NumPy results wherever the inputs are."""
    return session._lock.call(session._dispatcher.run, inputs, None, None, None, False)


def to_device(session: Session, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs as the device holds them, so that a run can be timed without their copies."""

    def moved() -> dict[str, Any]:
        feeds = session._dispatcher.accept(inputs)
        tensors = {name: session._exchange.hand_over(x, True, set()) for name, x in feeds.items()}
        session._exchange.finish()
        return tensors

    return session._lock.call(moved)


def ir_after(
    session: Session,
    stage: Stage,
    shapes: GivenShapes | None = None,
    origins: bool = True,
) -> str:
    """The text of the IR after a stage of compiling."""
    return ir_of(session, session.report(shapes), stage, origins)


def ir_of(session: Session, report: Report, stage: Stage, origins: bool = True) -> str:
    return session._lock.call(ir_text, session._engine, report._run_path, stage, origins)
