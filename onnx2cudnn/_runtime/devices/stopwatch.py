"""Times plans as they will run, in a CUDA graph on random data, and checks that they agree."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Sequence
from contextlib import closing

import numpy as np

from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device import memory
from onnx2cudnn._device.budget import Budget
from onnx2cudnn._device.cuda_graph import CudaGraph, GpuCommand
from onnx2cudnn._device.driver import OutOfMemory
from onnx2cudnn._device.gpu import Command, Stream
from onnx2cudnn._device.memory import DeviceMemory
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT
from onnx2cudnn._ir.types import INT64, Array, TensorType, round_up
from onnx2cudnn._program.plan import NoPlan, Plan
from onnx2cudnn._program.size_table import map_offset, table_type, with_maps
from onnx2cudnn._runtime.devices.encoding import Encoder
from onnx2cudnn._util.errors import DeviceError

_LAUNCHES = 8
_ROUNDS = 3
_NOISE_BYTES = 1 << 20
_CHECKED_ELEMENTS = 1 << 15
_LARGEST_DISAGREEMENT = 0.03


def _footprint(x: Value) -> int:
    low, high = x.layout.reach(x.shape)
    return round_up((high - low + 1) * x.layout.dtype.itemsize, BUFFER_ALIGNMENT)


def _table_bytes(partition: Partition, plan: Plan) -> int:
    bucket = partition.bucket
    return table_type(len(bucket.scope.slots), len(plan.sized_maps)).nbytes if bucket else 0


@functools.cache
def _noise() -> Array:
    """Bits that are small, finite numbers as any float type. Larger ones make an RNN chaotic."""
    return np.random.default_rng(0).uniform(-0.06, 0.06, _NOISE_BYTES // 2).astype(np.float16)


def _agree(result: Array, reference: Array) -> bool:
    finite = np.isfinite(reference)
    got, expected = result[finite].astype(np.float64), reference[finite].astype(np.float64)
    return bool(
        np.square(got - expected).sum() <= _LARGEST_DISAGREEMENT**2 * np.square(expected).sum()
    )


class CudaStopwatch:
    """The autotuner's timer. It holds scratch memory until `close`."""

    def __init__(self, stream: Stream, encoder: Encoder, budget: Budget) -> None:
        self._stream, self._encoder, self._budget = stream, encoder, budget
        self._scratch: DeviceMemory | None = None
        self._references: dict[Hashable, Array] = {}

    def _fresh_scratch(self, nbytes: int) -> int:
        if self._scratch is None or self._scratch.nbytes < nbytes:
            self.close()
            rounded = round_up(nbytes, _NOISE_BYTES)
            self._scratch = DeviceMemory(self._stream.gpu, rounded, self._budget)
        base = self._scratch.address
        memory.copy(self._stream, base, _noise().ctypes.data, filled := _NOISE_BYTES)
        while (count := min(filled, nbytes - filled)) > 0:
            memory.copy(self._stream, base + filled, base, count)
            filled += count
        return base

    def time(self, partition: Partition, plans: Sequence[Plan]) -> list[float | NoPlan]:
        """The seconds that each plan takes, or how it failed.

        The first plan that runs is the reference, as it is what would run without tuning.
        """
        true = partition.at_example
        least = sum(map(_footprint, true.operands))
        fitting = [plan for plan in plans if self._fits(least + plan.workspace_bytes)] or plans
        table_bytes = round_up(max(_table_bytes(partition, p) for p in plans), BUFFER_ALIGNMENT)
        most = max(p.workspace_bytes for p in fitting)
        operand_sets, table = self._lay_out(true, table_bytes + most)
        results: list[float | NoPlan] = []
        best = math.inf
        for plan in plans:
            if plan not in fitting:
                results.append(NoPlan(f"'{plan.engine}' needs more than memory_limit leaves"))
                continue
            try:
                commands = self._encode(partition, plan, operand_sets, table, table + table_bytes)
                self._check(partition, plan, commands[0], result_address=operand_sets[0][-1])
            except OutOfMemory:
                raise
            except DeviceError as error:  # cuDNN's RNN algorithms say only now that they don't fit
                self._stream.synchronize()  # raises if the failure has spoilt the context
                results.append(NoPlan(f"'{plan.engine}' was dropped: {error}"))
            else:
                results.append(seconds := self._seconds(commands, best))
                best = min(best, seconds)
        return results

    def _encode(
        self,
        partition: Partition,
        plan: Plan,
        operand_sets: Sequence[Sequence[int]],
        table: int,
        workspace: int,
    ) -> list[GpuCommand]:
        """A sized partition runs at its bucket's example, whose sizes this writes to `table`."""
        if not partition.bucket:
            return [
                self._encoder.encode(plan, each, workspace, is_trial=True) for each in operand_sets
            ]
        sizes = partition.bucket.example
        numbers = np.array(sizes.shape(sizes.scope.slots), INT64)
        maps = [each.at(sizes).encoded(operand_sets[0][at]) for at, each in plan.sized_maps]
        content = with_maps(numbers, maps)
        memory.copy(self._stream, table, content.ctypes.data, content.nbytes)
        # Its kernels add an offset that is symbolic themselves.
        leads = [
            sizes.of(x.layout.offset) * x.layout.dtype.itemsize * is_symbolic([x.layout.offset])
            for x in partition.operands
        ]
        tables = {"size_table": table, "tensor_maps": table + map_offset(len(numbers), 0)}
        return [
            self._encoder.encode(
                plan, [*map(operator.sub, each, leads)], workspace, False, is_trial=True, **tables
            )
            for each in operand_sets
        ]

    def _fits(self, nbytes: int) -> bool:
        return self._budget.has_room_for(nbytes - (self._scratch.nbytes if self._scratch else 0))

    def _lay_out(self, partition: Partition, workspace_bytes: int) -> tuple[list[list[int]], int]:
        """The operands' addresses for each launch, and the workspace's.

        Each launch has weights of its own, since in a model they are seldom in the cache,
        unless the session's limit has no room for those.
        """
        operands = partition.operands
        copies = [_LAUNCHES if isinstance(x, Weight) else 1 for x in operands]
        sizes = [_footprint(x) * count for x, count in zip(operands, copies, strict=True)]
        if not self._fits(sum(sizes) + workspace_bytes):
            copies, sizes = [1] * len(operands), [*map(_footprint, operands)]
        *starts, end = itertools.accumulate(sizes, initial=0)
        base = self._fresh_scratch(end + workspace_bytes)

        def address(x: Value, start: int, copy: int) -> int:
            lowest = x.layout.reach(x.shape)[0] * x.layout.dtype.itemsize
            return base + start + copy * _footprint(x) - lowest

        places = list(zip(operands, starts, copies, strict=True))
        operand_sets = [
            [address(x, start, launch % count) for x, start, count in places]
            for launch in range(_LAUNCHES)
        ]
        valid = {x: np.full(x.size, most) for x, most in partition.lengths.items()}
        for x, size in partition.indices.items():
            valid[x] = np.arange(x.layout.reach(x.shape)[1] + 1) % size
        for x, numbers in valid.items():
            content = numbers.astype(x.layout.dtype)
            for at in {each[operands.index(x)] for each in operand_sets}:
                memory.copy(self._stream, at, content.ctypes.data, content.nbytes)
        return operand_sets, base + end

    def _check(
        self, partition: Partition, plan: Plan, command: Command, result_address: int
    ) -> None:
        """Runs a plan, and compares the end of its result with the first plan's."""
        y = partition.at_example.outputs[-1]
        sample = TensorType(y.layout.dtype, (min(y.size, _CHECKED_ELEMENTS),))
        address = result_address + (y.size - sample.size) * sample.dtype.itemsize
        memory.fill(self._stream, address, 0xFF, sample.nbytes)  # NaN, unless it is written
        command()
        result = memory.download(self._stream, address, sample)
        meaning = partition.signature, tuple(plan.restaged.items())
        if not _agree(result, self._references.setdefault(meaning, result)):
            raise DeviceError("its numbers disagree with the first candidate's")

    def _seconds(self, commands: Sequence[GpuCommand], best: float) -> float:
        stream = self._stream
        # Another process may take the GPU for a while, so one slow launch proves nothing.
        hopeless = 4 * best + 2e-4
        if all((once := stream.time(command)) > hopeless for command in commands[:_ROUNDS]):
            return once
        with closing(CudaGraph(stream, commands)) as replay:
            replay()
            return min(stream.time(replay) for _ in range(_ROUNDS)) / len(commands)

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()
            self._scratch = None
