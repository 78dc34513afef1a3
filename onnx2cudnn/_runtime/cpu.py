"""Runs a program in NumPy, with the GPU's layouts, storage types and arena offsets."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnx2cudnn._backends.choice import Step
from onnx2cudnn._backends.selection import predict
from onnx2cudnn._errors import DeviceError
from onnx2cudnn._ir.constants import Constant, Weight
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import Array, compute_dtype, inverse
from onnx2cudnn._options import Options
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn._runtime.executor import Tensor, WeightStore
from onnx2cudnn._runtime.program import Program


class CpuExecutor:
    predicts = True

    def __init__(self, options: Options) -> None:
        self.options = options
        self._weights: WeightStore[Array] = WeightStore(lambda array: array)
        self._arena: Array = np.empty(0, np.uint8)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def select(self, partitions: Sequence[Partition], hurried: bool) -> list[Step]:
        return predict(partitions, self.options, hurried)

    def load(self, program: Program, capture: bool) -> _CpuExecutable:
        return _CpuExecutable(self, program)

    def to_host(self, tensor: Tensor) -> Array:
        return np.asarray(tensor)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return np.stack([*map(self.to_host, tensors)])

    def finish(self) -> None:
        pass

    def close(self) -> None:
        self._weights.drain()
        self._arena = np.empty(0, np.uint8)

    def view(self, program: Program, value: Value) -> Array:
        if isinstance(value, Constant):
            return value.array
        layout = value.layout
        if isinstance(value, Weight):
            return self._weights.get(value.constant, layout).transpose(inverse(layout.order))
        if self._arena.size < program.arena_bytes:
            try:
                self._arena = np.empty(program.arena_bytes, np.uint8)
            except (MemoryError, ValueError):
                raise DeviceError(
                    f"out of memory: {program.arena_bytes:,} bytes are needed"
                ) from None
        strides = [stride * layout.dtype.itemsize for stride in layout.strides]
        return np.ndarray(value.shape, layout.dtype, self._arena, program.offset(value), strides)


@dataclass(frozen=True)
class _CpuExecutable:
    executor: CpuExecutor
    program: Program

    def run(self, inputs: Sequence[Tensor], to_host: bool) -> Sequence[Tensor]:
        for _ in self.steps(inputs):
            pass
        return [self.executor.view(self.program, y).copy() for y in self.program.outputs]

    def steps(self, inputs: Sequence[Tensor]) -> Iterator[Step]:
        """Pauses after each step."""
        view = functools.partial(self.executor.view, self.program)
        for x, array in zip(self.program.inputs, inputs, strict=True):
            view(x)[...] = array
        for step in self.program.steps:
            computed: dict[Value, Array] = {}
            for node in step.partition.nodes:
                operands = [computed[x] if x in computed else view(x) for x in node.inputs]
                dtypes = [compute_dtype(y.dtype) for y in node.outputs]
                computed.update(zip(node.outputs, node.op.run(operands, dtypes), strict=True))
            with np.errstate(over="ignore", invalid="ignore"):
                for y in step.partition.outputs:
                    view(y)[...] = computed[y]
            yield step
