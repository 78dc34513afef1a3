"""Runs a program one step at a time, on its device and in exact NumPy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, Weight
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import Array, compute_dtype
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.programs.variants import Variant


def stored_results(
    context: Context, variant: Variant, inputs: Sequence[Array]
) -> Iterator[dict[Value, Array]]:
    """What each step leaves in the arena, read back before the next one starts."""
    assert variant.program
    device, binding = context.device, context.binding(variant)
    for span, array in zip(binding.inputs, inputs, strict=True):
        device.write(span, array)
    steps = zip(variant.program.steps, binding.launches(), binding.commands, strict=True)
    for step, launch, command in steps:
        command()
        buffers = {
            y: np.empty(y.layout.reach(y.shape)[1] + 1, y.layout.dtype)
            for y in step.partition.outputs
        }
        device.read([*zip(launch.writes, buffers.values(), strict=True)])
        yield {y: unflattened(y, buffer) for y, buffer in buffers.items()}


def unflattened(y: Value, buffer: Array) -> Array:
    """A stored value, from its elements in the order that they lie in memory."""
    strides = [stride * buffer.itemsize for stride in y.layout.strides]
    return np.ndarray(y.shape, buffer.dtype, buffer.view(np.uint8), 0, strides)


def look_up(x: Value, known: Mapping[Value, Array]) -> Array:
    """`x`, through any views and joins of what is known. A weight comes unrounded."""
    if x in known:
        return known[x]
    if isinstance(x, Constant | Weight):
        return (x.constant if isinstance(x, Weight) else x).array
    assert x.node and isinstance(x.op, ops.View | ops.Join)
    return x.op.run([look_up(part, known) for part in x.node.inputs], [compute_dtype(x.dtype)])[0]


def exact_results(partition: Partition, known: Mapping[Value, Array]) -> dict[Value, Array]:
    """What `partition` gives with no narrow storage, no TF32 and no approximation."""
    values = {x: look_up(x, known) for x in partition.inputs}
    for node in partition.nodes:
        operands = [look_up(x, values) for x in node.inputs]
        results = node.op.run(operands, [compute_dtype(y.dtype) for y in node.outputs])
        values.update(zip(node.outputs, results, strict=True))
    return {y: values[y] for y in partition.outputs}
