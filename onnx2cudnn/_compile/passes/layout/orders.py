"""The rules for the order in memory of a result's axes, where its op and operands settle that.

The layout pass applies them. `NaturalLayouts` applies the same ones for a pass that runs earlier.
"""

from __future__ import annotations

from collections.abc import Container

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import outermost
from onnx2cudnn._ir.constants import Constant, Weight
from onnx2cudnn._ir.dims import guess, known_factor
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.layout import Layout, channels_last
from onnx2cudnn._ir.products import tensor_core_operands
from onnx2cudnn._ir.types import Shape

HEADS_INSIDE_TOKENS = (0, 2, 1, 3)


class Epilogues(dict[Value, Node]):
    """Maps each value that a tensor core op could write in its epilogue to that op."""

    def add(self, node: Node) -> None:
        """Takes nodes in topological order."""
        if tensor_core_operands(node):
            self[node.output] = node
        elif isinstance(node.op, ops.Elementwise):
            if x := next(filter(self.__contains__, node.inputs), None):
                self[node.output] = self[x]


def samples_vectors(node: Node) -> bool:
    """Whether it samples so many points that they repay a copy of its image with channels last."""
    if not isinstance(node.op, ops.Sample):
        return False
    x, y = node.inputs[0], node.output
    return known_factor(x.shape[1]) % 8 == 0 and guess(y.size) >= guess(x.size)


def fixed_order(node: Node) -> Shape | None:
    """The order of the result's axes, for an op whose kernels write only one."""
    op, y = node.op, node.output
    if isinstance(op, ops.Conv | ops.ConvTranspose) or samples_vectors(node):
        return channels_last(y.rank)
    if isinstance(op, ops.Attention):
        return HEADS_INSIDE_TOKENS
    if isinstance(op, ops.Append) and op.in_place:
        return outermost(op.axis, y.rank)
    if tensor_core_operands(node) or isinstance(op, ops.KeySpans | ops.Unpack):
        return tuple(range(y.rank))
    return None


def leading_operand(node: Node, epilogues: Container[Value]) -> Value | None:
    """The operand whose order the result keeps, whatever order its readers would like."""
    op, y = node.op, node.output
    if isinstance(op, ops.Elementwise):
        computed = (x for x in node.inputs if x.op and not isinstance(x.op, ops.View))
        alike = (x for x in computed if x.shape == y.shape)
        return max(alike, key=epilogues.__contains__, default=None)
    keeps_order = isinstance(op, ops.RowOp | ops.Pool | ops.DynamicQuantize)
    return y.source if keeps_order and not isinstance(y.source, Constant | Weight) else None


class NaturalLayouts:
    """The strides that the layout pass gives values, if every op that is free writes row-major.

    An op is free where no rule above settles its order. It then writes what its readers ask for.
    """

    def __init__(self) -> None:
        self._layouts: dict[Value, Layout] = {}
        self._epilogues = Epilogues()

    def __getitem__(self, x: Value) -> Layout:
        pending = [x]  # a stack, since a residual stream is too long to recurse along
        while pending:
            y = pending.pop()
            operands = y.node.inputs if y.node and not tensor_core_operands(y.node) else ()
            if unknown := [each for each in operands if each not in self._layouts]:
                pending += [y, *unknown]
            elif y not in self._layouts:
                self._layouts[y] = self._infer(y)
        return self._layouts[x]

    def _infer(self, y: Value) -> Layout:
        if isinstance(y.op, ops.View):
            viewed = y.op.relayout(self._layouts[y.source], y.source.shape)
            return viewed or Layout.dense(y.dtype, y.shape)
        order = None
        if y.node and y.rank == y.node.output.rank:
            self._epilogues.add(y.node)
            leader = leading_operand(y.node, self._epilogues)
            order = self._layouts[leader].order if leader else fixed_order(y.node)
        return Layout.dense(y.dtype, y.shape, order)
