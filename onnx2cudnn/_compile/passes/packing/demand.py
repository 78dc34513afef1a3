"""Finds which tokens the rest of a graph reads from a stream."""

from __future__ import annotations

import math
from collections.abc import Container

from onnx2cudnn._compile.analysis.tokens import Stream, Tokens
from onnx2cudnn._compile.passes.packing.views import by_token
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import BOOL, with_axis

_MOST_STEPS = 6  # from a gate to the op that reads across tokens


class Demand:
    """`flags` are each true, in `[batch, length]`, for some tokens whose results are read.

    A *gate* multiplies tokens by a mask, or selects by one. It reads only those that it lets
    through, and so does not change if the others become zeros. `gated` are the gates' results and
    what follows from those alone, up to the stream's exits.

    Flags must be known before the stream runs, and so may not be among the `later` values.
    """

    def __init__(self, b: Builder, stream: Stream, later: Container[Value]) -> None:
        self._b, self._stream, self._later = b, stream, later
        self.flags: list[Value] = []
        self.gated: set[Value] = set()
        self.is_known = all(
            self._is_gated(x, _MOST_STEPS) or (reader and self._selects(x, reader))
            for x, reader in stream.exits
        )

    def _is_gated(self, y: Value, depth: int) -> bool:
        if y in self.gated:
            return True
        assert y.node
        if not depth or isinstance(y.op, ops.Attention):
            return False
        if flags := self._let_through(y.node):
            self.flags.append(flags)
        elif not all(self._is_gated(x, depth - 1) for x in self._inside(y.node)):
            return False
        self.gated.add(y)
        return True

    def _inside(self, node: Node) -> list[Value]:
        return [x for x in node.inputs if x in self._stream.tokens]

    def _let_through(self, node: Node) -> Value | None:
        b, name, y = self._b, node.op.name, node.output
        if name not in ("mul", "where") or len(inside := self._inside(node)) != 1:
            return None
        mask = node.operand_beside(inside[0]) if name == "mul" else node.inputs[0]
        if mask in self._later or isinstance(mask, Constant):
            return None
        mask = by_token(b, mask, y.shape, self._stream.tokens[y])
        if mask.shape[1] == 1 or math.prod(mask.shape[2:]) != 1:
            return None
        mask = b.reshape(mask, mask.shape[:2])
        if name == "mul":
            return b.apply("not", b.apply("equal", mask, 0))
        return mask if inside[0] is node.inputs[1] else b.apply("not", mask)

    def _selects(self, x: Value, reader: Node) -> bool:
        """Whether it takes a few tokens, as a pooling does that takes the first or the last."""
        b, op, tokens = self._b, reader.op, self._stream.tokens[x]
        if isinstance(op, ops.Slice) and (axes := tokens.own_axes(x.shape)):
            start, count = op.starts[axes[1]], op.shape[axes[1]]
            if count != 1:
                return False
            after = tokens.position.size - start - 1
            self.flags.append(b.pad(b.full((1, 1), True, BOOL), (0, start), (0, after)))
            return True
        if not isinstance(op, ops.Gather) or op.fills or reader.inputs[1] in self._later:
            return False
        if not (shape := _tokens_along(x, op.axis, tokens)):
            return False
        indices = b.reshape(reader.inputs[1], [reader.inputs[1].size])
        none, each = b.full([math.prod(shape)], False, BOOL), b.full(indices.shape, True, BOOL)
        self.flags.append(b.reshape(b.emit(ops.Scatter(0), none, indices, each), shape))
        return True


def _tokens_along(x: Value, axis: int, tokens: Tokens) -> tuple[int, ...] | None:
    """`[batch, length]` if the axis counts just those, or `[1, length]` if only the positions."""
    (row, position), outer = tokens, math.prod(x.shape[:axis])
    shape = row.size, position.size
    if (outer, x.shape[axis]) == position:
        return with_axis(shape, 0, 1)
    is_merged = (outer, x.shape[axis]) == (row.outer, math.prod(shape))
    return shape if is_merged and position.outer == math.prod(row) else None
