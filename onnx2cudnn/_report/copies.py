"""Finds the node for whose sake a partition only moves data, and why."""

from __future__ import annotations

from typing import NamedTuple

from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._report.graph import ModelNode
from onnx2cudnn._report.stretch import Stretch


class Cause(NamedTuple):
    """A `helper` is not in the model. It was added for `node`."""

    node: ModelNode | None
    reason: str
    helper: bool = True


def cause_of_copy(partition: Partition, stretch: Stretch) -> Cause | None:
    """None where the partition computes anything, and so would pass over its data anyway."""
    moves = ops.Copy, ops.Pad, ops.Concat, ops.Unfold
    if not all(isinstance(node.op, moves) for node in partition.nodes):
        return None
    if not (anchor := partition.anchor):
        return _cause_of_layout(partition.outputs[-1], partition.nodes[0].inputs[0], stretch)
    node = stretch.origin(anchor)
    if node and anchor.op.name in node.primitives:
        return Cause(node, f"{node.op_type} writes its inputs out again", helper=False)
    reads = stretch.reads_of(partition.outputs[-1])
    node = (stretch.origin(reads[0][0]) if reads else None) or node
    if isinstance(anchor.op, ops.Concat):
        return Cause(node, f"the inputs of {_called(node)} are joined")
    if isinstance(anchor.op, ops.Unfold):
        return Cause(node, f"{_called(node)} is quicker with its windows written out as channels")
    x, y = anchor.inputs[0], anchor.output
    if node and {"conv", "conv_transpose"} & node.primitives:
        if (has := stretch.shape(x)[1]) != (needs := stretch.shape(y)[1]):
            return Cause(node, f"{node.op_type} needs {needs} channels for tensor cores, not {has}")
    extent = " to its bucket's capacity" if partition.is_symbolic else ""
    return Cause(node, f"the input of {_called(node)} is padded{extent}")


def _cause_of_layout(y: Value, source: Value, stretch: Stretch) -> Cause:
    maker = stretch.origin(source.node) if source.node else None
    state = f"as {maker.op_type} leaves it" if maker else "as it is fed"
    converts = y.layout.dtype != source.layout.dtype
    if not (reads := stretch.reads_of(y)):
        wanted = str(y.layout.dtype) if converts else "dense and row-major"
        leaving = "an output" if "output" in stretch.roles_of(y) else "what leaves a segment"
        return Cause(maker, f"{leaving} must be {wanted}")
    reader, x = reads[0]
    node = stretch.origin(reader)
    if converts:
        return Cause(node, f"{_called(node)} reads {y.layout.dtype}, not {source.layout.dtype}")
    if (view := _first_view(x)) and (viewer := stretch.origin(view)):
        return Cause(viewer, f"{viewer.op_type} cannot be a view of its input {state}")
    if isinstance(reader.op, ops.Conv | ops.ConvTranspose):
        return Cause(node, f"{_called(node)} reads its input channels last, not {state}")
    return Cause(node, f"{_called(node)} cannot read its input {state}")


def _first_view(x: Value) -> Node | None:
    view = None
    while isinstance(x.op, ops.View):
        view, x = x.node, x.source
    return view


def _called(node: ModelNode | None) -> str:
    return node.op_type if node else "the next op"
