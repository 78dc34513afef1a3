"""Finds and loads NVIDIA's libraries. Any thread may be the first to ask."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from pathlib import Path

from cuda import pathfinder

from onnx2cudnn._util.errors import DeviceError

TITLES = {"cudnn": "cuDNN", "cublasLt": "cuBLASLt", "nvrtc": "NVRTC"}
INSTALL_HINT = "install onnx2cudnn with its cu13 extra, as in: pip install '.[cu13]'"

# Without it, one thread could find a library that another has not finished setting up.
_loading = threading.Lock()


@functools.cache
def locate(name: str) -> str:
    """Loads a library into the process, and gives its path."""
    with _loading:
        try:
            path: str = pathfinder.load_nvidia_dynamic_lib(name).abs_path
        except (RuntimeError, OSError):
            raise DeviceError(f"{TITLES[name]} was not found; {INSTALL_HINT}") from None
        # Pathfinder settles for what is loaded already, and PyTorch's cu12 wheels load CUDA 12.
        if ".so.12" in Path(path).name:
            return _load_from_cuda_13_wheel(name) or path
        return path


def _load_from_cuda_13_wheel(name: str) -> str | None:
    """Loads CUDA 13's library beside CUDA 12's. Their files and symbols carry their versions."""
    for folder in (Path(entry, "nvidia", "cu13", "lib").absolute() for entry in sys.path):
        if (library := folder / f"lib{name}.so.13").is_file():
            # NVRTC opens its builtins by name, and 13.0 does not look for them beside itself.
            for file in (*folder.glob(f"lib{name}-builtins.so.13.*"), library):
                try:
                    ctypes.CDLL(str(file))
                except OSError as error:
                    raise DeviceError(f"{error}; {INSTALL_HINT}") from None
            return str(library)
    return None


@functools.cache
def load(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(locate(name))
