"""Named ranges for Nsight Systems, where ONNX2CUDNN_NVTX is 1."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from onnx2cudnn._util.errors import DeviceError

F = TypeVar("F", bound=Callable[..., Any])

ENABLED = os.environ.get("ONNX2CUDNN_NVTX") == "1"
_LIBRARY = "libnvtx3interop.so.1"


def ranged(name: str) -> Callable[[F], F]:
    """Makes each call of a function a range. Unless enabled, it gives the function itself."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def in_range(*arguments: Any, **keywords: Any) -> Any:
            _library().nvtxRangePushA(name.encode(errors="replace"))
            try:
                return function(*arguments, **keywords)
            finally:
                _library().nvtxRangePop()

        return cast(F, in_range)

    return decorate if ENABLED else lambda function: function


@functools.cache
def _library() -> ctypes.CDLL:
    from importlib import metadata

    wheels = metadata.distributions(name="nvidia-nvtx")
    found = (
        file.locate() for wheel in wheels for file in wheel.files or () if file.name == _LIBRARY
    )
    try:
        return ctypes.CDLL(str(next(found, _LIBRARY)))
    except OSError:
        raise DeviceError(
            "ONNX2CUDNN_NVTX is set, and NVTX was not found; pip install 'nvidia-nvtx>=13'"
        ) from None
