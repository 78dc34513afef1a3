"""A device that computes nothing. It records its work, and checks each read against the writes.

It takes the GPU's way through selection, linking, tuning and CUDA graphs, so that all of those can
be tested where there is no GPU. It has no libraries, so every step is a generated kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast

import numpy as np

from onnx2cudnn._backends.family import Backend, Library
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.budget import Budget
from onnx2cudnn._device.driver import OutOfMemory
from onnx2cudnn._device.gpu import Command, Gpu
from onnx2cudnn._device.target import H100, Target
from onnx2cudnn._device.tensor_map import MAP_BYTES, TensorMap
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._plan.tuning_device import Stopwatch, TuningDevice
from onnx2cudnn._program.kernel import Kernel
from onnx2cudnn._program.launch import WHOLE, Launch, Span
from onnx2cudnn._program.plan import NoPlan, Plan
from onnx2cudnn._runtime.devices.addresses import AddressSpace, Block
from onnx2cudnn._runtime.devices.base import DeviceGraph, Memory, Tensor


class Hazard(AssertionError):
    """A read of bytes that do not hold what the reader expects."""


class Event(NamedTuple):
    kind: Literal["upload", "load", "time", "launch", "graph", "replay"]
    subject: Kernel | Plan | Launch | None = None


class _Write(NamedTuple):
    start: int
    end: int
    tensor: int
    writer: str


@dataclass
class _Contents:
    """The writes to a block that are still whole."""

    is_arena: bool
    nbytes: int
    writes: list[_Write] = field(default_factory=list)


class RecordingDevice:
    name, identity = "recording", "the recording device"

    def __init__(
        self, target: Target = H100, memory_bytes: int = 80 << 30, memory_limit: int | None = None
    ) -> None:
        self.budget = Budget(memory_limit)
        self.target, self._memory_bytes = target, memory_bytes
        self.libraries: Mapping[Backend, Library] = {}
        self.events: list[Event] = []
        self.copied_bytes = 0  # of inputs
        self._memory: AddressSpace[_Contents] = AddressSpace(self.budget)

    @property
    def tuning_device(self) -> TuningDevice:
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    # Building

    def load(self, kernel: Kernel) -> None:
        self.events.append(Event("load", kernel))

    def machine_code(self, sources: Collection[str]) -> dict[str, bytes]:
        return {}

    def stopwatch(self) -> Stopwatch:
        return _Tie(self.events)

    # Memory

    @property
    def used_bytes(self) -> int:
        return self._memory.used_bytes

    def _block(self, nbytes: int, is_arena: bool) -> Block[_Contents]:
        if self.used_bytes + nbytes > self._memory_bytes:
            raise OutOfMemory(f"out of device memory: {nbytes:,} bytes are needed")
        return self._memory.add(nbytes, _Contents(is_arena, nbytes))

    def reserve(self, nbytes: int) -> Memory:
        return self._block(nbytes, is_arena=True)

    def upload(self, array: Array) -> Memory:
        block = self._block(array.nbytes, is_arena=False)
        self._record_write(_whole(block.address, array.nbytes), "an upload")
        self.events.append(Event("upload"))
        return block

    def allocate(self, type: TensorType) -> DeviceArray:
        block = self._block(type.nbytes, is_arena=False)
        return DeviceArray(cast(Gpu, None), block.address, type, block)

    def _record_write(self, span: Span, writer: str) -> None:
        contents, start = self._memory.find(span.start, span.nbytes)
        if span.nbytes:
            end, tensor = start + span.nbytes, span.tensor if contents.is_arena else WHOLE
            within = (w for w in contents.writes if w.start <= start and end <= w.end)
            if tensor == WHOLE and any(w.tensor == WHOLE for w in within):
                return
            contents.writes = [w for w in contents.writes if w.end <= start or end <= w.start]
            contents.writes.append(_Write(start, end, tensor, writer))

    def _check_read(self, span: Span, reader: str) -> None:
        contents, start = self._memory.find(span.start, span.nbytes)
        end = start + span.nbytes
        met = [write for write in contents.writes if write.start < end and start < write.end]
        if span.nbytes and not any(
            write.start <= start and end <= write.end and write.tensor in (WHOLE, span.tensor)
            for write in met
        ):
            found = f"last written by {met[-1].writer}" if met else "not written"
            raise Hazard(f"{reader} reads {span.nbytes} bytes at offset {start} that were {found}")

    # Work

    def encode(self, launch: Launch) -> Command:
        return functools.partial(self._carry_out, launch)

    def _carry_out(self, launch: Launch) -> None:
        self.events.append(Event("launch", launch))
        title = f"'{launch.title}'"
        if launch.sizes:  # such a kernel stops at the end of a caller's tensor
            reads, writes = (tuple(map(self._clipped, x)) for x in (launch.reads, launch.writes))
            launch = launch._replace(reads=reads, writes=writes)
        for span in filter(None, (*launch.reads, launch.sizes, launch.live)):
            self._check_read(span, title)
        for span in (launch.workspace, *launch.writes):
            self._record_write(span, title)
        # A kernel's reads and writes come in no set order, so it must not spoil its own operands.
        for position, span in enumerate((*launch.reads, *launch.writes, launch.workspace)):
            replaced = position == launch.plan.overwritable and span.start == launch.writes[0].start
            if not replaced:
                self._check_read(span, title)

    def encode_map(self, map: TensorMap, address: int) -> bytes:
        return bytes(MAP_BYTES)

    def _clipped(self, span: Span) -> Span:
        contents, start = self._memory.find(span.start)
        nbytes = span.nbytes if contents.is_arena else min(span.nbytes, contents.nbytes - start)
        return span._replace(nbytes=nbytes)

    def graph(self, commands: Sequence[Command]) -> DeviceGraph:
        self.events.append(Event("graph"))
        return _Graph(self.events, list(commands))

    def write(self, span: Span, tensor: Tensor) -> None:
        self._check_tensor(tensor)
        self._record_write(span, "an input's copy")
        self.copied_bytes += TensorType(tensor.dtype, tensor.shape).nbytes

    def write_adjacent(self, transfers: Sequence[tuple[Span, Array]]) -> None:
        for span, array in transfers:
            self.write(span, array)

    def clear(self, span: Span) -> None:
        self._record_write(span, "clearing")

    def read(self, transfers: Sequence[tuple[Span, Tensor]]) -> None:
        """The host gets zeros."""
        for span, tensor in transfers:
            self._check_read(span, "an output's copy")
            if isinstance(tensor, DeviceArray):
                self._record_write(_whole(tensor._address, tensor._type.nbytes), "an output's copy")
            else:
                tensor[...] = 0

    def _check_tensor(self, tensor: Tensor) -> None:
        if isinstance(tensor, DeviceArray):
            self._check_read(_whole(tensor._address, tensor._type.nbytes), "a copy")

    def to_host(self, tensor: Tensor) -> Array:
        self._check_tensor(tensor)
        return np.zeros(tensor.shape, tensor.dtype) if isinstance(tensor, DeviceArray) else tensor

    def to_host_later(self, tensor: Tensor) -> Callable[[], Array]:
        return self.to_host(tensor).copy

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        for tensor in tensors:
            self._check_tensor(tensor)
        result = self.allocate(TensorType(tensors[0].dtype, (len(tensors), *tensors[0].shape)))
        self._record_write(_whole(result._address, result._type.nbytes), "stacking")
        return result

    def finish(self) -> None:
        pass

    abandon = await_idle = trim = close = finish


def _whole(address: int, nbytes: int) -> Span:
    return Span(address, address, nbytes, WHOLE)


class _Tie:
    """A stopwatch on which all plans take as long, so that the likeliest wins."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events

    def time(self, partition: Partition, plans: Sequence[Plan]) -> list[float | NoPlan]:
        self._events += [Event("time", plan) for plan in plans]
        return [0.0] * len(plans)

    def close(self) -> None:
        pass


class _Graph:
    def __init__(self, events: list[Event], commands: list[Command]) -> None:
        self._events = events
        self._commands: list[Command] | None = commands

    def __call__(self) -> None:
        assert self._commands is not None, "a graph was launched after it was closed"
        self._events.append(Event("replay"))
        for command in self._commands:
            command()

    def close(self) -> None:
        self._commands = None
