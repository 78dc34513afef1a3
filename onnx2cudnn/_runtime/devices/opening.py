"""Opens the device that a user names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from onnx2cudnn._device.budget import Budget
from onnx2cudnn._device.gpu import Gpu, open_gpu
from onnx2cudnn._device.target import CARDS, H100, Target
from onnx2cudnn._ir.options import Options
from onnx2cudnn._runtime.devices.base import Device
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._util.errors import DeviceError, InputError
from onnx2cudnn._util.late_import import importing

_PREDICTED = {"cpu": H100} | {f"cpu:{name}": target for name, target in CARDS.items()}


@contextmanager
def started_early(name: str) -> Iterator[None]:
    """Starts CUDA meanwhile, as that takes as long as reading a model. An error recurs later."""
    with ThreadPoolExecutor(1) as thread:
        if str(name) not in _PREDICTED:
            thread.submit(_gpu, name)
        yield


def gpu_kind(name: str) -> str | None:
    """None where `name` stands for no GPU that works."""
    try:
        return None if str(name) in _PREDICTED else _gpu(name).kind
    except DeviceError:
        return None


def open_device(
    name: str, options: Options, budget: Budget, compiles: bool = True
) -> tuple[Device, str | None]:
    """The device, and why, if the CPU stands in for a GPU. One that `compiles` needs cuDNN."""
    device: Device
    if target := _PREDICTED.get(str(name)):
        device = _cpu(budget, target)
    else:
        try:
            gpu = _gpu(name)
            device = CudaDevice(gpu, budget, screens_for_nan=options.is_narrow)
            target = gpu.target
            if compiles:
                _ = device.tuning_device
        except DeviceError as error:
            if name != "auto":
                raise DeviceError(f"{error}\n  or run without a GPU, with device 'cpu'") from None
            return _cpu(budget, H100), f"running on the CPU, slowly: {error}"
    if options.precision == "bf16" and not target.has_bfloat16:
        raise DeviceError(f"{target.name} has no bfloat16; use precision 'fp16'")
    return device, None


def _cpu(budget: Budget, target: Target) -> Device:
    with importing:
        from onnx2cudnn._runtime.devices.numpy import NumpyDevice
    return NumpyDevice(budget, target)


def _gpu(name: str) -> Gpu:
    if not (named := re.fullmatch(r"auto|cuda(?::(\d{1,4}))?", str(name))):
        raise InputError(f"device is {name!r}; choose from 'auto', 'cuda', 'cuda:N', 'cpu'")
    return open_gpu(int(named[1] or 0))
