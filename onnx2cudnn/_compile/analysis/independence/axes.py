"""For each primitive, the axes along which it treats every position apart from the others."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import TensorType

# For the axes of one operand that the op carries through: the result's axis that each becomes.
AxisMap: TypeAlias = dict[int, int]


@dataclass(frozen=True)
class Opaque(ops.Op):
    """Stands for an ONNX op's result, where only its type and its batch axes are known."""

    kind = "opaque"
    is_folded = False
    type: TensorType
    batch_axis: int
    operand_axes: tuple[int | None, ...]
    name_in_model: str  # keeps two results of one type apart

    def infer(self, *_: TensorType) -> TensorType:
        return self.type


def carried_axes(node: Node) -> Sequence[AxisMap] | None:
    """One map for each operand. None for a primitive that has no rule, which is never guessed."""
    op, inputs, rank = node.op, node.inputs, node.output.rank
    x, others = inputs[0], inputs[1:]
    match op:
        case ops.Elementwise() | ops.BitCast() | ops.Expand():
            return [_aligned_at_end(each, rank) for each in inputs]
        case ops.Transpose():
            return [{source: axis for axis, source in enumerate(op.permutation)}]
        case ops.Concat():
            return [_all_but(each, ()) for each in inputs]
        case ops.Pad():
            padded = [axis for axis in range(rank) if op.before[axis] or op.after[axis]]
            return [_all_but(x, padded), {}]
        case ops.Gather():
            added = inputs[1].rank
            kept = {a: a if a < op.axis else a + added - 1 for a in _all_but(x, [op.axis])}
            return [kept, {axis: op.axis + axis for axis in range(added)}]
        case ops.GatherElements():
            return [_all_but(x, [op.axis]), _all_but(inputs[1], ())]
        case ops.Scatter():
            return [_all_but(each, [op.axis]) for each in inputs]
        case ops.Interpolate():
            return [_all_but(x, [op.axis]), {0: op.axis}, {0: op.axis}]
        case ops.Sample():
            return [{0: 0, 1: 1}, {0: 0} | {axis: axis + 1 for axis in range(1, rank - 1)}]
        case ops.Cumulative() | ops.ArgSort() | ops.Top():
            return [_all_but(x, [op.axis])]
        case ops.RowOp():
            return [_all_but(x, op.axes), *(_aligned_at_end(each, rank) for each in others)]
        case ops.MatMul():
            columns = inputs[1].rank - 1
            return [
                _all_but(x, [rank - 1]),
                {a: a for a in range(columns - 1)} | {columns: rank - 1},
            ]
        case ops.Conv() | ops.ConvTranspose():
            return [{0: 0} | _outside_window(op.window), {}]
        case ops.Pool():
            return [{0: 0, 1: 1} | _outside_window(op.window)]
        case ops.Append() if op.axis:
            return [{0: 0} if each.rank else {} for each in inputs]
        case ops.DynamicQuantize():
            return [{}]
        case Opaque():
            return [{} if axis is None else {axis: op.batch_axis} for axis in op.operand_axes]
    return None


def _all_but(x: Value, axes: Collection[int]) -> AxisMap:
    return {axis: axis for axis in range(x.rank) if axis not in axes}


def _aligned_at_end(x: Value, rank: int) -> AxisMap:
    return {axis: axis + rank - x.rank for axis in range(x.rank)}


def _outside_window(window: ops.Window) -> AxisMap:
    each = zip(window.size, window.strides, window.before, window.after, strict=True)
    return {axis: axis for axis, geometry in enumerate(each, 2) if geometry == (1, 1, 0, 0)}
