"""Makes nodes, folding constants and merging repeats as it goes."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from onnx2cudnn._ir import limits, ops
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.dims import equal, is_symbolic
from onnx2cudnn._ir.graph import Lineage, Node, Value
from onnx2cudnn._ir.ops.rows import Reduction
from onnx2cudnn._ir.types import (
    INT64,
    DType,
    Shape,
    TensorType,
    broadcast,
    compute_dtype,
    require,
    with_axis,
)

# A number takes the element type of the value beside it.
Operand: TypeAlias = Value | float

_pointwise = functools.cache(ops.Pointwise)


class Builder:
    """New nodes stand for the ONNX nodes in `lineage`. Any empty operand is a constant."""

    def __init__(self, pool: ConstantPool) -> None:
        self.pool = pool
        self.lineage: Lineage = ()
        self._nodes: dict[Hashable, Node] = {}

    def emit(self, op: ops.Op, *inputs: Value) -> Value:
        return self.emit_all(op, *inputs)[0]

    def emit_all(self, op: ops.Op, *inputs: Value) -> Sequence[Value]:
        if inputs and type(inputs[0]) is Constant and all(type(x) is Constant for x in inputs):
            if op.is_folded and not is_symbolic(op.sizes):
                return self.pool.fold(op, cast(tuple[Constant, ...], inputs))
        if node := self._nodes.get((op, inputs)):
            node.lineage = (node.lineage, self.lineage)
        else:
            limits.check_primitives(len(self._nodes) + 1)
            node = self._nodes[op, inputs] = Node(op, inputs, self.lineage)
        if all(x.size for x in node.outputs):
            return node.outputs
        return [self.empty(x.type) if 0 in x.shape else x for x in node.outputs]

    def empty(self, type: TensorType) -> Value:
        return self.constant(np.empty(type.shape, type.dtype))

    def adopt(self, node: Node) -> Node:
        """Takes an existing node as it is, unless an equal one is here already."""
        return self._nodes.setdefault((node.op, node.inputs), node)

    def constant(self, data: Any, dtype: DType | None = None) -> Constant:
        with np.errstate(over="ignore"):
            return self.pool.intern(np.asarray(data, dtype))

    def literal(self, data: Any, dtype: DType) -> Value:
        """As `constant`, for numbers that may be symbolic sizes."""
        return self.constant(data, dtype)

    def full(self, shape: Iterable[int], fill: float, dtype: DType) -> Value:
        return self.expand(self.literal(fill, dtype), shape)

    def positions(self, shape: Shape, axis: int, dtype: DType = INT64) -> Value:
        """The index along `axis`, shaped to broadcast against `shape`."""
        limits.check_table(shape[axis])
        return self.along(self.constant(np.arange(shape[axis]), dtype), axis, len(shape))

    # Pointwise

    def apply(self, function: str, *operands: Operand) -> Value:
        typed = operands[1:] if function == "where" else operands
        dtype = next(x.dtype for x in typed if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.literal(x, dtype) for x in operands]
        return self.emit(_pointwise(function), *values)

    def add(self, x: Operand, y: Operand) -> Value:
        return self.apply("add", x, y)

    def sub(self, x: Operand, y: Operand) -> Value:
        return self.apply("sub", x, y)

    def mul(self, x: Operand, y: Operand) -> Value:
        return self.apply("mul", x, y)

    def div(self, x: Operand, y: Operand) -> Value:
        return self.apply("div", x, y)

    def where(self, condition: Value, x: Operand, y: Operand) -> Value:
        return self.apply("where", condition, x, y)

    def clamp(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.apply("min", self.apply("max", x, low), high)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        if (
            isinstance(x.op, ops.Cast)
            and x.source.dtype == dtype
            and x.dtype == compute_dtype(dtype)
        ):
            return x.source
        return self.emit(ops.Cast(dtype), x)

    def widen(self, x: Value) -> Value:
        """`x`, in the type that it computes in."""
        return self.cast(x, compute_dtype(x.dtype))

    # Views

    def view(self, op: ops.View, x: Value) -> Value:
        if isinstance(op, ops.Reshape):
            return self.reshape(x, op.shape)
        return (
            self.transpose(x, op.permutation) if isinstance(op, ops.Transpose) else self.emit(op, x)
        )

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        if isinstance(x.op, ops.Reshape):
            x = x.source
        return x if x.shape == shape else self.emit(ops.Reshape(shape), x)

    def flatten(self, x: Value, axis: int) -> Value:
        """`x` as a matrix, whose columns are the axes from `axis` on."""
        return self.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))

    def unsqueeze(self, x: Value, axis: int) -> Value:
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def squeeze(self, x: Value, *axes: int) -> Value:
        return self.reshape(x, (n for axis, n in enumerate(x.shape) if axis not in axes))

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """`vector`, shaped to broadcast along one axis of a tensor of `rank`."""
        return self.reshape(vector, with_axis((1,) * rank, axis, vector.size))

    def transpose(self, x: Value, permutation: Iterable[int]) -> Value:
        op = ops.Transpose(tuple(permutation))
        op.infer(x.type)
        if isinstance(x.op, ops.Transpose):
            op, x = ops.Transpose(op.permute(x.op.permutation)), x.source
        return x if op.permutation == tuple(range(x.rank)) else self.emit(op, x)

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        order = [axis for axis in range(x.rank) if axis != x.axis(source)]
        order.insert(x.axis(target), x.axis(source))
        return self.transpose(x, order)

    def expand(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        if isinstance(x.op, ops.Expand):
            ops.Expand(shape).infer(x.type)
            x = x.source
        return x if x.shape == shape else self.emit(ops.Expand(shape), x)

    def slice(self, x: Value, axis: int, taken: range) -> Value:
        return self.narrow(x, axis, taken.start, len(taken), taken.step)

    def narrow(self, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
        """A slice whose `start` and `count` may be symbolic."""
        size, step = x.shape[axis], 1 if count in (0, 1) else step
        start = start if count else 0
        if (start, count, step) == (0, size, 1):
            return x
        ends = (start, start + (count - 1) * step) if count else ()
        inside = all(0 <= end < size for end in ends)
        require(inside, f"a slice of {count} from {start} is outside axis {axis} of {x.type}")
        starts, steps = with_axis((0,) * x.rank, axis, start), with_axis((1,) * x.rank, axis, step)
        return self.emit(ops.Slice(starts, steps, with_axis(x.shape, axis, count)), x)

    def select(self, x: Value, axis: int, index: int) -> Value:
        """One position of `axis`, without that axis."""
        return self.squeeze(self.narrow(x, axis, index, 1), axis)

    def split(self, x: Value, axis: int, sizes: Iterable[int]) -> list[Value]:
        pieces, start = [], 0
        for size in sizes:
            pieces.append(self.narrow(x, axis, start, max(size, 0)))
            start += size
        require(equal(start, x.shape[axis]), f"the pieces do not add up to axis {axis} of {x.type}")
        return pieces

    # The rest

    def concat(self, pieces: Sequence[Value], axis: int) -> Value:
        most = 64  # a kernel's arguments are limited
        pieces = [x for x in pieces if x.size] or pieces
        while len(pieces) > most:
            pieces = [self.concat(pieces[i : i + most], axis) for i in range(0, len(pieces), most)]
        return pieces[0] if len(pieces) == 1 else self.emit(ops.Concat(axis), *pieces)

    def stack(self, pieces: Sequence[Value], axis: int) -> Value:
        return self.concat([self.unsqueeze(x, axis) for x in pieces], axis)

    def pad(self, x: Value, before: Shape, after: Shape, fill: Operand = 0) -> Value:
        if not any(before + after):
            return x
        fill = self.reshape(fill, ()) if isinstance(fill, Value) else self.literal(fill, x.dtype)
        return self.emit(ops.Pad(before, after), x, fill)

    def pad_end(self, x: Value, axis: int, count: int) -> Value:
        """`x`, with so many zeros after it along one axis."""
        none = (0,) * x.rank
        return self.pad(x, none, with_axis(none, x.axis(axis), count))

    def take(self, x: Value, axis: int, indices: Any) -> Value:
        """Gathers known indices, as a view where they are evenly spaced."""
        indices = np.asarray(indices, np.int64)
        if is_symbolic([size := x.shape[axis]]):
            if not (-size <= indices.min(initial=0) and size > indices.max(initial=0)):
                ops.pointwise.checked_index(indices, int(size))
            if indices.size != 1:
                return self.emit(ops.Gather(axis), x, self.constant(indices))
            index = indices.item()
            taken = self.narrow(x, axis, index + size if index < 0 else index, 1)
            return self.reshape(taken, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
        flat = ops.pointwise.checked_index(indices.ravel(), size)
        steps = np.diff(flat)
        if not flat.size or not steps.all() or (steps != steps[:1]).any():
            return self.emit(ops.Gather(axis), x, self.constant(indices))
        step = int(steps[0]) if steps.size else 1
        taken = self.slice(x, axis, range(int(flat[0]), int(flat[-1]) + step, step))
        return self.reshape(taken, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])

    def reduce(self, function: Reduction, x: Value, axes: Iterable[int]) -> Value:
        op = ops.Reduce(tuple(sorted({x.axis(axis) for axis in axes})), function)
        return x if op.reduced(x.shape) == x.shape else self.emit(op, x)

    def rotary_embedding(self, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
        """RoPE. `cos` and `sin` have a column for each channel, or for each pair of channels.

        With each pair on an axis of its own, swapping is a view and the rotation is one kernel.
        """
        half, pair_axis = x.shape[-1] // 2, x.rank if interleaved else x.rank - 1

        def in_pairs(value: Value) -> Value:
            members = value.shape[-1] // half
            inner = (half, members) if interleaved else (members, half)
            return self.reshape(value, (*value.shape[:-1], *inner))

        pairs, cos, sin = map(in_pairs, (x, cos, sin))
        signs = self.along(self.constant([-1, 1], x.dtype), pair_axis, pairs.rank)
        crossed = self.mul(self.mul(self.slice(pairs, pair_axis, range(1, -1, -1)), sin), signs)
        return self.reshape(self.add(self.mul(pairs, cos), crossed), x.shape)

    def matmul(self, a: Value, b: Value) -> Value:
        """NumPy's `matmul`."""
        require(a.rank and b.rank, "a scalar cannot be a matrix operand")
        if b.rank == 1:
            return self.squeeze(y := self.matmul(a, self.unsqueeze(b, 1)), y.rank - 1)
        if a.rank == 1:
            return self.squeeze(y := self.matmul(self.unsqueeze(a, 0), b), y.rank - 2)
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        shared = isinstance(b, Constant) and math.prod(b.shape[:-2]) == 1
        if b.rank == 2 or shared:
            b = self.reshape(b, b.shape[-2:])
        else:
            b = self.expand(b, batch + b.shape[-2:])
        return self.emit(ops.MatMul(), self.expand(a, batch + a.shape[-2:]), b)
