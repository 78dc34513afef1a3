"""Finds and loads NVIDIA's libraries."""

from __future__ import annotations

import ctypes
import functools

from cuda import pathfinder

from onnx2cudnn._errors import DeviceError

TITLES = {"cudnn": "cuDNN", "cublasLt": "cuBLASLt", "nvrtc": "NVRTC"}
INSTALL_HINT = "install onnx2cudnn with its cu13 extra, as in: pip install '.[cu13]'"


@functools.cache
def locate(name: str) -> str:
    """Loads a library into the process, and gives its path."""
    try:
        path: str = pathfinder.load_nvidia_dynamic_lib(name).abs_path
    except (RuntimeError, OSError):
        raise DeviceError(f"{TITLES[name]} was not found; {INSTALL_HINT}") from None
    return path


@functools.cache
def load(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(locate(name))
