"""How a tensor's axes lie in memory, and how those of a view relate to its operand's."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import known_factor
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import Shape


def moving_axes(x: Value) -> list[int]:
    """Those longer than 1, from the outermost in memory."""
    return [axis for axis in x.layout.order if x.shape[axis] != 1]


def regrouped(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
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
    for old, new in regrouped(x.shape, y.shape):
        if new[-1] == axis and known_factor(x.shape[old[-1]]) % width == 0:
            return old[-1]
    return None
