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
from onnx2cudnn._ir.types import (
    INT64,
    TensorType,
)
from onnx2cudnn._partition.partition import Partition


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
        on_wgmma = specialised and architecture == wgmma.ARCHITECTURE
        kernels = attention.short_variants(partition) if on_wgmma else []
        counts = attention.warp_counts(node, specialised)
        kernels += [attention.generate(partition, specialised, warps) for warps in counts]
        return kernels[: effort.candidates]
    if node and isinstance(node.op, ops.Recurrent):
        return lstm.variants(partition, -(-effort.candidates // 2), clusters=architecture >= 90)
    if node and depthwise.accepts(node):
        tiles = depthwise.tiles(node, specialised)[: effort.candidates]
        return [depthwise.generate(partition, specialised, tile) for tile in tiles]
    if node and specialised and architecture >= 80 and (problem := product.problem_of(node)):
        return _products(
            partition, problem, -(-effort.candidates // 2), architecture, multiprocessors
        )
    return [mapping.generate(partition, specialised)]


def _products(
    partition: Partition, problem: Problem, most: int, architecture: int, multiprocessors: int
) -> list[Generated]:
    if patches := stem.tilings(problem):
        return [stem.generate(partition, problem, tiling) for tiling in patches[:most]]
    kernels = []
    if architecture == wgmma.ARCHITECTURE and (
        work := pipeline.work_of(partition, multiprocessors)
    ):
        kernels = [pipeline.generate(partition, work, tiling) for tiling in tilings(work)[:most]]
    if not kernels or product.could_win(partition):
        others = product.tilings(problem, clusters=architecture >= 90)[:most]
        kernels += [product.generate(partition, problem, tiling) for tiling in others]
    return kernels


class KernelBackend:
    def __init__(self, stream: Stream) -> None:
        nvrtc_version()
        self._stream, gpu = stream, stream.gpu
        self._target = gpu.architecture, gpu.attribute("MULTIPROCESSOR_COUNT")
        self._fault_memory = PinnedMemory(gpu, 24)
        self._fault = self._fault_memory.view(TensorType(INT64, (3,)))
        self._fault[:] = 0

    def build(self, partition: Partition, effort: Effort) -> list[Plan]:
        return [*map(self.plan, generate(partition, effort, *self._target))]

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
        return Plan(
            label, bind, generated.workspace_bytes, generated.restaged, lambda: label, turned
        )

    def raise_fault(self) -> None:
        """Raises what a kernel has reported since the last call. The stream must be idle."""
        if self._fault[0]:
            _, index, size = self._fault.tolist()
            self._fault[0] = 0
            raise InputError(f"index {index} is out of range for an axis of size {size}")

    def close(self) -> None:
        self._fault_memory.close()
