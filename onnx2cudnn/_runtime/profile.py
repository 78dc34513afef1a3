"""Times each step where it stands in its program, and sets that against the card's roofline."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from onnx2cudnn._backends.effort import Effort
from onnx2cudnn._backends.family import Request
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device import memory
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.cuda_graph import Copy, CudaGraph, Series
from onnx2cudnn._device.gpu import Command
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.products import is_8_bit
from onnx2cudnn._ir.types import FLOAT16, FLOAT32, FLOATS, DType, TensorType
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._runtime.devices.base import Tensor
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._runtime.dry_run import WarmUp
from onnx2cudnn._runtime.programs.variants import Variant
from onnx2cudnn._util.errors import InputError

_WINDOW, _RUN_UP = 8, 2  # steps
_BUDGET_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2.0, 3, 15
_FEWEST_RUNS, _MOST_RUNS = 10, 50
_HEAD_START_SECONDS = 2e-4  # of queued work, so that the device never waits for the host
_COPIED_BYTES = 512 << 20
_PRODUCT = 8192, 4096, 4096


def count_flops(partition: Partition) -> int:
    """Two for each multiply-add of a GEMM. All else is bound by memory, and counts as none."""
    return sum(map(_flops, partition.anchors))


def _flops(node: Node) -> int:
    shapes, results = [x.shape for x in node.inputs], node.output.size
    match node.op:
        case ops.MatMul():
            return 2 * results * shapes[0][-1]
        case ops.Conv():
            return 2 * results * math.prod(shapes[1][1:])
        case ops.ConvTranspose():
            return 2 * node.inputs[0].size * math.prod(shapes[1][1:])
        case ops.Attention(causal=causal, window=window):
            (batch, heads, queries, width), (*_, keys, values) = shapes[0], shapes[2]
            seen = (min(i + 1, keys, window or keys) for i in range(queries))
            pairs = sum(seen) if causal else queries * keys
            return 2 * batch * heads * pairs * (width + values)
        case ops.Recurrent(lengths=lengths):
            return 2 * sum(lengths) * node.inputs[1].size
    return 0


def count_bytes(partition: Partition) -> int:
    """Each operand's distinct elements, once. A gather reads no more of a table than it gives."""
    elements = {x: x.layout.distinct(x.shape) for x in partition.operands}
    for node in partition.anchors:
        if node.op.kind == "gather" and (table := node.inputs[0]) in elements:
            elements[table] = min(elements[table], node.output.size)
    return sum(count * x.layout.dtype.itemsize for x, count in elements.items())


def product_partition(dtype: DType) -> Partition:
    rows, depth, columns = _PRODUCT
    a, b = (Value(TensorType(dtype, shape)) for shape in ((rows, depth), (depth, columns)))
    node = Node(ops.MatMul(), (a, b))
    for x in (a, b, node.output):
        x.layout = Layout.dense(dtype, x.shape)
    return Partition((node,), node.outputs, "")


class Profile(NamedTuple):
    steps: dict[Step, dict[str, float]]
    overhead_seconds: float  # that the run spends outside its steps


def measure(executor: WarmUp) -> Profile:
    """The programs that it has run, on what each was first fed."""
    profiler, steps, overhead = _Profiler(executor), dict[Step, dict[str, float]](), 0.0
    given = [x for fed in [*executor.first_inputs.values()][:1] for x in fed]
    is_on_host = DeviceArray not in map(type, given)
    for variant, fed in executor.first_inputs.items():
        assert variant.program
        if steps.keys().isdisjoint(variant.program.steps):  # as a loop may return to a bucket
            steps |= (own := executor.context.with_room(profiler.measure, variant, fed))
            to_host = is_on_host and variant is executor.last
            whole = executor.context.with_room(profiler.time_run, variant, fed, to_host)
            overhead += max(whole - sum(each["seconds"] for each in own.values()), 0)
    return Profile(steps, overhead)


def _without_caches(variant: Variant, inputs: Sequence[Tensor]) -> list[Tensor]:
    caches = {cache.position for cache in variant.linked.caches}
    return [x for position, x in enumerate(inputs) if position not in caches]


class _Profiler:
    def __init__(self, executor: WarmUp) -> None:
        context, self._binding = executor.context, executor.binding
        assert isinstance(context.device, CudaDevice)
        self._context, self._device, self._stream = context, context.device, context.device.stream
        self._flop_rates: dict[DType, float] = {}

    def measure(self, variant: Variant, inputs: Sequence[Tensor]) -> dict[Step, dict[str, float]]:
        assert variant.program
        measured, times = {}, self._time_steps(variant, inputs)
        for step, seconds in zip(variant.program.steps, times, strict=True):
            exact = step.partition.with_sizes(variant.sizes.of) if variant.sizes else step.partition
            flops, nbytes = count_flops(exact), count_bytes(exact)
            computing = flops and flops / self._flop_rate_for(step.partition)
            measured[step] = {
                "seconds": seconds,
                "flops": flops,
                "bytes": nbytes,
                "floor_seconds": max(computing, nbytes / self._byte_rate),
            }
        return measured

    def time_run(self, variant: Variant, inputs: Sequence[Tensor], to_host: bool) -> float:
        """By the host's clock, with the copies of its inputs and outputs, and the wait for it."""
        binding, fed = self._binding(variant), _without_caches(variant, inputs)
        times: list[float] = []
        while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < 0.1):
            start = time.perf_counter()
            with suppress(InputError):  # an index out of range is only the dummy inputs' fault
                binding.run(fed, to_host, variant.extent)
            self._device.abandon()
            times.append(time.perf_counter() - start)
        return statistics.median(times[_FEWEST_RUNS // 2 :])  # the first build CUDA graphs

    def _time_steps(self, variant: Variant, inputs: Sequence[Tensor]) -> list[float]:
        """A step's time is what it adds to a CUDA graph of the few steps before it.

        Everything earlier runs first, untimed, so that caches and data are as in a real run. Events
        between the steps would keep them from overlapping, and whole prefixes are too noisy.
        """
        device, stream = self._device, self._stream
        binding, scratch = self._binding(variant), device.reserve(2)
        fed, spans = _without_caches(variant, inputs), [*binding.inputs]
        if binding.size_table and variant.extent:
            spans.append(binding.size_table)
            fed.append(binding.table_for(variant.extent))
        on_device = [device.stack([x]) for x in fed]
        feeds = [
            Copy(stream, scratch.address + 1, scratch.address, 1),  # so that no graph is empty
            *(
                Copy(stream, span.address, tensor._address, tensor._type.nbytes)
                for span, tensor in zip(spans, on_device, strict=True)
            ),
        ]
        commands: list[Command] = [Series(feeds), *binding.commands]

        def replaying(some: Sequence[Command]) -> closing[CudaGraph]:
            return closing(device.graph(some))

        for command in commands:
            command()
        times: list[float] = []
        with replaying(commands) as whole:
            total = min(stream.time(whole) for _ in range(_FEWEST_ROUNDS))
            affordable = int(_BUDGET_SECONDS / (total * len(commands)))
            rounds = min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS)
            for first in range(1, len(commands), _WINDOW):
                start = max(first - _RUN_UP, 0)
                shortfall = max(_HEAD_START_SECONDS - sum(times[: max(start - 1, 0)]), 0)
                with ExitStack() as graphs:
                    before: list[Command] = [whole] * math.ceil(shortfall / total)
                    if start:
                        before.append(graphs.enter_context(replaying(commands[:start])))
                    windows = [
                        graphs.enter_context(replaying(commands[start:end]))
                        for end in range(first, min(first + _WINDOW, len(commands)) + 1)
                    ]
                    times += self._increments(before, windows, rounds)
        device.abandon()  # an index out of range is only the dummy inputs' fault
        return times

    def _increments(
        self, before: Sequence[Command], windows: Sequence[Command], rounds: int
    ) -> list[float]:
        def timed(window: Command) -> float:
            for command in before:
                command()
            return self._stream.time(window)

        samples = [[*map(timed, windows)] for _ in range(1 + rounds)][1:]  # the first warms up
        medians = [*map(statistics.median, zip(*samples, strict=True))]
        return [max(longer - shorter, 0.0) for shorter, longer in itertools.pairwise(medians)]

    @functools.cached_property
    def _byte_rate(self) -> float:
        """Bytes read and written each second, by a copy far larger than the cache."""
        half = _COPIED_BYTES // 2
        with closing(self._device.reserve(_COPIED_BYTES)) as scratch:
            start = scratch.address
            copy = functools.partial(memory.copy, self._stream, start + half, start, half)

            def timed() -> float:
                copy()  # a head start
                return self._stream.time(copy)

            return _COPIED_BYTES / min(timed() for _ in range(_MOST_ROUNDS))

    def _flop_rate_for(self, partition: Partition) -> float:
        assert partition.anchor
        if is_8_bit(partition.anchor):  # tensor cores take twice as many of those in a cycle
            return 2 * self._flop_rate(FLOAT16)
        return self._flop_rate(_arithmetic(partition))

    def _flop_rate(self, dtype: DType) -> float:
        """That of a large cuBLASLt product of random numbers."""
        if dtype not in self._flop_rates:
            product, device = product_partition(dtype), self._device
            request = Request(product, device.target, self._context.engine.options, Effort(3, 0))
            plans = device.tuning_device.libraries["cublas"].build(request)
            with closing(device.tuning_device.stopwatch()) as stopwatch:
                times = stopwatch.time(product, plans)
            seconds = min(each for each in times if isinstance(each, float))
            self._flop_rates[dtype] = count_flops(product) / seconds
        return self._flop_rates[dtype]


def _arithmetic(partition: Partition) -> DType:
    """The type in which a partition's product multiplies."""
    assert partition.anchor
    stored = (x.layout.dtype for x in partition.anchor.inputs if not isinstance(x, Constant))
    return next((dtype for dtype in stored if dtype in FLOATS), FLOAT32)
