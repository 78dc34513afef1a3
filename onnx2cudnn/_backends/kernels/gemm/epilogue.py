"""Writes the epilogue that a GEMM kernel hands its accumulators to."""

from __future__ import annotations

from collections.abc import Mapping

from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, place, runs
from onnx2cudnn._backends.kernels.codegen.source import Source, register_type
from onnx2cudnn._backends.kernels.gemm.problem import Problem
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node


def channel_axis(node: Node) -> int:
    return node.output.rank - 1 if isinstance(node.op, ops.MatMul) else 1


def lanes_at_result(source: Source, width: int) -> Lanes:
    """The lanes from row `m` and column `n` of the GEMM on."""
    partition = source.partition
    y, axis = partition.nodes[0].output, channel_axis(partition.nodes[0])
    coordinates = ["n" if i == axis else "0" for i in range(y.rank)]
    rows = runs(y.shape, (i for i in range(y.rank) if i != axis), partition.epilogue_operands)
    place(source, coordinates, "m", rows, 1)
    return Lanes(source, coordinates, axis, width)


def call(source: Source, function: str, problem: Problem, tiling: Mapping[str, int]) -> None:
    """Calls a kernel that hands its accumulators to the epilogue eight channels at a time."""
    node = source.partition.nodes[0]
    sizes = source.constants("Problem", problem._asdict())
    source.constants("Tiling", tiling, f"using Acc = {register_type(node.output)};")
    with source.block("auto epilogue = [&](Index m, Index n, Tiling::Acc (&acc)[8])", "};"):
        lanes = lanes_at_result(source, 8)
        lanes.known[node.output] = "acc"
        lanes.store(source.partition.outputs[0])
    x, w = map(source.pointer, node.inputs)
    source.line(f"{function}<Tiling>({sizes}, {x}, {w}, {source.block_index}, epilogue);")
