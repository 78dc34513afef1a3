"""Computes the values inside a partition at the coordinates where their readers want them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from onnx2cudnn._backends.kernels.codegen.lanes import Lanes
from onnx2cudnn._backends.kernels.codegen.source import Source, register_type
from onnx2cudnn._backends.kernels.pointwise.anchors import ANCHORS, Body
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import known_factor
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import Shape, extremes

_MOST_UNROLLED = 16  # terms of a reduction


def _before_view(source: Source, view: Node, coordinates: Sequence[str]) -> list[str]:
    """The coordinates in its operand of an element of a reshape or a transpose."""
    (x,), y = view.inputs, view.output
    if isinstance(view.op, ops.Transpose):
        return [coordinates[view.op.permutation.index(axis)] for axis in range(x.rank)]
    found = ["0"] * x.rank
    for old, new in _regrouped(x.shape, y.shape):
        flat = coordinates[new[0]]
        for axis in new[1:]:
            flat = source.let(f"{flat} * {source.size(y.shape[axis])} + {coordinates[axis]}")
        for axis, each in zip(old, source.unravel(flat, [x.shape[n] for n in old]), strict=True):
            found[axis] = each
    return found


def _regrouped(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The least runs of axes, before and after a reshape, that hold the same elements."""
    axes = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    before, after = (
        [*itertools.accumulate((shape[axis] for axis in own), operator.mul)]
        for shape, own in zip((old, new), axes, strict=True)
    )
    ends = [(i, after.index(n) + 1) for i, n in enumerate(before[:-1], 1) if n in after[:-1]]
    for (a, b), (c, d) in itertools.pairwise([(0, 0), *ends, (len(before), len(after))]):
        if a < c and b < d:
            yield axes[0][a:c], axes[1][b:d]


class InlinedLanes(Lanes):
    """Computes any value of its partition, at whatever coordinates a reader wants it."""

    def read(self, value: Value, coordinates: Sequence[str], axis: int | None) -> str:
        if value.node not in self.source.partition.nodes:
            return super().read(value, coordinates, axis)
        return InlinedLanes(self.source, coordinates, axis, self.width).get(value)

    def compute(self, value: Value) -> str:
        assert value.node
        node, op = value.node, value.node.op
        if isinstance(op, ops.Elementwise):
            return super().compute(value)
        if isinstance(op, ops.Reduce):
            return _reduce(self, node)
        body: Body = _view if isinstance(op, ops.View) else ANCHORS[type(op)][0]
        if self.axis is None or self.width == 1 or self._keeps_adjacent(node, self.axis):
            return body(self, node)
        result = self.declare(register_type(value))
        with self.source.block(f"EACH(lane, {self.width})"):
            coordinates = self.coordinates.copy()
            coordinates[self.axis] = self.source.let(f"{coordinates[self.axis]} + lane")
            single = body(InlinedLanes(self.source, coordinates, None, 1), node)
            self.source.line(f"{result}[lane] = {single}[0];")
        return result

    def _keeps_adjacent(self, node: Node, axis: int) -> bool:
        if isinstance(node.op, ops.View):
            return axis_before(node, axis, self.width) is not None
        return ANCHORS[type(node.op)][1](node, axis, self.width)


def axis_before(view: Node, axis: int | None, width: int) -> int | None:
    """The axis of a view's operand along which lanes stay adjacent, if there is one."""
    (x,), y = view.inputs, view.output
    if axis is not None and isinstance(view.op, ops.Transpose):
        return view.op.permutation[axis]
    for old, new in _regrouped(x.shape, y.shape):
        if new[-1] == axis and known_factor(x.shape[old[-1]]) % width == 0:
            return old[-1]
    return None


def _view(at: Lanes, node: Node) -> str:
    coordinates = _before_view(at.source, node, at.coordinates)
    return at.read(node.inputs[0], coordinates, axis_before(node, at.axis, at.width))


def _reduce(at: Lanes, node: Node) -> str:
    source, (x,), op = at.source, node.inputs, node.op
    assert isinstance(op, ops.Reduce)
    (lowest, highest), terms = extremes(x.dtype), math.prod(x.shape[axis] for axis in op.axes)
    function, start = {"prod": ("mul", 1), "max": ("max", lowest), "min": ("min", highest)}.get(
        op.function, ("add", 0)
    )
    result, coordinates = (
        at.declare(register_type(x), source.number(start, x.dtype)),
        [*at.coordinates],
    )
    with ExitStack() as loops:
        for axis in op.axes:
            coordinates[axis] = term = source.name("term")
            unroll = "UNROLL" if terms <= _MOST_UNROLLED else '_Pragma("unroll 4")'
            loop = f"{unroll} for (Index {term} = 0; {term} < {x.shape[axis]}; ++{term})"
            loops.enter_context(source.block(loop))
        at.assign(result, f"fn_{function}({result}[l], {at.read(x, coordinates, at.axis)}[l])")
    if op.function == "mean":
        at.assign(result, f"{result}[l] / {terms}")
    return result
