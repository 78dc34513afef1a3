"""Checked calls into the CUDA driver."""

from __future__ import annotations

import threading
from typing import Any

from cuda.bindings import driver as cu

from onnx2cudnn._util.errors import DeviceError

__all__ = ["OutOfMemory", "check", "cu", "device_count"]

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_OLDEST_DRIVER = 13000
# The bindings look up the driver's functions at their first call, which one thread must finish.
_initialising = threading.Lock()


class OutOfMemory(DeviceError):
    pass


def check(result: tuple[Any, ...]) -> Any:
    """Takes what a driver function returns, and gives its first result."""
    if result[0] != _SUCCESS:
        kind = OutOfMemory if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"the CUDA driver reported {result[0].name}")
    return result[1] if len(result) > 1 else None


def device_count() -> int:
    """How many GPUs there are. Raises, with the remedy, where there is none to use."""
    install = "install NVIDIA driver 580 or newer"
    try:
        with _initialising:
            (status,) = cu.cuInit(0)
    except (RuntimeError, OSError):
        raise DeviceError(f"no NVIDIA driver was found; {install}") from None
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        raise DeviceError("no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise DeviceError("CUDA cannot be used in a forked process; use the 'spawn' start method")
    if status != _SUCCESS:
        raise DeviceError(f"the NVIDIA driver does not start ({status.name}); {install}")
    if check(cu.cuDriverGetVersion()) < _OLDEST_DRIVER:
        raise DeviceError(f"the NVIDIA driver is older than CUDA 13; {install}")
    count: int = check(cu.cuDeviceGetCount())
    return count
