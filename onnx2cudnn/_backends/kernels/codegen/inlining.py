"""Computes the values inside a partition at the coordinates where their readers want them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from onnx2cudnn._backends.kernels.codegen.anchors import ANCHORS, Body
from onnx2cudnn._backends.kernels.codegen.lanes import Lanes
from onnx2cudnn._backends.kernels.codegen.source import Source, register_type
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import extremes
from onnx2cudnn._ir.views import axis_before, regrouped

_MOST_UNROLLED = 16  # terms of a reduction


def _before_view(source: Source, view: Node, coordinates: Sequence[str]) -> list[str]:
    """The coordinates in its operand of an element of a view."""
    (x,), op = view.inputs, view.op
    if isinstance(op, ops.Transpose):
        return [coordinates[op.permutation.index(axis)] for axis in range(x.rank)]
    if isinstance(op, ops.Slice):
        return [
            at if (start, step) == (0, 1) else source.let(f"{source.size(start)} + {at} * {step}")
            for at, start, step in zip(coordinates, op.starts, op.steps, strict=True)
        ]
    return _reshaped(source, coordinates, view.output, x)


def _reshaped(source: Source, coordinates: Sequence[str], y: Value, x: Value) -> list[str]:
    """From those of an element of `y` to its own in `x`, which is `y` in another shape."""
    found = ["0"] * x.rank
    for old, new in regrouped(x.shape, y.shape):
        flat = coordinates[new[0]]
        for axis in new[1:]:
            flat = source.let(f"{flat} * {source.size(y.shape[axis])} + {coordinates[axis]}")
        for axis, each in zip(old, source.unravel(flat, [x.shape[n] for n in old]), strict=True):
            found[axis] = each
    return found


class InlinedLanes(Lanes):
    """Computes any value of its partition, at whatever coordinates a reader wants it.

    `bodies` compute the anchors that take more than one thread.
    """

    def __init__(
        self,
        source: Source,
        coordinates: Sequence[str],
        axis: int | None,
        width: int,
        bodies: Mapping[Node, Body] | None = None,
    ) -> None:
        super().__init__(source, coordinates, axis, width)
        self.bodies = dict(bodies or {})

    def _at(self, coordinates: Sequence[str], axis: int | None, width: int) -> InlinedLanes:
        return InlinedLanes(self.source, coordinates, axis, width, self.bodies)

    def after(self, view: Node) -> InlinedLanes:
        """The same elements, in the result of a reshape or a transpose that keeps them adjacent."""
        (x,), y, op = view.inputs, view.output, view.op
        if isinstance(op, ops.Transpose):
            coordinates = [self.coordinates[axis] for axis in op.permutation]
        else:
            coordinates = _reshaped(self.source, self.coordinates, x, y)
        axis = next(n for n in range(y.rank) if axis_before(view, n, 1) == self.axis)
        moved = self._at(coordinates, axis, self.width)
        moved.known[y] = self.get(x)
        return moved

    def read(self, value: Value, coordinates: Sequence[str], axis: int | None) -> str:
        if value.node not in self.source.partition.nodes:
            return super().read(value, coordinates, axis)
        return self._at(coordinates, axis, self.width).get(value)

    def compute(self, value: Value) -> str:
        assert value.node
        node, op = value.node, value.node.op
        if isinstance(op, ops.Elementwise):
            return super().compute(value)
        if node in self.bodies:
            return self.bodies[node](self, node)
        if isinstance(op, ops.Reduce):
            return _reduce(self, node)
        body: Body = _view if isinstance(op, ops.View) else ANCHORS[type(op)][0]
        if self.axis is None or self.width == 1 or self._keeps_adjacent(node, self.axis):
            return body(self, node)
        result = self.declare(register_type(value))
        with self.source.block(f"EACH(lane, {self.width})"):
            coordinates = self.coordinates.copy()
            coordinates[self.axis] = self.source.let(f"{coordinates[self.axis]} + lane")
            single = body(self._at(coordinates, None, 1), node)
            self.source.line(f"{result}[lane] = {single}[0];")
        return result

    def _keeps_adjacent(self, node: Node, axis: int) -> bool:
        if isinstance(node.op, ops.View):
            return axis_before(node, axis, self.width) is not None
        return ANCHORS[type(node.op)][1](node, axis, self.width)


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
