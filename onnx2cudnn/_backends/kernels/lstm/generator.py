"""Writes an LSTM's two kernels: one GEMM for all its inputs, and one for a time step."""

from __future__ import annotations

import dataclasses

from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._backends.kernels.gemm.epilogue import declare
from onnx2cudnn._backends.kernels.gemm.mma.generator import HEADERS, finish
from onnx2cudnn._backends.kernels.gemm.mma.tiling import Tiling, Work, tilings
from onnx2cudnn._backends.kernels.gemm.problem import Problem
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._program.kernel import Kernel

GATES = 4


def generate(partition: Partition, most: int, target: Target) -> list[Kernel]:
    node = partition.nodes[0]
    (steps, batch, inputs), (directions, _, hidden) = node.inputs[0].shape, node.inputs[2].shape
    layer = {"steps": steps, "batch": batch, "inputs": inputs, "hidden": hidden}
    layer["directions"] = directions
    workspace_bytes = 2 * GATES * node.output.size + 8 * node.inputs[2].size

    def problem(rows: int, depth: int) -> Problem:
        return Problem(rows, GATES * hidden, depth, depth, depth, rows, rows, interleaved=GATES)

    def ranked(p: Problem) -> list[Tiling]:
        return tilings(Work(p._replace(n=p.n * directions), target))

    def kernel(p: Problem, tiling: Tiling, stepping: bool) -> Kernel:
        source = Source(partition, True, *HEADERS, "lstm/lstm")
        source.constants("Layer", layer)
        declare(source, p, tiling.constants)
        x, weights, *states = map(source.pointer, (*node.inputs, *node.outputs))
        kind, workspace = c_type(node.output.layout.dtype), source.workspace(workspace_bytes)
        method, arguments = (
            ("advance", [source.setting("repetition"), *states])
            if stepping
            else ("project_inputs", [x])
        )
        source.line(f"const Lstm<Layer, {kind}> layer{{{{}}, {weights}, {workspace}}};")
        source.line(f"layer.{method}<Problem, Tiling>({', '.join(arguments)});")
        return finish(
            source,
            tiling,
            f"LSTM, {tiling}",
            "step" if stepping else "inputs",
            tiling.blocks(p) * directions,
            prefetches=False,
        )

    whole, step = problem(steps * batch, inputs), problem(batch, hidden)
    projection = kernel(whole, ranked(whole)[0], stepping=False)
    return [
        dataclasses.replace(
            kernel(step, tiling, stepping=True), earlier=(projection,), repetitions=steps
        )
        for tiling in ranked(step)[:most]
    ]
