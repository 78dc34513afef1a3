"""Runs ONNX models on NVIDIA GPUs as fused cuDNN plans and generated kernels."""

from typing import TYPE_CHECKING, Any

from onnx2cudnn._util.errors import DeviceError, Error, InputError, ModelError, UnsupportedError
from onnx2cudnn._util.late_import import late_import

if TYPE_CHECKING:
    from onnx2cudnn._api.session import Session
    from onnx2cudnn._api.state import State
    from onnx2cudnn._device.array import DeviceArray
    from onnx2cudnn._generation.generator import Generator
    from onnx2cudnn._ir.interface import TensorInfo
    from onnx2cudnn._report.report import Report
    from onnx2cudnn._serving.batcher import Batcher

__version__ = "0.2.0"
__all__ = [
    "Batcher",
    "DeviceArray",
    "DeviceError",
    "Error",
    "Generator",
    "InputError",
    "ModelError",
    "Report",
    "Session",
    "State",
    "TensorInfo",
    "UnsupportedError",
]

# Loaded on first use, so that `onnx2cudnn --help` imports neither onnx nor CUDA.
_MODULES = {
    "Batcher": "_serving.batcher",
    "DeviceArray": "_device.array",
    "Generator": "_generation.generator",
    "Report": "_report.report",
    "Session": "_api.session",
    "State": "_api.state",
    "TensorInfo": "_ir.interface",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(late_import(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
