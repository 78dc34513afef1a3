"""ONNX Runtime's Python interface, over `onnx2cudnn.Session`.

`import onnx2cudnn.ort as ort` serves your own code, and `install` the packages that it imports.
"""

from typing import TYPE_CHECKING, NoReturn

from onnx2cudnn.ort._binding import IOBinding
from onnx2cudnn.ort._exceptions import (
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from onnx2cudnn.ort._inference import InferenceSession, ModelMetadata, NodeArg
from onnx2cudnn.ort._install import install
from onnx2cudnn.ort._providers import get_all_providers, get_available_providers, get_device
from onnx2cudnn.ort._settings import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from onnx2cudnn.ort._value import OrtDevice, OrtDeviceVendorId, OrtValue

__version__ = "1.30.0"  # the release of ONNX Runtime whose interface this follows
__all__ = [
    "EPFail",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtDevice",
    "OrtDeviceVendorId",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(
            f"onnx2cudnn.ort, which stands in for onnxruntime, has no {name!r}; "
            "docs/onnxruntime.md lists what it has"
        )
