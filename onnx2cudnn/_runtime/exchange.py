"""Takes a caller's tensors, buffers and stream into a run, and hands the results back."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from onnx2cudnn._device import strided
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.borrowing import Borrower, is_on_device, stream_handle
from onnx2cudnn._device.gpu import Event
from onnx2cudnn._device.nan_screen import EVERY_FAULT, Fault
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._runtime.devices.base import Datum, Device, Tensor
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._util.errors import InputError

_ELSEWHERE = "it is on a GPU, and the session on the CPU; move one of them"


class Exchange:
    """Moves tensors between the caller and a session on the CPU. `CudaExchange` does so for a GPU.

    A run ends with one of `finish`, `hand_off` and `abandon`.
    """

    def __init__(self, device: Device) -> None:
        self._device = device

    def follow(self, stream: Any) -> int:
        """Orders the run after the work on a caller's stream, and gives the stream's handle."""
        raise InputError("a stream was given, and the session is on the CPU; leave it out")

    def borrow(self, tensor: Any, writable: bool = False) -> DeviceArray | None:
        """A row-major view or copy of a device tensor. None for anything else."""
        if is_on_device(tensor):
            raise InputError(_ELSEWHERE)
        return None

    def buffer(self, given: Any, others: Mapping[str, Iterable[Tensor]]) -> Tensor:
        """Checks an output buffer, which may share no memory with the tensors in `others`."""
        buffer = given if isinstance(given, np.ndarray) else self.borrow(given, writable=True)
        if buffer is None:
            raise InputError("it must be a NumPy array or a tensor on the GPU")
        if isinstance(buffer, np.ndarray) and not buffer.flags.c_contiguous:
            raise InputError("it must be contiguous")
        if isinstance(buffer, np.ndarray) and not buffer.flags.writeable:
            raise InputError("it is read-only")
        for title, tensors in others.items():
            if any(_overlap(buffer, other) for other in tensors):
                raise InputError(f"it shares memory with {title}")
        return buffer

    def fill(self, buffer: Tensor, result: Tensor) -> None:
        assert isinstance(buffer, np.ndarray)
        buffer[...] = self._device.to_host(result)

    def hand_over(self, result: Datum, on_device: bool, shared: set[int]) -> Any:
        """`result` where the caller wants it, copied if its id is in `shared`, which it joins."""
        if result is None or isinstance(result, list):
            return result and [self.hand_over(x, on_device, shared) for x in result]
        if type(result) is (DeviceArray if on_device else np.ndarray) and id(result) not in shared:
            shared.add(id(result))
            return result
        tensor = result.array if isinstance(result, Constant) else result
        copy = self._allocate(TensorType(tensor.dtype, tensor.shape), on_device)
        self.fill(copy, tensor)
        return copy

    def _allocate(self, type: TensorType, on_device: bool) -> Tensor:
        return np.empty(type.shape, type.dtype)

    def suspected_faults(self) -> Collection[Fault]:
        """Whether NaN or infinity may be in what has been downloaded since the last call."""
        return EVERY_FAULT

    def finish(self) -> None:
        """Waits for all work, and raises any fault that it met."""
        self._device.finish()

    def hand_off(self, stream: int, results: Iterable[Any]) -> None:
        """Orders the caller's stream after the run, and does not wait."""

    def abandon(self) -> None:
        """Leaves nothing of a failed run to disturb the next."""


class CudaExchange(Exchange):
    _device: CudaDevice

    def __init__(self, device: CudaDevice) -> None:
        super().__init__(device)
        self._borrower = Borrower(device.stream)
        # A tensor's own library would reuse its memory at once, so it is kept while it is read.
        self._in_flight: deque[tuple[Event, list[DeviceArray]]] = deque()

    def follow(self, stream: Any) -> int:
        handle = stream_handle(stream)
        self._device.poll()
        self._borrower.follow(handle)
        return handle

    def borrow(self, tensor: Any, writable: bool = False) -> DeviceArray | None:
        if (viewed := self._borrower.view(tensor, writable)) is None:
            return None
        array, strides = viewed
        if not strides:
            return array
        if writable:
            raise InputError("it must be contiguous")
        copy = self._device.allocate(array._type)
        strided.gather(self._device.stream, copy, array._address, strides)
        return copy

    def fill(self, buffer: Tensor, result: Tensor) -> None:
        if isinstance(buffer, DeviceArray):
            self._device.copy_in(buffer._address, result)
        elif isinstance(result, DeviceArray):
            self._device.download([(result._address, np.asarray(buffer))])
        else:
            buffer[...] = result

    def _allocate(self, type: TensorType, on_device: bool) -> Tensor:
        return self._device.allocate(type) if on_device else np.empty(type.shape, type.dtype)

    def suspected_faults(self) -> Collection[Fault]:
        screen = self._device.nan_screen
        return screen.take_findings() if screen else EVERY_FAULT

    def finish(self) -> None:
        self._device.pool.fence()
        self._borrower.release()  # the caller still holds them
        self._device.finish()
        self._in_flight.clear()

    def hand_off(self, stream: int, results: Iterable[Any]) -> None:
        done, in_flight = self._device.leave_running(), self._in_flight
        done.hold_back(stream)
        for tensor in tensors_in(results):
            if type(tensor) is DeviceArray:
                tensor._ready = done
        while in_flight and in_flight[0][0].has_passed():
            in_flight.popleft()
        in_flight.append((done, self._borrower.release()))
        self._device.pool.fence()

    def abandon(self) -> None:
        self._borrower.release()
        self._device.abandon()


def exchange_for(device: Device) -> Exchange:
    return CudaExchange(device) if isinstance(device, CudaDevice) else Exchange(device)


def tensors_in(data: Iterable[Any]) -> list[Any]:
    """The tensors among `data`, and those within its sequences."""
    return [x for datum in data for x in (datum if type(datum) is list else (datum,))]


def _overlap(a: Tensor, b: Array | DeviceArray | None) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        end = min(x._address + x._type.nbytes for x in (a, b))
        return max(a._address, b._address) < end
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
