"""Carries out launches on one stream of a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np

from onnx2cudnn._device import memory
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.budget import Budget
from onnx2cudnn._device.cuda_graph import CudaGraph, GpuCommand, Series
from onnx2cudnn._device.gpu import Command, Event, Gpu, Stream
from onnx2cudnn._device.kernel import Barrier, largest_cluster
from onnx2cudnn._device.memory import DeviceMemory, MemoryPool
from onnx2cudnn._device.nan_screen import NanScreen
from onnx2cudnn._device.staging import Staging
from onnx2cudnn._device.target import Target
from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._program.launch import Launch, Span
from onnx2cudnn._runtime.devices.base import Tensor
from onnx2cudnn._runtime.devices.encoding import Encoder
from onnx2cudnn._util.errors import Error, InputError
from onnx2cudnn._util.late_import import importing

if TYPE_CHECKING:
    from onnx2cudnn._runtime.devices.cuda_tuning import CudaTuningDevice


class CudaDevice:
    """A GPU with one stream."""

    def __init__(self, gpu: Gpu, budget: Budget, screens_for_nan: bool) -> None:
        self.budget = budget
        self.gpu, self.name = gpu, f"cuda:{gpu.ordinal}"
        self.stream = stream = Stream(gpu)
        self._encoder = Encoder(stream)
        self._tuning_device: CudaTuningDevice | None = None
        self.pool, self.staging = MemoryPool(stream, budget), Staging(stream)
        self.nan_screen = NanScreen(stream) if screens_for_nan else None
        self._left_running = False  # whether a run has returned that no one has waited for

    @cached_property
    def target(self) -> Target:
        return dataclasses.replace(self.gpu.target, most_clustered=largest_cluster(self.gpu))

    @property
    def tuning_device(self) -> CudaTuningDevice:
        """It loads the compiler and the libraries, which stored programs can do without."""
        if not self._tuning_device:
            with importing:
                from onnx2cudnn._runtime.devices.cuda_tuning import CudaTuningDevice
            self._tuning_device = CudaTuningDevice(self.stream, self._encoder, self.budget)
        return self._tuning_device

    def __enter__(self) -> None:
        self.gpu.__enter__()

    def __exit__(self, *_: object) -> None:
        self.gpu.__exit__()

    # Launches

    def encode(self, launch: Launch) -> GpuCommand:
        places = launch.addresses, launch.workspace.address
        tables = *(x.address if x else 0 for x in (launch.sizes, launch.live)), launch.tensor_maps
        commands = [self._encoder.encode(launch.plan, *places, launch.backwards, *tables)]
        if launch.barrier and self.gpu.target.has_dependent_launch:
            commands.insert(0, Barrier(self.stream))
        return Series.of(commands, launch.title)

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

    def to_host_later(self, tensor: Tensor) -> Callable[[], Array]:
        if not isinstance(tensor, DeviceArray):
            return tensor.copy
        download = self.staging.download_later(tensor._address, tensor._type)

        def arrived() -> Array:
            array = download.result()
            self._raise_fault()
            return array

        return arrived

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
        if self._tuning_device:
            self._tuning_device.close()
        self.stream.close()
        self.pool.clear()
