"""An LSTM layer with one kernel for each time step, where cuDNN has two at large batches."""

from __future__ import annotations

import dataclasses

from onnx2cudnn._backends.kernels import product
from onnx2cudnn._backends.kernels.product import Problem, Tiling
from onnx2cudnn._backends.kernels.source import Generated, Source, c_type
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.types import NARROW_FLOATS
from onnx2cudnn._partition.partition import Partition

_GATES = 4


def accepts(node: Node) -> bool:
    if not isinstance(node.op, ops.Recurrent) or node.op.cell != "lstm":
        return False
    x, weights, h, _ = node.inputs
    return (
        x.layout.dtype in NARROW_FLOATS
        and isinstance(weights, Weight)
        and min(node.op.lengths) == x.shape[0]
        and x.shape[2] % 8 == 0 == h.shape[2] % 8
        and max(x.size, weights.size, _GATES * node.output.size) < 1 << 30
    )


def variants(partition: Partition, most: int, clusters: bool) -> list[Generated]:
    node = partition.nodes[0]
    (steps, batch, inputs), (directions, _, hidden) = node.inputs[0].shape, node.inputs[2].shape
    layer = {"steps": steps, "batch": batch, "inputs": inputs, "hidden": hidden}
    layer["directions"] = directions
    workspace_bytes = 2 * _GATES * node.output.size + 8 * node.inputs[2].size

    def problem(rows: int, depth: int) -> Problem:
        return Problem(rows, _GATES * hidden, depth, depth, depth, rows, rows, interleaved=_GATES)

    def tilings(p: Problem) -> list[Tiling]:
        return product.tilings(p._replace(n=p.n * directions), clusters)

    def kernel(p: Problem, tiling: Tiling, stepping: bool) -> Generated:
        source = Source(partition, True, "mma", "product", "lstm")
        for title, numbers in {
            "Layer": layer,
            "Problem": p._asdict(),
            "Tiling": tiling._asdict(),
        }.items():
            source.constants(title, numbers)
        x, weights, *states = map(source.pointer, (*node.inputs, *node.outputs))
        kind, workspace = c_type(node.output.layout.dtype), source.workspace(workspace_bytes)
        method, arguments = (
            ("advance", [source.setting("repetition"), *states])
            if stepping
            else ("project_inputs", [x])
        )
        source.line(f"const Lstm<Layer, {kind}> layer{{{{}}, {weights}, {workspace}}};")
        source.line(f"layer.{method}<Problem, Tiling>({', '.join(arguments)});")
        return tiling.finish(
            source, f"LSTM, {tiling}", tiling.blocks(p) * directions, prefetches=False
        )

    whole, step = problem(steps * batch, inputs), problem(batch, hidden)
    projection = kernel(whole, tilings(whole)[0], stepping=False)
    return [
        dataclasses.replace(
            kernel(step, tiling, stepping=True), earlier=(projection,), repetitions=steps
        )
        for tiling in tilings(step)[:most]
    ]
