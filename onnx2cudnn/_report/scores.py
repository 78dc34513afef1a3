"""Finds attention's scores and masks where a program stores them, however it came to."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2cudnn._compile.analysis.chains import reachable
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._report.stretch import Stretch

_MOST_STEPS = 16  # between a softmax and either of its products
_BETWEEN = ops.Elementwise, ops.View, ops.Concat, ops.Join, ops.Pad
_UNRECOGNISED = "the ops between its two products are not a known form of attention"


def why_not_attention(partition: Partition, stretch: Stretch) -> str | None:
    """Where a softmax lies between two products of activations. The passes may not have said."""
    anchor = partition.anchor
    if not (anchor and isinstance(anchor.op, ops.Softmax)):
        return None
    if why := partition.why_not_attention:
        return why

    def operands(y: Value) -> Sequence[Value]:
        return y.node.inputs if y.node and isinstance(y.op, _BETWEEN) else ()

    def results(y: Value) -> Sequence[Value]:
        is_passed = y is anchor.output or isinstance(y.op, _BETWEEN)
        return [reader.output for reader, _ in stretch.reads_of(y)] if is_passed else ()

    sides = (
        reachable(anchor.inputs[0], operands, _MOST_STEPS),
        reachable(anchor.output, results, _MOST_STEPS),
    )
    is_between = all(any(_multiplies_activations(x.node) for x in side) for side in sides)
    return _UNRECOGNISED if is_between else None


def _multiplies_activations(node: Node | None) -> bool:
    is_product = node is not None and isinstance(node.op, ops.MatMul)
    return bool(node and is_product and not any(isinstance(x.root, Weight) for x in node.inputs))


def stored_mask(partition: Partition) -> Value | None:
    """An operand of fused attention's mask that has an element for each query and key."""
    node = partition.nodes[-1]
    if not isinstance(node.op, ops.Attention):
        return None
    stored = (x for x in node.op.operands(node.inputs).mask if x in partition.inputs)
    return next((x for x in stored if all(x.layout.broadcast(4).strides[2:])), None)
