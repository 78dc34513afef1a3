"""A GPU, and a stream of work on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from onnx2cudnn._device.driver import check, cu, device_count
from onnx2cudnn._errors import DeviceError

_OLDEST_ARCHITECTURE = 75


class Gpu:
    """A device's primary context, which other libraries share. `with gpu:` makes it current."""

    def __init__(self, ordinal: int) -> None:
        if ordinal >= (count := device_count()):
            raise DeviceError(f"there is no cuda:{ordinal}; the last GPU is cuda:{count - 1}")
        self.ordinal = ordinal
        self._device = check(cu.cuDeviceGet(ordinal))
        self.name: str = check(cu.cuDeviceGetName(128, self._device)).split(b"\0")[0].decode()
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.architecture = major * 10 + minor
        if self.architecture < _OLDEST_ARCHITECTURE:
            raise DeviceError(
                f"{self.name} is too old; use a GPU of compute capability 7.5 or more"
            )
        self.memory_bytes: int = check(cu.cuDeviceTotalMem(self._device))
        self._context = check(cu.cuDevicePrimaryCtxRetain(self._device))

    def attribute(self, name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        value: int = check(cu.cuDeviceGetAttribute(which, self._device))
        return value

    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()


@functools.cache
def open_gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)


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


Launch: TypeAlias = Callable[[], None]


class Stream(Resource):
    def __init__(self, gpu: Gpu) -> None:
        with gpu:
            handle = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        super().__init__(gpu, handle, cu.cuStreamDestroy)
        self.address = int(handle)

    def synchronize(self) -> None:
        check(cu.cuStreamSynchronize(self.handle))

    def capture(self, launches: Iterable[Launch]) -> CapturedGraph:
        """Records `launches` as a CUDA graph, and runs none of them."""
        # Relaxed, so that another thread or a finaliser may allocate and free meanwhile.
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(cu.cuStreamBeginCapture(self.handle, relaxed))
        try:
            for launch in launches:
                launch()
        finally:
            ended = cu.cuStreamEndCapture(self.handle)
        graph = check(ended)
        try:
            return CapturedGraph(self, check(cu.cuGraphInstantiate(graph, 0)))
        finally:
            cu.cuGraphDestroy(graph)

    def time(self, launch: Launch) -> float:
        """The seconds that `launch` takes on the device."""
        start, end = (
            Resource(self.gpu, check(cu.cuEventCreate(0)), cu.cuEventDestroy) for _ in "se"
        )
        check(cu.cuEventRecord(start.handle, self.handle))
        launch()
        check(cu.cuEventRecord(end.handle, self.handle))
        check(cu.cuEventSynchronize(end.handle))
        milliseconds: float = check(cu.cuEventElapsedTime(start.handle, end.handle))
        return milliseconds / 1e3


class CapturedGraph(Resource):
    def __init__(self, stream: Stream, handle: Any) -> None:
        super().__init__(stream.gpu, handle, cu.cuGraphExecDestroy)
        self._stream = stream

    def __call__(self) -> None:
        check(cu.cuGraphLaunch(self.handle, self._stream.handle))
