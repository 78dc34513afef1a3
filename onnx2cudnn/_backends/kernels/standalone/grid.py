"""What kernels with one thread for each element share."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2cudnn._backends.kernels.codegen.lanes import Lanes
from onnx2cudnn._backends.kernels.codegen.source import Source, register_type
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import Shape
from onnx2cudnn._program.kernel import Kernel

THREADS = 256


class Grid:
    """A kernel with one thread for each element of `shape`, laid out in `order`."""

    def __init__(self, source: Source, shape: Shape, order: Shape) -> None:
        self._source, self._count = source, math.prod(shape)
        index = source.thread_index(THREADS)
        source.line(f"if ({index} >= {source.size(self._count)}) return;")
        walked = source.unravel(index, [shape[axis] for axis in order])
        self.coordinates = [walked[order.index(axis)] for axis in range(len(shape))]

    def finish(self, stage: str) -> Kernel:
        source = self._source
        return source.finish(source.partition.kind, stage, -(-self._count // THREADS), THREADS)


def address(source: Source, value: Value, coordinates: Sequence[str]) -> str:
    pairs = zip(coordinates, value.layout.strides, strict=True)
    terms = [f"{coordinate} * {source.size(stride)}" for coordinate, stride in pairs if stride]
    return f"({source.pointer(value)} + ({' + '.join(terms) or 0}))"


def write(source: Source, y: Value, coordinates: Sequence[str], expression: str) -> None:
    lanes = Lanes(source, coordinates, None, 1)
    lanes.known[y] = lanes.declare(register_type(y), expression)
    lanes.store(y)
