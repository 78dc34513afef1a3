"""Reads the start of a partition's epilogue as the fixed forms that libraries have built in."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir.constants import scalar
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.products import takes_pitched
from onnx2cudnn._ir.types import with_axis, with_rank


@dataclass(frozen=True)
class FixedEpilogue:
    """`activation(scale * anchor + bias + residual)`, which is the first `length` nodes."""

    length: int = 1
    scale: float = 1.0
    bias: Value | None = None
    residual: Value | None = None
    activation: str | None = None


def match_epilogue(
    partition: Partition, channel_axis: int, activations: Collection[str], scales: bool = False
) -> FixedEpilogue:
    y = result = partition.nodes[0].output
    found = FixedEpilogue()
    for position, node in enumerate(partition.epilogue):
        reads = sum(later.inputs.count(result) for later in partition.epilogue[position:])
        layout = node.output.layout
        is_moved = layout.strides != y.layout.strides
        # cuDNN's convolution writes at any pitch, but its residual would have to match.
        may_move = not found.residual and takes_pitched(partition.nodes[0], layout, y.shape)
        if result not in node.inputs or reads > 1 or found.activation:
            break
        if layout.dtype != y.layout.dtype or (is_moved and not may_move):
            break
        other, name = node.operand_beside(result), node.op.name
        stored = (
            other in partition.inputs
            and other.layout.dtype == y.layout.dtype
            and other.layout.alignment >= 16
        )
        change: dict[str, Any]
        if name in activations:
            change = {"activation": name}
        elif name == "mul" and scales and found.length == 1 and scalar(other) is not None:
            change = {"scale": scalar(other)}
        elif (
            name == "add" and stored and not found.bias and is_vector_along(other, y, channel_axis)
        ):
            change = {"bias": other}
        elif (
            name == "add"
            and stored
            and not (found.residual or is_moved)
            and other.layout.broadcast(y.rank).strides == y.layout.strides
        ):
            change = {"residual": other}
        else:
            break
        found = dataclasses.replace(found, length=found.length + 1, **change)
        result = node.output
    return found


def is_vector_along(vector: Value, y: Value, axis: int) -> bool:
    """Whether `vector` has one element, with no gaps, for each position of an axis of `y`."""
    if with_rank(vector.shape, y.rank) != with_axis((1,) * y.rank, axis, y.shape[axis]):
        return False
    return vector.layout.is_dense(vector.shape)


@dataclass(frozen=True)
class Affine:
    """A norm's `* scale + bias`, where that is its whole epilogue."""

    scale: Value
    bias: Value | None


def match_affine(partition: Partition) -> Affine | None:
    assert partition.anchor
    result, operands = partition.anchor.output, []
    if [node.op.name for node in partition.epilogue] not in (["mul"], ["mul", "add"]):
        return None
    for node in partition.epilogue:
        other = node.operand_beside(result)
        if result not in node.inputs or other not in partition.inputs:
            return None
        result = node.output
        operands.append(other)
    return Affine(operands[0], operands[1] if len(operands) > 1 else None)
