"""The way from a traced graph to a program."""

from __future__ import annotations

from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.graph import Graph
from onnx2cudnn._options import Options
from onnx2cudnn._partition.partitioner import partition
from onnx2cudnn._partition.verifier import verify
from onnx2cudnn._passes import optimize
from onnx2cudnn._runtime.executor import Executor
from onnx2cudnn._runtime.program import Program


def compile_graph(
    pool: ConstantPool, options: Options, executor: Executor, graph: Graph, hurried: bool
) -> Program:
    graph = optimize(graph, pool, options)
    steps = executor.select(partition(graph), hurried)
    verify(graph, [step.partition for step in steps])
    return Program(graph, steps)
