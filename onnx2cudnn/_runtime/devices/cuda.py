"""Carries out launches on one stream of a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import cast

import numpy as np

from onnx2cudnn import __version__
from onnx2cudnn._backends.cublas import library as cublas_library
from onnx2cudnn._backends.cublas.plans import Cublas
from onnx2cudnn._backends.cudnn.plans import Cudnn
from onnx2cudnn._backends.family import Backend
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.plan import Library
from onnx2cudnn._device import memory
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.budget import Budget
from onnx2cudnn._device.cuda_graph import CudaGraph, GpuCommand, Series
from onnx2cudnn._device.gpu import Command, Event, Gpu, Stream
from onnx2cudnn._device.kernel import Barrier, largest_cluster
from onnx2cudnn._device.memory import DeviceMemory, MemoryPool
from onnx2cudnn._device.nan_screen import NanScreen
from onnx2cudnn._device.nvrtc import nvrtc_version
from onnx2cudnn._device.staging import Staging
from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._plan.launch import Launch, Span
from onnx2cudnn._plan.tuning_device import TuningDevice
from onnx2cudnn._runtime.devices.base import Tensor
from onnx2cudnn._runtime.devices.encoding import Encoder
from onnx2cudnn._runtime.devices.stopwatch import CudaStopwatch
from onnx2cudnn._util.errors import Error, InputError
from onnx2cudnn.cudnn import _library as cudnn_library


class CudaDevice:
    """A GPU with one stream. Plans are also built and timed on it."""

    def __init__(self, gpu: Gpu, budget: Budget, screens_for_nan: bool) -> None:
        self.budget = budget
        self.gpu, self.name = gpu, f"cuda:{gpu.ordinal}"
        self.target = dataclasses.replace(gpu.target, most_clustered=largest_cluster(gpu))
        self.identity = (
            f"{gpu.name} ({gpu.target.multiprocessors} SMs), onnx2cudnn {__version__}, "
            f"cuDNN {cudnn_library.version()}, cuBLASLt {cublas_library.version()}, "
            f"NVRTC {nvrtc_version()}"
        )
        self.stream = stream = Stream(gpu)
        with gpu:
            self._encoder = Encoder(stream)
            self.libraries: Mapping[Backend, Library] = {
                "cublas": Cublas(stream),
                "cudnn": Cudnn(stream, budget),
            }
        self.pool, self.staging = MemoryPool(stream, budget), Staging(stream)
        self.nan_screen = NanScreen(stream) if screens_for_nan else None
        self._left_running = False  # whether a run has returned that no one has waited for

    @property
    def tuning_device(self) -> TuningDevice:
        return self

    def __enter__(self) -> None:
        self.gpu.__enter__()

    def __exit__(self, *_: object) -> None:
        self.gpu.__exit__()

    # Building

    def load(self, kernel: Kernel) -> None:
        self._encoder.load(kernel)

    def stopwatch(self) -> CudaStopwatch:
        return CudaStopwatch(self.stream, self._encoder, self.budget)

    def encode(self, launch: Launch) -> GpuCommand:
        places = launch.addresses, launch.workspace.address
        tables = *(x.address if x else 0 for x in (launch.sizes, launch.live)), launch.tensor_maps
        commands = [self._encoder.encode(launch.plan, *places, launch.backwards, *tables)]
        if launch.barrier and self.target.has_dependent_launch:
            commands.insert(0, Barrier(self.stream))
        return Series(commands, launch.title)

    def encode_map(self, map: TensorMap, address: int) -> bytes:
        return map.encoded(address)

    def graph(self, commands: Sequence[Command]) -> CudaGraph:
        return CudaGraph(self.stream, cast(Sequence[GpuCommand], commands))

    # Memory

    def reserve(self, nbytes: int) -> DeviceMemory:
        return DeviceMemory(self.gpu, nbytes, self.budget)

    def upload(self, array: Array) -> DeviceMemory:
        return memory.upload(self.stream, array, self.budget)

    def allocate(self, type: TensorType) -> DeviceArray:
        loan = self.pool.take(type.nbytes)
        return DeviceArray(self.gpu, loan.address, type, loan)

    def trim(self) -> None:
        self.pool.clear()

    # Copies

    def write(self, span: Span, tensor: Tensor) -> None:
        self.copy_in(span.address, tensor)

    def write_adjacent(self, transfers: Sequence[tuple[Span, Array]]) -> None:
        self.staging.upload_adjacent([(span.address, array) for span, array in transfers])

    def clear(self, span: Span) -> None:
        memory.fill(self.stream, span.start, 0, span.nbytes)

    def read(self, transfers: Sequence[tuple[Span, Tensor]]) -> None:
        downloads = []
        for span, tensor in transfers:
            if isinstance(tensor, DeviceArray):
                memory.copy(self.stream, tensor._address, span.address, tensor._type.nbytes)
            else:
                downloads.append((span.address, tensor))
        if downloads:
            self.download(downloads)

    def copy_in(self, address: int, tensor: Tensor) -> None:
        if isinstance(tensor, DeviceArray):
            memory.copy(self.stream, address, tensor._address, tensor._type.nbytes)
        elif tensor.size:
            self.staging.upload(address, tensor)

    def download(self, transfers: Sequence[tuple[int, Array]]) -> None:
        if self.nan_screen:
            for address, array in transfers:
                self.nan_screen.queue(address, array)
        self.staging.download(transfers)
        self._raise_fault()

    def to_host(self, tensor: Tensor) -> Array:
        if not isinstance(tensor, DeviceArray):
            return tensor
        array = np.empty(tensor.shape, tensor.dtype)
        self.download([(tensor._address, array)])
        return array

    def stack(self, tensors: Sequence[Tensor]) -> DeviceArray:
        each = TensorType(tensors[0].dtype, tensors[0].shape)
        result = self.allocate(TensorType(each.dtype, (len(tensors), *each.shape)))
        for index, tensor in enumerate(tensors):
            self.copy_in(result._address + index * each.nbytes, tensor)
        return result

    # Waiting, and faults

    def finish(self) -> None:
        self.staging.drain()
        self._raise_fault()

    def await_idle(self) -> None:
        with suppress(Error):
            self.stream.synchronize()

    def leave_running(self) -> Event:
        """Ends a run without waiting. A later call raises its fault."""
        self._left_running = True
        return self.stream.mark()

    def poll(self) -> None:
        """Raises a fault that a run left running has met by now."""
        if self._left_running and (fault := self._encoder.take_fault()):
            self._left_running = False
            raise InputError(f"{fault}, in an earlier run on a stream")

    def abandon(self) -> None:
        """Waits for a failed run, and forgets its fault unless that may be an earlier run's."""
        with suppress(Error):
            self.staging.drain()
            if not self._left_running:
                self._encoder.take_fault()

    def _raise_fault(self) -> None:
        uncertain, self._left_running = self._left_running, False
        if fault := self._encoder.take_fault():
            try:
                if uncertain:
                    raise InputError(f"{fault}, perhaps in an earlier run on a stream")
                raise fault
            finally:
                del fault  # or its traceback would hold it, and the run's tensors, in a cycle

    def close(self) -> None:
        self.staging.close()
        self._encoder.close()
        if self.nan_screen:
            self.nan_screen.close()
        for library in self.libraries.values():
            library.close()
        self.stream.close()
        self.pool.clear()
