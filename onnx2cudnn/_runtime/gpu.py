"""Runs programs on a GPU: one arena, one stream, and one CUDA graph for each program."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from weakref import WeakSet

from onnx2cudnn._backends.choice import Step
from onnx2cudnn._backends.selection import Progress, Selector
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
_MOST_GRAPHS_IN_PLACE = 8


class GpuExecutor:
    predicts = False

    def __init__(self, gpu: Gpu, options: Options, progress: Progress | None) -> None:
        self.gpu, self.stream, self._progress = gpu, Stream(gpu), progress
        self.options = options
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
    """Inputs and outputs are copied to and from the arena, so that one graph serves any caller.

    Device tensors that keep coming at the same addresses, as caching allocators make them, get a
    graph of their own that reads and writes them in place.
    """

    def __init__(self, executor: GpuExecutor, program: Program, runs_before_capture: int) -> None:
        self._executor, self._program = executor, program
        self._runs_before_capture = runs_before_capture
        self._types = [y.type for y in program.outputs]
        self._inputs: list[int] = []
        self._outputs: list[int] = []
        self._launches: list[Launch] | None = None
        self._graph: CapturedGraph | None = None
        self._sightings: dict[tuple[int, ...], int] = {}
        self._in_place: dict[tuple[int, ...], CapturedGraph] = {}

    def unbind(self) -> None:
        for graph in filter(None, (self._graph, *self._in_place.values())):
            graph.close()
        self._launches = self._graph = None
        self._in_place.clear()

    def launches(self) -> list[Launch]:
        """One for each step."""
        if self._launches is None:
            self._executor.weights.prepare(self._program.weights())
            self._base = self._executor.arena(self._program.arena_bytes)
            self._inputs = [self._address(x, {}) for x in self._program.inputs]
            self._outputs = [self._address(y, {}) for y in self._program.outputs]
            self._launches = [self._bind(step, {}) for step in self._program.steps]
        return self._launches

    def _address(self, x: Value, outside: Mapping[Value, int], layout: Layout | None = None) -> int:
        if isinstance(x, Weight):
            return self._executor.weights.get(x.constant, layout or x.layout).address
        start = outside.get(x.root) or self._base + self._program.offsets[x.root]
        return start + x.layout.offset * x.layout.dtype.itemsize

    def _bind(self, step: Step, outside: Mapping[Value, int]) -> Launch:
        assert step.plan
        restaged = step.plan.restaged
        addresses = [
            self._address(x, outside, restaged.get(i))
            for i, x in enumerate(step.partition.operands)
        ]
        return step.plan.bind(addresses, self._base + self._program.offsets.get(step, 0))

    def run(self, inputs: Sequence[Tensor], to_host: bool) -> Sequence[Tensor]:
        executor = self._executor
        if to_host:
            self._run_in_arena(inputs)
            return executor.read([*zip(self._outputs, self._types, strict=True)])
        results = [*map(executor.allocate, self._types)]
        addresses = tuple(
            [x._address if type(x) is DeviceArray else 0 for x in (*inputs, *results)]
        )
        if graph := self._in_place.get(addresses) or self._capture_in_place(addresses):
            graph()
            return results
        self._run_in_arena(inputs)
        for result, address in zip(results, self._outputs, strict=True):
            memory.copy(executor.stream, result._address, address, result._type.nbytes)
        return results

    def _run_in_arena(self, inputs: Sequence[Tensor]) -> None:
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

    def _capture_in_place(self, addresses: tuple[int, ...]) -> CapturedGraph | None:
        if not self._graph or len(self._in_place) == _MOST_GRAPHS_IN_PLACE:
            return None
        if not all(addresses) or any(address % BUFFER_ALIGNMENT for address in addresses):
            return None
        if len(self._sightings) > 64:
            self._sightings.clear()
        self._sightings[addresses] = self._sightings.get(addresses, 0) + 1
        if self._sightings[addresses] < _RUNS_BEFORE_CAPTURE:
            return None
        program, stream = self._program, self._executor.stream
        outside = dict(zip(program.inputs, addresses, strict=False))
        results = list(zip(program.outputs, addresses[len(program.inputs) :], strict=True))
        for y, address in results:
            if y.size == y.root.size:
                outside.setdefault(y.root, address)
        launches = [
            self._bind(step, outside)
            if any(x.root in outside for x in step.partition.operands)
            else launch
            for step, launch in zip(program.steps, self.launches(), strict=True)
        ]
        for y, address in results:
            if (source := self._address(y, outside)) != address:
                launches.append(
                    functools.partial(memory.copy, stream, address, source, y.type.nbytes)
                )
        graph = self._in_place[addresses] = stream.capture(launches)
        return graph
