"""Opens a model in a Ray actor."""

from collections.abc import Mapping
from typing import Any

from onnx2cudnn._api.session import Session
from onnx2cudnn._importer.reading.files import ModelSource
from onnx2cudnn._util.errors import InputError


def device_for(model: Session | ModelSource, options: Mapping[str, Any]) -> str:
    """In an actor "cuda" is the GPU that Ray gave it, so a missing one is an error."""
    if not isinstance(model, Session):
        return str(options.get("device", "cuda"))
    if options:
        raise InputError(f"a Session has its own options; give {min(options)!r} to it")
    return model.device


def open_session(model: Session | ModelSource, options: Mapping[str, Any]) -> Session:
    options = {**options, "device": device_for(model, options)}
    return model if isinstance(model, Session) else Session(model, **options)
