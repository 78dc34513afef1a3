"""Runs programs on a GPU: one arena, one stream, and one CUDA graph for each program."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakSet

import numpy as np

from onnx2cudnn._backends.choice import Step
from onnx2cudnn._backends.selection import Progress, Selector
from onnx2cudnn._device import memory, nvtx
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.gpu import CapturedGraph, Event, Gpu, Launch, Stream
from onnx2cudnn._device.memory import DeviceMemory, MemoryPool
from onnx2cudnn._device.staging import Staging
from onnx2cudnn._errors import Error, InputError
from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._options import Options
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn._runtime import linking
from onnx2cudnn._runtime.executor import Tensor, WeightStore
from onnx2cudnn._runtime.linking import LinkedProgram
from onnx2cudnn._runtime.program import Program

# A program that was loaded in a hurry is captured once it has run this often.
_RUNS_BEFORE_CAPTURE = 2
_MOST_GRAPHS_IN_PLACE = 8
# An arena that must grow takes at least this, since each move makes every program bind anew.
_LEAST_GROWN_ARENA = 32 << 20


class GpuExecutor:
    predicts = False

    def __init__(self, gpu: Gpu, options: Options, progress: Progress | None) -> None:
        self.gpu, self.stream, self._progress = gpu, Stream(gpu), progress
        self.options = options
        with gpu:
            self._selector = Selector(self.stream, options)
        self.saved = self._selector._saved
        self.weights: WeightStore[DeviceMemory] = WeightStore(
            functools.partial(memory.upload, self.stream)
        )
        self._arena: DeviceMemory | None = None
        self._executables: WeakSet[_GpuExecutable] = WeakSet()
        self.pool = MemoryPool(self.stream)
        self._staging = Staging(self.stream)
        self._left_running = False  # whether a run has returned that no one has waited for

    def __enter__(self) -> None:
        self.gpu.__enter__()

    def __exit__(self, *_: object) -> None:
        self.gpu.__exit__()

    @nvtx.ranged("select plans")
    def select(self, partitions: Sequence[Partition], hurried: bool) -> list[Step]:
        return self._selector.select(partitions, hurried, self._progress)

    def load(self, program: Program, capture: bool) -> _GpuExecutable:
        executable = _GpuExecutable(self, program, hurried=not capture)
        self._executables.add(executable)
        return executable

    def arena(self, nbytes: int, more_to_come: bool = False) -> int:
        """The address of the arena, grown to `nbytes`. Moving it unbinds every program."""
        if self._arena and more_to_come:  # better now, while few programs are bound
            nbytes = max(nbytes, _LEAST_GROWN_ARENA)
        if self._arena is None or self._arena.nbytes < nbytes:
            had = self._arena.nbytes if self._arena else 0
            roomier = had and max(min(had * 3 // 2, had + (256 << 20)), _LEAST_GROWN_ARENA)
            self._release_arena()
            self._arena = DeviceMemory(self.gpu, max(nbytes, roomier))
        return self._arena.address

    def _release_arena(self) -> None:
        if self._left_running:
            self.stream.synchronize()
        for executable in self._executables:
            executable.unbind()
        arena, self._arena = self._arena, None
        if arena:
            arena.close()

    def write(self, address: int, tensor: Tensor) -> None:
        if isinstance(tensor, DeviceArray):
            memory.copy(self.stream, address, tensor._address, tensor._type.nbytes)
        elif tensor.size:
            self._staging.upload(address, tensor)

    def read(self, sources: Sequence[tuple[int, TensorType]]) -> list[Array]:
        transfers = [(address, np.empty(type.shape, type.dtype)) for address, type in sources]
        self.read_into(transfers)
        return [array for _, array in transfers]

    def read_into(self, transfers: Sequence[tuple[int, Array]]) -> None:
        self._staging.download(transfers)
        self._raise_fault()

    def allocate(self, type: TensorType) -> DeviceArray:
        loan = self.pool.take(type.nbytes)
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
        self._staging.drain()
        self._raise_fault()

    def leave_running(self) -> Event:
        """Ends a run without waiting. A later call raises its fault."""
        self._left_running = True
        return self.stream.mark()

    def poll(self) -> None:
        """Raises a fault that a run left running has met by now."""
        if self._left_running:
            try:
                self._selector.kernels.raise_fault()
            except InputError as fault:
                self._left_running = False
                raise InputError(f"{fault}, in an earlier run on a stream") from None

    def abandon(self) -> None:
        """Waits for a failed run, and forgets its fault unless that may be an earlier run's."""
        with suppress(Error):
            self._staging.drain()
            if not self._left_running:
                self._selector.kernels.raise_fault()

    def _raise_fault(self) -> None:
        uncertain, self._left_running = self._left_running, False
        try:
            self._selector.kernels.raise_fault()
        except InputError as fault:
            where = ", perhaps in an earlier run on a stream" if uncertain else ""
            raise InputError(f"{fault}{where}") from None

    def close(self) -> None:
        self._release_arena()
        for weight in self.weights.drain():
            weight.close()
        self._staging.close()
        self._selector.close()
        self.stream.close()
        self.pool.clear()


class _GpuExecutable:
    """Inputs and outputs are copied to and from the arena, so that one graph serves any caller.

    Device tensors that keep coming at the same addresses, as caching allocators make them, get a
    graph of their own that reads and writes them in place.
    """

    def __init__(self, executor: GpuExecutor, program: Program, hurried: bool) -> None:
        self._executor, self._hurried = executor, hurried
        self._program: Program | LinkedProgram = program
        self._runs_before_capture = _RUNS_BEFORE_CAPTURE if hurried else 1
        self._types = [y.type for y in program.outputs]
        self._bases: list[int] = []
        self._inputs: list[int] = []
        self._outputs: list[int] = []
        self._launches: list[Launch] | None = None
        self._graph: CapturedGraph | None = None
        self._sightings: dict[tuple[int, ...], int] = {}
        self._in_place: dict[tuple[int, ...], CapturedGraph] = {}

    def unbind(self) -> None:
        graphs = [self._graph, *self._in_place.values()]
        self._launches, self._graph, self._in_place = None, None, {}
        for graph in filter(None, graphs):
            graph.close()

    def launches(self) -> list[Launch]:
        """One for each step."""
        return self._bind_all() if self._launches is None else self._launches

    def _linked(self) -> LinkedProgram:
        """Linking uploads the weights, so it waits for the first run."""
        if isinstance(self._program, Program):
            self._program = LinkedProgram(self._program, self._executor.weights)
        return self._program

    @nvtx.ranged("upload and bind")
    def _bind_all(self) -> list[Launch]:
        program = self._linked()
        arena = self._executor.arena(program.arena_bytes, more_to_come=self._hurried)
        bases = self._bases = program.bases(arena)
        self._inputs = linking.addresses(program.inputs, bases)
        self._outputs = linking.addresses(program.outputs, bases)
        self._launches = [call.bind(bases) for call in program.calls]
        return self._launches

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
        program, stream = self._linked(), self._executor.stream
        moved = program.stand_ins(addresses)
        bases = [moved.get(i, address) for i, address in enumerate(self._bases)]
        launches = [
            call.bind(bases) if any(base in moved for base, _ in call.operands) else launch
            for call, launch in zip(program.calls, self.launches(), strict=True)
        ]
        sources, targets = linking.addresses(program.outputs, bases), addresses[len(self._inputs) :]
        launches += [
            functools.partial(memory.copy, stream, target, source, type.nbytes)
            for source, target, type in zip(sources, targets, self._types, strict=True)
            if source != target
        ]
        graph = self._in_place[addresses] = stream.capture(launches)
        return graph
