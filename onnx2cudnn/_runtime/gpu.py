"""Runs programs on a GPU: one arena, one stream, and one CUDA graph for each program."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from weakref import WeakSet

from onnx2cudnn._backends.selection import Progress, Selector, Step
from onnx2cudnn._device import memory
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.gpu import CapturedGraph, Gpu, Launch, Stream
from onnx2cudnn._device.memory import DeviceMemory, MemoryPool, PinnedMemory
from onnx2cudnn._ir.constants import (
    Weight,
)
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT, Layout
from onnx2cudnn._ir.types import (
    Array,
    TensorType,
    round_up,
)
from onnx2cudnn._options import Options
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn._runtime.executor import Tensor, WeightStore
from onnx2cudnn._runtime.program import Program

# A program that was loaded in a hurry is captured once it has run this often.
_RUNS_BEFORE_CAPTURE = 2


class GpuExecutor:
    predicts = False

    def __init__(self, gpu: Gpu, options: Options, progress: Progress | None) -> None:
        self.gpu, self.stream, self._progress = gpu, Stream(gpu), progress
        with gpu:
            self._selector = Selector(self.stream, options)
        self.weights: WeightStore[DeviceMemory] = WeightStore(
            functools.partial(memory.upload, self.stream)
        )
        self._arena: DeviceMemory | None = None
        self._executables: WeakSet[_GpuExecutable] = WeakSet()
        self._pool = MemoryPool(gpu)
        self._staging: PinnedMemory | None = None
        self._staged_bytes = 0  # in use by copies that may not have finished

    def __enter__(self) -> None:
        self.gpu.__enter__()

    def __exit__(self, *_: object) -> None:
        self.gpu.__exit__()

    def select(self, partitions: Sequence[Partition], hurried: bool) -> list[Step]:
        return self._selector.select(partitions, hurried, self._progress)

    def load(self, program: Program, capture: bool) -> _GpuExecutable:
        executable = _GpuExecutable(self, program, 1 if capture else _RUNS_BEFORE_CAPTURE)
        self._executables.add(executable)
        return executable

    def arena(self, nbytes: int) -> int:
        """The address of the arena, grown to `nbytes`. Moving it unbinds every program."""
        if self._arena is None or self._arena.nbytes < nbytes:
            had = self._arena.nbytes if self._arena else 0
            self._release_arena()
            self._arena = DeviceMemory(self.gpu, max(nbytes, min(had * 3 // 2, had + (256 << 20))))
        return self._arena.address

    def _release_arena(self) -> None:
        for executable in self._executables:
            executable.unbind()
        if self._arena:
            self._arena.close()
            self._arena = None

    def _stage(self, types: Sequence[TensorType]) -> list[tuple[int, Array]]:
        """An address and a view of page-locked memory for each type, valid until the next call."""
        offsets = [0, *itertools.accumulate(round_up(t.nbytes, BUFFER_ALIGNMENT) for t in types)]
        if self._staging is None or self._staged_bytes + offsets[-1] > self._staging.nbytes:
            needed = self._staged_bytes + offsets[-1]
            self.finish()
            if self._staging is None or self._staging.nbytes < max(
                offsets[-1], min(needed, 64 << 20)
            ):
                self._staging = None
                self._staging = PinnedMemory(self.gpu, max(needed * 5 // 4, 1 << 20))
        start, staging = self._staged_bytes, self._staging
        self._staged_bytes += offsets[-1]
        return [
            (staging.address + start + at, staging.view(t, start + at))
            for t, at in zip(types, offsets, strict=False)
        ]

    def write(self, address: int, tensor: Tensor) -> None:
        if isinstance(tensor, DeviceArray):
            memory.copy(self.stream, address, tensor._address, tensor._type.nbytes)
        elif tensor.size:
            ((staged, view),) = self._stage([TensorType(tensor.dtype, tensor.shape)])
            view[...] = tensor
            memory.copy(self.stream, address, staged, tensor.nbytes)

    def read(self, sources: Sequence[tuple[int, TensorType]]) -> list[Array]:
        slots = self._stage([type for _, type in sources])
        for (address, type), (staged, _) in zip(sources, slots, strict=True):
            memory.copy(self.stream, staged, address, type.nbytes)
        self.finish()
        return [view.copy() for _, view in slots]

    def allocate(self, type: TensorType) -> DeviceArray:
        loan = self._pool.take(type.nbytes)
        return DeviceArray(self.gpu, loan.address, type, loan)

    def to_host(self, tensor: Tensor) -> Array:
        return (
            self.read([(tensor._address, tensor._type)])[0]
            if isinstance(tensor, DeviceArray)
            else tensor
        )

    def stack(self, tensors: Sequence[Tensor]) -> DeviceArray:
        each = TensorType(tensors[0].dtype, tensors[0].shape)
        result = self.allocate(TensorType(each.dtype, (len(tensors), *each.shape)))
        for index, tensor in enumerate(tensors):
            self.write(result._address + index * each.nbytes, tensor)
        return result

    def finish(self) -> None:
        self.stream.synchronize()
        self._staged_bytes = 0
        self._selector.kernels.raise_fault()

    def close(self) -> None:
        self._release_arena()
        for resource in (*self.weights.drain(), self._staging, self._selector, self.stream):
            if resource:
                resource.close()
        self._pool.clear()


class _GpuExecutable:
    def __init__(self, executor: GpuExecutor, program: Program, runs_before_capture: int) -> None:
        self._executor, self._program = executor, program
        self._runs_before_capture = runs_before_capture
        self._inputs: list[int] = []
        self._outputs: list[tuple[int, TensorType]] = []
        self._launches: list[Launch] | None = None
        self._graph: CapturedGraph | None = None

    def unbind(self) -> None:
        if self._graph:
            self._graph.close()
        self._launches = self._graph = None

    def launches(self) -> list[Launch]:
        """One for each step."""
        if self._launches is None:
            program = self._program
            base = self._executor.arena(program.arena_bytes)
            self._inputs = [base + program.offset(x) for x in program.inputs]
            self._outputs = [(self._address(y, base), y.type) for y in program.outputs]
            self._launches = [self._bind(step, base) for step in program.steps]
        return self._launches

    def _address(self, x: Value, base: int, layout: Layout | None = None) -> int:
        if isinstance(x, Weight):
            return self._executor.weights.get(x.constant, layout or x.layout).address
        return base + self._program.offset(x)

    def _bind(self, step: Step, base: int) -> Launch:
        assert step.plan
        restaged = step.plan.restaged
        addresses = [
            self._address(x, base, restaged.get(i)) for i, x in enumerate(step.partition.operands)
        ]
        return step.plan.bind(addresses, base + self._program.offsets.get(step, 0))

    def run(self, inputs: Sequence[Tensor], to_host: bool) -> Sequence[Tensor]:
        executor, launches = self._executor, self.launches()
        # The first run is never captured, as libraries load their kernels when they first launch.
        if self._graph is None and launches and self._runs_before_capture <= 0:
            self._graph = executor.stream.capture(launches)
        for address, tensor in zip(self._inputs, inputs, strict=True):
            executor.write(address, tensor)
        if self._graph:
            self._graph()
        else:
            self._runs_before_capture -= 1
            for launch in launches:
                launch()
        if to_host:
            return executor.read(self._outputs)
        results = [executor.allocate(type) for _, type in self._outputs]
        for result, (address, type) in zip(results, self._outputs, strict=True):
            memory.copy(executor.stream, result._address, address, type.nbytes)
        return results
