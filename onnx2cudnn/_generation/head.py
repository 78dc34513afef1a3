"""Takes each row's last token before the model's head, which then computes no other's logits."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.graph import Value

_DEEPEST = 16  # ops, from the last product to the logits


def last_logits(b: Builder, logits: Value, tokens: Value) -> Sequence[Value]:
    batch, count = tokens.shape

    @functools.cache
    def last(x: Value, depth: int) -> Value:
        if _is_shared(x):
            return b.reshape(x, x.shape[-1:])
        op, inputs = (x.op, x.node.inputs) if x.node and depth else (None, ())
        same_rows = all(y.shape[:-1] == x.shape[:-1] or _is_shared(y) for y in inputs)
        match op:
            case ops.MatMul() if inputs[1].rank == 2:
                return b.matmul(last(inputs[0], 0), inputs[1])
            case ops.Elementwise() if same_rows:
                return b.emit(op, *(last(y, depth - 1) for y in inputs))
            case ops.Reshape() if x.source.shape[-1:] == x.shape[-1:]:
                return last(x.source, depth - 1)
            case ops.Slice() if same_rows and set(op.steps) == {1}:
                return b.narrow(last(x.source, depth - 1), 1, op.starts[-1], x.shape[-1])
        return b.select(b.reshape(x, (batch, count, x.shape[-1])), 1, count - 1)

    has_every_token = logits.rank == 3 and logits.shape[1] > 1
    y = last(logits, _DEEPEST) if has_every_token else logits
    return [b.reshape(y, (batch, logits.shape[-1]))]


def _is_shared(x: Value) -> bool:
    """By all tokens, as a bias or a scalar is."""
    return math.prod(x.shape[:-1]) == 1
