"""Computes the values inside a partition at the coordinates where their readers want them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

from onnx2cudnn._backends.kernels.codegen.anchors import ANCHORS, Body
from onnx2cudnn._backends.kernels.codegen.lanes import Lanes
from onnx2cudnn._backends.kernels.codegen.source import Source, register_type
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import known_factor
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import Shape, extremes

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


def axis_before(view: Node, axis: int | None, width: int) -> int | None:
    """The axis of a view's operand along which lanes stay adjacent, if there is one."""
    (x,), y = view.inputs, view.output
    if axis is None:
        return None
    if isinstance(view.op, ops.Transpose):
        return view.op.permutation[axis]
    if isinstance(view.op, ops.Slice):
        is_aligned = all(
            known_factor(n) % width == 0 for n in (view.op.starts[axis], x.shape[axis])
        )
        return axis if view.op.steps[axis] == 1 and is_aligned else None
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
