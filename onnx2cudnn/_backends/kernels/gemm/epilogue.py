"""Writes what a GEMM kernel is called with: its constants, its prologue and its epilogue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, place, runs
from onnx2cudnn._backends.kernels.codegen.mma import arithmetic
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type, register_type
from onnx2cudnn._backends.kernels.gemm.problem import Problem, stored_input
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.products import channel_axis


def lanes_at(source: Source, x: Value, axis: int, width: int, operands: Sequence[Value]) -> Lanes:
    """The lanes from row `m` and column `n` on, of a GEMM's input or its result."""
    coordinates = ["n" if i == axis else "0" for i in range(x.rank)]
    rows = runs(x.shape, (i for i in range(x.rank) if i != axis), operands)
    place(source, coordinates, "m", rows, 1)
    return Lanes(source, coordinates, axis, width)


def lanes_at_result(source: Source, width: int) -> Lanes:
    node, operands = source.partition.anchors[0], source.partition.epilogue_operands
    return lanes_at(source, node.output, channel_axis(node), width, operands)


def declare(source: Source, problem: Problem, tiling: Mapping[str, int]) -> str:
    """Declares the `Problem` and the `Tiling` of a kernel on mma, and gives the problem."""
    node = source.partition.anchors[0]
    types = arithmetic(*(x.layout.dtype for x in node.inputs[:2])), register_type(node.output)
    source.constants("Tiling", tiling, "using Arithmetic = {}; using Acc = {};".format(*types))
    return source.constants("Problem", problem._asdict())


def write_prologue(source: Source) -> str:
    """A function that makes eight stored inputs into the GEMM's, in their place."""
    partition = source.partition
    x, stored = partition.anchors[0].inputs[0], stored_input(partition)
    read = {operand for node in partition.prologue for operand in node.inputs}
    operands = [each for each in partition.inputs if each in read and each is not stored]
    parameters = f"Index m, Index n, {c_type(x.layout.dtype)}* inputs"
    with source.block(f"auto prologue = [&]({parameters})", "};"):
        lanes = lanes_at(source, x, channel_axis(partition.anchors[0]), 8, operands)
        lanes.known[stored] = lanes.declare(register_type(stored))
        source.line(f"load({lanes.known[stored]}, inputs);")
        source.line(f"store({lanes.get(x)}, inputs);")
    return "prologue"


def write_epilogue(source: Source, width: int) -> str:
    """An `Epilogue`, as epilogue.cuh has it, for `width` channels at a time."""
    (y,), sums = source.partition.outputs, source.partition.anchors[0].output
    results = f"Vector<{c_type(y.layout.dtype)}, {width}>"
    with source.block(f"auto compute = [&](Index m, Index n, Tiling::Acc (&acc)[{width}])", "};"):
        lanes = lanes_at_result(source, width)
        lanes.known[sums] = "acc"
        source.line(f"{results} results;")
        source.line(f"store({lanes.storable(y)}, results.lane);")
        source.line("return results;")
    with source.block(f"auto keep = [&](Index m, Index n, const {results}& results)", "};"):
        lanes = lanes_at_result(source, width)
        lanes.known[y] = "results.lane"
        lanes.store(y)
    return "Epilogue{compute, keep}"
