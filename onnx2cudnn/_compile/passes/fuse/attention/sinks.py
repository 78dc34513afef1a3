"""Recognises attention sinks: one more score in each row, whose weight is then dropped."""

from __future__ import annotations

from onnx2cudnn._compile.analysis.matching import operands, uncast
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import with_axis


def before_drop(weights: Value) -> Value | None:
    """The softmax of which `weights` are all but the last column."""
    if not isinstance(weights.op, ops.Slice):
        return None
    whole, last = uncast(weights.source), weights.rank - 1
    shape = with_axis(whole.shape, last, whole.shape[last] - 1)
    drops_last = weights.op == ops.Slice((0,) * weights.rank, (1,) * weights.rank, shape)
    return whole if drops_last and isinstance(whole.op, ops.Softmax) else None


def scores_and_sinks(logits: Value) -> tuple[Value, Value] | None:
    """Takes a softmax's input apart. Subtracting a row's maximum first changes no weight."""
    logits, last = uncast(logits), logits.rank - 1
    match operands(logits, "sub"):
        case (x, peak) if peak.op == ops.Reduce((last,), "max") and peak.source is x:
            logits = uncast(x)
    match operands(logits, "concat"):
        case (scores, sinks) if logits.op == ops.Concat(last) and sinks.shape[last] == 1:
            return scores, sinks
    return None
