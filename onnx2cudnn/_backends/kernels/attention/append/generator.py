"""One range of blocks for each result. A thread computes a few adjacent elements of it."""

from __future__ import annotations

import math

from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, place, runs
from onnx2cudnn._backends.kernels.codegen.source import Source
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import known_factor
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.types import with_axis
from onnx2cudnn._program.kernel import Kernel

_THREADS, _WIDEST = 128, 4


def generate(partition: Partition, specialised: bool) -> Kernel:
    source, blocks = Source(partition, specialised), 0
    for y in partition.outputs:
        assert y.node
        append = y.node if isinstance(y.op, ops.Append) else None
        x = append.inputs[1] if append else y
        walked = runs(x.shape, range(x.rank), None)
        is_row = append and walked and walked[-1].axis <= _axis(append)
        width = math.gcd(known_factor(walked[-1].size), _WIDEST) if walked and not is_row else 1
        index = source.let(
            f"(Index(blockIdx.x) - {source.size(blocks)}) * {_THREADS} + threadIdx.x"
        )
        with source.block(f"if ({index} >= 0 && {index} < {source.size(x.size // width)})"):
            coordinates = ["0"] * x.rank
            place(source, coordinates, index, walked, width)
            lanes = Lanes(source, coordinates, walked[-1].axis if walked else None, width)
            if append:
                _append(lanes, append)
            else:
                lanes.store(y)
        blocks += -(-x.size // width // _THREADS)
    return source.finish("append", "rows", blocks, _THREADS)


def _axis(append: Node) -> int:
    assert isinstance(append.op, ops.Append)
    return append.op.axis


def _append(lanes: Lanes, node: Node) -> None:
    source, axis, (past, new, *starts) = lanes.source, _axis(node), node.inputs
    if starts:
        sample = [lanes.coordinates[0]] + ["0"] * (starts[0].rank - 1)
        start = source.let(f"{Lanes(source, (), None, 1).read(starts[0], sample, None)}[0]")
    else:
        start = source.size(past.shape[axis])
    _store(lanes, node, lanes.get(new), f"{start} + {lanes.coordinates[axis]}")


def _store(lanes: Lanes, node: Node, registers: str, row: str) -> None:
    """Into a row of the cache, seen with its last axes as the new rows have theirs."""
    y, new, axis = node.output, node.inputs[1], _axis(node)
    shape = with_axis(new.shape, axis, y.shape[axis])
    inner = y.layout._replace(strides=y.layout.strides[axis + 1 :])
    within = inner.reshaped(y.shape[axis + 1 :], shape[axis + 1 :])
    assert within
    layout = y.layout._replace(strides=y.layout.strides[: axis + 1] + within.strides)
    coordinates = [*lanes.coordinates[:axis], lanes.source.let(row), *lanes.coordinates[axis + 1 :]]
    address = lanes.address(y, coordinates, lanes.axis, layout)
    lanes.source.line(f"store({registers}, {address});")
