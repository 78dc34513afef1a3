"""Recognises softmax(scale * q @ k.T + mask) @ v."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, is_filled_with, magnitude, uniform_value
from onnx2cudnn._ir.graph import Node, Value, names_in
from onnx2cudnn._ir.types import (
    BOOL,
    FLOAT32,
    FLOATS,
    NARROW_FLOATS,
    Array,
    Shape,
    with_axis,
    with_rank,
)
from onnx2cudnn._options import Options
from onnx2cudnn._passes.matching import either_order, operands, scaled, uncast, with_scalar
from onnx2cudnn._passes.precision import narrow_dtype
from onnx2cudnn._passes.rewriter import Rewriter, Rule

# A score this far below the others has no weight, and one this low swallows what is added to it.
_NEGLIGIBLE, _SWALLOWING = -1e4, -1e30
_WIDEST_HEAD = 256


@dataclass
class _Scores:
    """`product`, and the steps from it to the softmax, in order."""

    product: Value
    steps: list[tuple[Value, Value]]  # each step's result, and its operand that holds the scores


def rules(options: Options) -> list[Rule]:
    if options.architecture < 80:
        return []
    narrow = narrow_dtype(options) is not None
    kept = frozenset(options.keep_fp32)
    return [Rule(["matmul"], functools.partial(fuse_attention, narrow=narrow, kept=kept))]


def fuse_attention(b: Rewriter, node: Node, narrow: bool, kept: frozenset[str]) -> Value | None:
    weights, v = node.inputs
    weights, guarded = _unguarded(_unwrapped(weights))
    if weights.op != ops.Softmax((weights.rank - 1,)) or v.rank not in (3, 4):
        return None
    if not (scores := _trace_scores(weights.source)) or not scores.product.node:
        return None
    if scores.product.shape != node.inputs[0].shape or scores.product.node.inputs[1].rank != v.rank:
        return None
    (q, q_scale), (keys, k_scale) = (_unscaled(b, x) for x in scores.product.node.inputs)
    scale = q_scale * k_scale

    parts = scores.product, *(result for result, _ in scores.steps), weights, node.inputs[0]
    if kept and narrow and v.dtype == FLOAT32:
        if not kept.isdisjoint(names_in((b.lineage, *(x.node.lineage for x in parts if x.node)))):
            return None  # fused attention exists only in 16 bits
    sixteen_bits = v.dtype in NARROW_FLOATS or (narrow and v.dtype == FLOAT32)
    widths_suit = all(x.shape[-1] % 8 == 0 and x.shape[-1] <= _WIDEST_HEAD for x in (q, v))
    if not (sixteen_bits and widths_suit and b.is_exclusive(node.inputs[0])):
        if scale == 1 or sixteen_bits:  # unscaled scores could overflow 16 bits
            return None
        return _with_scale_on_scores(b, node, scores.product, b.mul(b.matmul(q, keys), scale))

    shapes = [result.shape for result, _ in scores.steps] + [scores.product.shape]
    shapes += [q.source.shape[:2] + scores.product.shape[-2:]] if _merges_heads(q) else []
    shape = next((s for s in shapes if len(s) == 4), (shapes[-1][0], 1, *shapes[-1][1:]))
    if not (terms := _scale_and_mask(b, scores, scale, shape)):
        return None
    scale, mask = terms
    k = b.move_axis(keys, -1, -2)
    q, k, v = (b.reshape(b.cast(x, v.dtype), shape[:2] + x.shape[-2:]) for x in (q, k, v))
    if (shared := (_shared_heads(b, k), _shared_heads(b, v)))[0].shape[1] == shared[1].shape[1]:
        k, v = shared

    causal = isinstance(mask, Constant) and mask.shape[2:] == shape[2:] and mask.fact(_is_causal)
    op, masks = ops.Attention(scale, causal), []
    if mask and not causal and not is_filled_with(mask, 0):
        if not _is_finite(mask):
            op = ops.Attention(scale, empty_rows="zero" if guarded else "nan")
        lineage, b.lineage = b.lineage, ()
        masks, b.lineage = (
            [_prepared(b, b.expand(mask, with_axis(mask.shape, 3, shape[3])))],
            lineage,
        )
    b.absorb(*parts)
    return b.reshape(b.emit(op, q, k, v, *masks), node.output.shape)


def _keeps_rows(value: Value) -> bool:
    return isinstance(value.op, ops.Reshape) and value.source.shape[-2:] == value.shape[-2:]


def _merges_heads(q: Value) -> bool:
    return q.rank == 3 and _keeps_rows(q) and q.source.rank == 4


def _unwrapped(value: Value) -> Value:
    while _keeps_rows(value := uncast(value)):
        value = value.source
    return value


def _unguarded(value: Value) -> tuple[Value, bool]:
    """Matches the two ways to zero the rows that see no key: by their NaNs, or by their mask."""
    match operands(value, "where"):
        case (test, zero, x) if is_filled_with(zero, 0):
            if operands(test, "isnan") == (x,) or _finds_empty_rows(test, x):
                return _unwrapped(x), True
    return value, False


def _finds_empty_rows(test: Value, weights: Value) -> bool:
    """Whether `test` is max(mask) == -inf, for the mask that is added just before the softmax."""
    peak, number = with_scalar(test, "equal") or (test, 0)
    if (
        number != -math.inf
        or peak.op != ops.Reduce((peak.rank - 1,), "max")
        or not operands(weights, "softmax")
    ):
        return False
    mask = peak.source.source if isinstance(peak.source.op, ops.Expand) else peak.source
    return any(
        term is mask and not operands(scores, "add")
        for term, scores in either_order(weights.source, "add")
    )


def _trace_scores(value: Value, depth: int = 8) -> _Scores | None:
    """Finds the matrix product behind a softmax's input."""
    if isinstance(value.op, ops.MatMul):
        return _Scores(value, [])
    if not depth or not value.node:
        return None
    if _keeps_rows(value) or uncast(value) is not value:
        candidates = [value.source]
    elif value.node.op.name in ("add", "sub", "mul", "div", "max", "where"):
        candidates = [x for x in value.node.inputs if x.type == value.type]
    else:
        return None
    for candidate in candidates:
        if scores := _trace_scores(candidate, depth - 1):
            scores.steps.append((value, candidate))
            return scores
    return None


def _scale_and_mask(
    b: Rewriter, scores: _Scores, scale: float, shape: Shape
) -> tuple[float, Value | None] | None:
    """Restates the steps as `scale * product + mask`, where they can be."""
    lineage, b.lineage = b.lineage, ()
    mask: Value | None = None
    inexact_fill = False

    def term(value: Value, beside: Shape) -> Value:
        value = b.cast(value, FLOAT32) if value.dtype != BOOL else value
        value = value.source if isinstance(value.op, ops.Expand) else value
        if beside == shape or math.prod(value.shape[:-2]) == 1:
            return b.reshape(value, with_rank(value.shape[-4:], 4))
        rows = with_rank(value.shape, 2)[-2:]
        return b.reshape(b.expand(value, beside[:-2] + rows), shape[:2] + rows)

    for result, x in scores.steps:
        assert result.node
        name, inputs = result.node.op.name, result.node.inputs
        if name in ("reshape", "cast"):
            continue
        if inexact_fill:
            return None
        if (factor := scaled(result)) and factor[1] > 0:
            scale, mask = scale * factor[1], mask and b.mul(mask, factor[1])
        elif name == "add" or (name == "sub" and inputs[0] is x):
            added = term(inputs[inputs[0] is x], result.shape)
            added = b.apply("neg", added) if name == "sub" else added
            mask = b.add(mask, added) if mask else added
        elif (floor := with_scalar(result, "max")) and floor[1] <= _SWALLOWING:
            mask = mask and b.apply("max", mask, floor[1])
        elif name == "where" and isinstance(other := inputs[2 if inputs[1] is x else 1], Constant):
            fill = other.fact(uniform_value)
            inexact_fill = fill is not None and fill > _SWALLOWING
            if fill is None or not fill <= _NEGLIGIBLE or (inexact_fill and mask):
                return None
            # The graph replaces masked scores. Adding does the same only if the sum swallows them.
            choices = [mask or b.constant(0, FLOAT32), b.constant(min(fill, _SWALLOWING), FLOAT32)]
            mask = b.where(term(inputs[0], result.shape), *choices[:: 1 if inputs[1] is x else -1])
        else:
            return None
    b.lineage = lineage
    return scale, mask and term(mask, shape)


def _unscaled(b: Rewriter, value: Value, depth: int = 12) -> tuple[Value, float]:
    """Takes the numbers that multiply `value` out from under any views of it."""
    if not depth:
        return value, 1.0
    if (found := scaled(value)) and found[1] > 0 and b.is_exclusive(value):
        b.absorb(value)
        x, scale = _unscaled(b, found[0], depth - 1)
        return x, scale * found[1]
    if isinstance(value.op, ops.Reshape | ops.Transpose | ops.Expand):
        x, scale = _unscaled(b, value.source, depth - 1)
        if x is not value.source:
            return b.view(value.op, x), scale
    return value, 1.0


def _with_scale_on_scores(b: Rewriter, node: Node, old: Value, new: Value) -> Value:
    """Rebuilds unfused attention from `new` scores, whose scale will join the softmax kernel."""

    @functools.cache
    def rebuilt(value: Value, depth: int) -> Value:
        if value is old or not depth or not value.node or value.size != old.size:
            return new if value is old else value
        inputs = tuple(rebuilt(x, depth - 1) for x in value.node.inputs)
        if inputs == value.node.inputs:
            return value
        b.lineage = value.node.lineage
        return b.emit(value.node.op, *inputs)

    weights = rebuilt(node.inputs[0], 14)
    b.lineage = node.lineage
    return b.matmul(weights, node.inputs[1])


def _shared_heads(b: Rewriter, x: Value) -> Value:
    """Undoes the repetition of key or value heads for grouped queries."""
    if isinstance(x.op, ops.Reshape) and isinstance(x.source.op, ops.Expand) and x.source.rank == 5:
        batch, heads, _, *rest = x.source.shape
        if (
            x.source.source.shape == (batch, heads, 1, *rest)
            and (batch, *rest) == x.shape[:1] + x.shape[2:]
        ):
            return b.squeeze(x.source.source, 2)
    if isinstance(x.op, ops.Expand) and x.source.shape == with_axis(x.shape, 1, 1):
        return x.source
    return x


def _is_finite(mask: Value) -> bool:
    """Whether `mask` is sure to hold no -inf."""
    pending, seen = [mask], set()
    while pending:
        if (value := pending.pop()) in seen or value.dtype not in FLOATS:
            continue
        seen.add(value)
        if isinstance(value, Constant):
            if not value.fact(magnitude) < math.inf:
                return False
            continue
        node = value.node
        if node is None or (
            node.op.name == "cast" and uncast(value).dtype.itemsize > value.dtype.itemsize
        ):
            return False
        # Two masks at the lowest float overflow where they are added.
        with_constant = node.op.name in ("add", "sub", "mul") and any(
            isinstance(x, Constant) for x in node.inputs
        )
        if not (
            with_constant or isinstance(node.op, ops.View) or node.op.name in ("where", "cast")
        ):
            return False
        pending += node.inputs
    return True


def _prepared(b: Rewriter, mask: Value) -> Value:
    """Moves huge negative entries to powers of two, well short of overflow.

    Fused kernels compute exp2(score * log2(e) - max * log2(e)) with one rounding, and at such sizes
    only a power of two makes that cancel. The entries still swallow the scores, as in the graph.
    """
    exponent = b.apply("round", b.mul(b.apply("log", b.apply("neg", mask)), 1 / math.log(2)))
    power = b.apply("neg", b.apply("pow", 2, b.apply("min", exponent, 100)))
    huge = b.where(b.apply("equal", mask, -math.inf), ops.Attention.HIDDEN, power)
    return b.where(b.apply("less", mask, -(2.0**27)), huge, mask)


def _is_causal(mask: Array) -> bool:
    seen = np.tri(*mask.shape[2:], dtype=np.bool_)
    return bool(np.where(seen, mask == 0, mask <= _SWALLOWING).all())
