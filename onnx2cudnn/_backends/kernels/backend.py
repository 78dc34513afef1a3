"""Runs any partition as a generated kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from onnx2cudnn._backends.base import Effort, Plan, numbered
from onnx2cudnn._backends.kernels import attention, depthwise, mapping, product, rows, standalone
from onnx2cudnn._backends.kernels.source import Generated, Operand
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


def generate(partition: Partition, effort: Effort, architecture: int = 90) -> list[Generated]:
    """The variants worth timing, likeliest first."""
    node, specialised = partition.anchor, effort.specialise
    if node and (generator := standalone.GENERATORS.get(type(node.op))):
        return [generator(partition, specialised)]
    if node and isinstance(node.op, ops.RowOp):
        return rows.variants(partition, specialised, effort.candidates)
    if node and isinstance(node.op, ops.Attention):
        counts = attention.warp_counts(node, specialised)[: effort.candidates]
        return [attention.generate(partition, specialised, warps) for warps in counts]
    if node and depthwise.accepts(node):
        tiles = depthwise.tiles(node, specialised)[: effort.candidates]
        return [depthwise.generate(partition, specialised, tile) for tile in tiles]
    if node and specialised and architecture >= 80 and (problem := product.problem_of(node)):
        tilings = product.tilings(problem, clusters=architecture >= 90)[
            : -(-effort.candidates // 2)
        ]
        return [product.generate(partition, problem, tiling) for tiling in tilings]
    return [mapping.generate(partition, specialised)]


class KernelBackend:
    def __init__(self, stream: Stream) -> None:
        nvrtc_version()
        self._stream = stream
        self._fault_memory = PinnedMemory(stream.gpu, 24)
        self._fault = self._fault_memory.view(TensorType(INT64, (3,)))
        self._fault[:] = 0

    def build(self, partition: Partition, effort: Effort) -> list[Plan]:
        return numbered(map(self.plan, generate(partition, effort, self._stream.gpu.architecture)))

    def restore(self, partition: Partition, effort: Effort, recipe: Any) -> Plan:
        return self.plan(generate(partition, effort, self._stream.gpu.architecture)[int(recipe)])

    def plan(self, generated: Generated) -> Plan:
        kernel = load_kernel(self._stream.gpu, generated.code, generated.shared_bytes)

        def bind(addresses: Sequence[int], workspace: int) -> Launch:
            own = {"fault": self._fault_memory.address, "workspace": workspace}
            arguments = [
                addresses[x.position]
                if isinstance(x, Operand)
                else own[x]
                if isinstance(x, str)
                else x
                for x in generated.arguments
            ]
            return kernel.bind(self._stream, generated.blocks, generated.threads, arguments)

        plans = [*map(self.plan, generated.earlier), Plan(generated.label, bind)]
        joined = functools.reduce(Plan.followed_by, plans)
        return Plan(generated.label, joined.bind, generated.workspace_bytes, generated.restaged)

    def raise_fault(self) -> None:
        """Raises what a kernel has reported since the last call. The stream must be idle."""
        if self._fault[0]:
            _, index, size = self._fault.tolist()
            self._fault[0] = 0
            raise InputError(f"index {index} is out of range for an axis of size {size}")

    def close(self) -> None:
        self._fault_memory.close()
