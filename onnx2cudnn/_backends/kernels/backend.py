"""Runs any partition as a generated kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from onnx2cudnn._backends.base import Effort, Plan, in_turn
from onnx2cudnn._backends.kernels import (
    attention,
    depthwise,
    lstm,
    mapping,
    pipeline,
    product,
    rows,
    standalone,
    stem,
    wgmma,
)
from onnx2cudnn._backends.kernels.pipeline_tilings import tilings
from onnx2cudnn._backends.kernels.product import Problem
from onnx2cudnn._backends.kernels.source import Argument, Generated, Operand
from onnx2cudnn._device.gpu import Launch, Stream
from onnx2cudnn._device.kernel import load_kernel, nvrtc_version
from onnx2cudnn._device.memory import PinnedMemory
from onnx2cudnn._errors import InputError
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.types import INT64, TensorType
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn._threads import COMPILING, thread_pool

_TOO_SMALL_FOR_WGMMA = 1 << 25  # multiply-adds, below which setting up its pipeline may not pay


def generate(
    partition: Partition, effort: Effort, architecture: int = 90, multiprocessors: int = 132
) -> list[Generated]:
    """The variants worth timing, likeliest first. Their labels tell them apart."""
    node, specialised = partition.anchor, effort.specialise
    if node and (generator := standalone.GENERATORS.get(type(node.op))):
        return [generator(partition, specialised)]
    if node and isinstance(node.op, ops.RowOp):
        return rows.variants(partition, specialised, effort.candidates)
    if node and isinstance(node.op, ops.Attention):
        if specialised and beats_libraries(partition, architecture):
            return attention.short_variants(partition)[: effort.candidates]
        counts = attention.warp_counts(node, specialised)
        return [attention.generate(partition, specialised, n) for n in counts[: effort.candidates]]
    if node and isinstance(node.op, ops.Recurrent):
        return lstm.variants(partition, -(-effort.candidates // 2), clusters=architecture >= 90)
    if node and depthwise.accepts(node):
        tiles = depthwise.tiles(node, specialised, multiprocessors)[: effort.candidates]
        return [depthwise.generate(partition, specialised, tile) for tile in tiles]
    if node and specialised and architecture >= 80 and (problem := product.problem_of(node)):
        return _products(partition, problem, effort.candidates, architecture, multiprocessors)
    return [mapping.generate(partition, specialised)]


def _products(
    partition: Partition, problem: Problem, count: int, architecture: int, multiprocessors: int
) -> list[Generated]:
    if patches := stem.tilings(problem):
        return [stem.generate(partition, problem, t) for t in patches[: -(-count // 2)]]
    work = architecture == wgmma.ARCHITECTURE and pipeline.work_of(partition, multiprocessors)
    if not work:
        plain, pipelined = -(-count // 2), []
    else:
        plain = count // 3 if problem.m * problem.n * problem.k <= _TOO_SMALL_FOR_WGMMA else 0
        ranked = tilings(work)[: -(-(count - plain) * 2 // 3)]
        pipelined = [pipeline.generate(partition, work, tiling) for tiling in ranked]
    others = product.tilings(problem, clusters=architecture >= 90)[:plain] if plain else []
    return pipelined + [product.generate(partition, problem, tiling) for tiling in others]


def beats_libraries(partition: Partition, architecture: int) -> bool:
    """Whether there is a tensor core kernel that has nearly always timed quicker than they."""
    node = partition.nodes[0]
    if architecture != wgmma.ARCHITECTURE:
        return False
    if isinstance(node.op, ops.Attention):
        return attention.is_short(node)
    problem = product.problem_of(node)
    return bool(problem and (stem.tilings(problem) or pipeline.work_of(partition)))


class KernelBackend:
    def __init__(self, stream: Stream) -> None:
        nvrtc_version()
        self._stream, gpu = stream, stream.gpu
        self._target = gpu.architecture, gpu.attribute("MULTIPROCESSOR_COUNT")
        self._fault_memory = PinnedMemory(gpu, 24)
        self._fault = self._fault_memory.view(TensorType(INT64, (3,)))
        self._fault[:] = 0
        self._compilers = thread_pool(COMPILING)

    def build(self, partition: Partition, effort: Effort) -> list[Plan]:
        variants = generate(partition, effort, *self._target)
        return [*(self._compilers.map if len(variants) > 1 else map)(self.plan, variants)]

    def restore(self, partition: Partition, effort: Effort, recipe: Any) -> Plan:
        by_label = {kernel.label: kernel for kernel in generate(partition, effort, *self._target)}
        return self.plan(by_label[recipe])

    def plan(self, generated: Generated) -> Plan:
        kernels = [
            (each, load_kernel(self._stream.gpu, each.code, each.shared_bytes))
            for each in (*generated.earlier, generated)
        ]

        def bind(addresses: Sequence[int], workspace: int, backwards: int = 0) -> Launch:
            own = {
                "fault": self._fault_memory.address,
                "workspace": workspace,
                "backwards": backwards,
            }

            def resolved(x: Argument, repetition: int) -> int | bytes:
                if isinstance(x, Operand):
                    return x.map.encoded(addresses[x.position]) if x.map else addresses[x.position]
                return own.get(x, repetition) if isinstance(x, str) else x

            return in_turn(
                [
                    kernel.bind(
                        self._stream,
                        each.blocks,
                        each.threads,
                        [resolved(x, i) for x in each.arguments],
                    )
                    for each, kernel in kernels
                    for i in range(each.repetitions)
                ]
            )

        label = generated.label
        turned = (
            functools.partial(bind, backwards=1) if "backwards" in generated.arguments else None
        )
        sizes = generated.workspace_bytes, generated.restaged
        return Plan(label, bind, *sizes, lambda: label, turned, generated.overwritable)

    def raise_fault(self) -> None:
        """Raises what a kernel has reported since the last call. The stream must be idle."""
        if self._fault[0]:
            _, index, size = self._fault.tolist()
            self._fault[0] = 0
            raise InputError(f"index {index} is out of range for an axis of size {size}")

    def close(self) -> None:
        self._compilers.shutdown(cancel_futures=True)
        self._fault_memory.close()
