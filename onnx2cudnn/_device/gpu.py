"""A GPU, and a stream of work on it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from onnx2cudnn._device.driver import check, cu, device_count
from onnx2cudnn._device.target import POSE_AS, Target, posing_as
from onnx2cudnn._util.errors import DeviceError

_OLDEST_ARCHITECTURE = 75
_SUCCESS, _NOT_READY = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY
_UNTIMED = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)


class Gpu:
    """A device's primary context, which other libraries share. `with gpu:` makes it current."""

    def __init__(self, ordinal: int) -> None:
        if ordinal >= (count := device_count()):
            raise DeviceError(f"there is no cuda:{ordinal}; the last GPU is cuda:{count - 1}")
        self.ordinal = ordinal
        self.device = check(cu.cuDeviceGet(ordinal))
        self.name: str = check(cu.cuDeviceGetName(128, self.device)).split(b"\0")[0].decode()
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.architecture = major * 10 + minor
        if self.architecture < _OLDEST_ARCHITECTURE:
            raise DeviceError(
                f"{self.name} is too old; use a GPU of compute capability 7.5 or more"
            )
        self.target = Target(
            self.name,
            self.architecture,
            multiprocessors=self.attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            l2_bytes=self.attribute("L2_CACHE_SIZE"),
        )
        if card := os.environ.get(POSE_AS):
            self.target = posing_as(card, self.target)
            self.name = self.target.name
        self.memory_bytes: int = check(cu.cuDeviceTotalMem(self.device))
        self.context = check(cu.cuDevicePrimaryCtxRetain(self.device))

    @property
    def kind(self) -> str:
        """Equal for GPUs that can take each other's tuning."""
        return f"{self.name} ({self.target.multiprocessors} SMs)"

    def attribute(self, name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        value: int = check(cu.cuDeviceGetAttribute(which, self.device))
        return value

    def mark(self) -> Event:
        """An event after all that any stream has queued."""
        event = Event(self)
        check(cu.cuCtxRecordEvent(self.context, event.handle))
        return event

    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self.context))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()


_opened: dict[int, Gpu] = {}


def open_gpu(ordinal: int) -> Gpu:
    """All threads get the same object."""
    return _opened.get(ordinal) or _opened.setdefault(ordinal, Gpu(ordinal))


class Resource:
    """Something that the driver holds until `close`, or until nothing refers to it."""

    handle: Any = None

    def __init__(self, gpu: Gpu, handle: Any, destroy: Callable[[Any], object]) -> None:
        self.gpu, self.handle, self._destroy = gpu, handle, destroy

    def close(self) -> None:
        handle, self.handle = self.handle, None
        if handle is not None:
            with self.gpu:
                self._destroy(handle)

    def __del__(self) -> None:
        try:
            self.close()
        except Exception:  # after a fault or a fork, or at exit, there is nothing left to free
            return


# Each call queues some work on a stream.
Command: TypeAlias = Callable[[], None]


class Event(Resource):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu, check(cu.cuEventCreate(_UNTIMED)), cu.cuEventDestroy)

    def has_passed(self) -> bool:
        result = cu.cuEventQuery(self.handle)
        return result[0] != _NOT_READY and check(result) is None

    def synchronize(self) -> None:
        check(cu.cuEventSynchronize(self.handle))

    def hold_back(self, stream_handle: Any) -> None:
        """Makes a stream's later work wait for this event. The host does not wait."""
        check(cu.cuStreamWaitEvent(stream_handle, self.handle, 0))


class Stream(Resource):
    def __init__(self, gpu: Gpu) -> None:
        with gpu:
            handle = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._followed = Event(gpu)
        super().__init__(gpu, handle, cu.cuStreamDestroy)
        self.address = int(handle)

    def synchronize(self) -> None:
        check(cu.cuStreamSynchronize(self.handle))

    def mark(self) -> Event:
        """An event after all that is queued."""
        event = Event(self.gpu)
        check(cu.cuEventRecord(event.handle, self.handle))
        return event

    def follow(self, other_handle: int) -> None:
        """Makes later work wait for what another stream has queued."""
        # An idle stream is the usual case, and asking is cheaper than a trip through the device.
        if cu.cuStreamQuery(other_handle)[0] != _SUCCESS:
            check(cu.cuEventRecord(self._followed.handle, other_handle))
            self._followed.hold_back(self.handle)

    def time(self, command: Command) -> float:
        """The seconds that `command` takes on the device."""
        start, end = (
            Resource(self.gpu, check(cu.cuEventCreate(0)), cu.cuEventDestroy) for _ in "se"
        )
        check(cu.cuEventRecord(start.handle, self.handle))
        command()
        check(cu.cuEventRecord(end.handle, self.handle))
        check(cu.cuEventSynchronize(end.handle))
        milliseconds: float = check(cu.cuEventElapsedTime(start.handle, end.handle))
        return milliseconds / 1e3
