"""Recognises softmax(scale * q @ k.T + mask) @ v, with any cap on its scores and any sinks."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from onnx2cudnn._compile.analysis.chains import chain, pointwise_operands, reachable
from onnx2cudnn._compile.analysis.magnitudes import fits
from onnx2cudnn._compile.analysis.matching import (
    either_order,
    operands,
    scaled,
    uncast,
    with_scalar,
)
from onnx2cudnn._compile.analysis.precision import may_be_float16, narrow_dtype
from onnx2cudnn._compile.capabilities import AttentionKernels
from onnx2cudnn._compile.passes.canonicalise.views import factors_of
from onnx2cudnn._compile.passes.fuse.attention import hidden_keys, sinks
from onnx2cudnn._compile.passes.fuse.attention.causality import CausalMask, causal_mask
from onnx2cudnn._compile.passes.fuse.attention.expressions import varies_by_query_and_key
from onnx2cudnn._compile.passes.fuse.attention.masks import (
    Guard,
    is_causal_mask,
    is_finite_mask,
    only_hides,
    prepared_mask,
)
from onnx2cudnn._compile.passes.fuse.attention.scores import (
    Scores,
    in_heads,
    keeps_rows,
    scale_and_mask,
    trace_scores,
)
from onnx2cudnn._compile.passes.rewriter import Rewriter, Rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Operand
from onnx2cudnn._ir.caches import is_cache
from onnx2cudnn._ir.constants import Constant, is_filled_with
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value, names_in
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import (
    FLOAT16,
    FLOAT32,
    LARGEST_FLOAT16,
    NARROW_FLOATS,
    DType,
    Shape,
    with_axis,
    with_rank,
)

_LARGEST_BFLOAT16 = 255 * 2.0**120
# Factors this near 1, like one over the root of a head's width, say nothing of an operand's range.
_MODERATE = 32
_MOST_WRAPPERS = 12  # views and scales around the queries or the keys


class _Match(NamedTuple):
    """`node` multiplies `weights`, which a softmax gives, with `v`. `keys` are transposed."""

    node: Node
    weights: Value
    guard: Guard
    scores: Scores
    q: Value
    keys: Value
    v: Value
    q_scale: float
    k_scale: float
    sinks: Value | None

    @property
    def parts(self) -> tuple[Value, ...]:
        steps = (result for result, _ in self.scores.steps)
        return self.scores.product, *steps, self.weights, self.node.inputs[0]


class _AnyAttention:
    zeroes_spoilt_rows = True

    def why_no_attention(self, dtype: DType, queries: int, widths: Sequence[int]) -> None:
        return None

    def takes_raw_mask(self, keys: int, varies_by_query: bool) -> bool:
        return True

    def needs_structure(self, keys: int) -> bool:
        return False


def rules(options: Options, backends: AttentionKernels) -> list[Rule]:
    return [Rule(["matmul"], functools.partial(fuse_attention, options=options, backends=backends))]


def fuse_attention(
    b: Rewriter, node: Node, options: Options, backends: AttentionKernels
) -> Value | None:
    """Where a softmax leads to `node` and stays unfused, its lineage says why."""
    weights, guard = _unguarded(_unwrapped(node.inputs[0]))
    with_sinks = None if guard else sinks.before_drop(weights)
    weights = with_sinks or weights
    if not (softmax := _nearest_softmax(weights)):
        return None
    if softmax.output is not weights:
        assert weights.op
        b.decline(softmax, Declined(f"a {weights.op.name} comes between it and the values"))
        return None
    found = _match(b, node, softmax, guard, has_sinks=with_sinks is not None)
    if isinstance(found, Declined):
        b.decline(softmax, found)
        return None
    if declined := _why_not_fused(b, found, options, backends):
        b.decline(softmax, declined)
        return None if _is_16_bit(found.v, options) else _with_scale_on_scores(b, found)
    if isinstance(fused := _fuse(b, found, options, backends), Declined):
        b.decline(softmax, fused)
        return None
    return fused


ANALYSIS_RULES = rules(Options(), _AnyAttention())


def _nearest_softmax(value: Value) -> Node | None:
    """The softmax that gives `value`, or that is a few pointwise ops before it."""
    near = reachable(value, pointwise_operands, 2)
    return next((x.node for x in near if isinstance(x.op, ops.Softmax)), None)


def _match(
    b: Rewriter, node: Node, softmax: Node, guard: Guard, has_sinks: bool
) -> _Match | Declined:
    weights, v = softmax.output, node.inputs[1]
    if softmax.op != ops.Softmax((weights.rank - 1,)):
        return Declined("it does not normalise over the keys alone")
    if not (
        logits := sinks.scores_and_sinks(weights.source) if has_sinks else (weights.source, None)
    ):
        return Declined("its last weight is dropped, and is not that of a sink")
    if isinstance(scores := trace_scores(logits[0]), Declined):
        return scores
    assert scores.product.node
    queries, keys = scores.product.node.inputs
    if min(keys.rank, v.rank) < 3:
        return Declined("its keys or its values have no batch axis")
    (q, q_scale), (keys, k_scale) = _unscaled(b, queries), _unscaled(b, keys)
    return _Match(node, weights, guard, scores, q, keys, v, q_scale, k_scale, logits[1])


def _is_16_bit(v: Value, options: Options) -> bool:
    return v.dtype in NARROW_FLOATS or (v.dtype == FLOAT32 and narrow_dtype(options) is not None)


def _why_not_fused(
    b: Rewriter, found: _Match, options: Options, backends: AttentionKernels
) -> Declined | None:
    q, v = found.q, found.v
    stored = FLOAT16 if _is_16_bit(v, options) else v.dtype
    if declined := backends.why_no_attention(stored, q.shape[-2], (q.shape[-1], v.shape[-1])):
        return declined
    if options.keep_fp32 and v.dtype == FLOAT32 and narrow_dtype(options):
        names = names_in((b.lineage, *(x.node.lineage for x in found.parts if x.node)))
        if not set(options.keep_fp32).isdisjoint(names):
            return Declined("that would be in 16 bits, and keep_fp32 names a part of it")
    if not b.is_exclusive(found.node.inputs[0]):
        return Declined("something else reads the attention weights")
    if q.dtype.itemsize > v.dtype.itemsize and any(
        uncast(x.root).dtype != v.dtype for x in (q, found.keys)
    ):
        return Declined(f"the scores are computed in {q.dtype}, and the values are {v.dtype}")
    return None


def _fuse(
    b: Rewriter, found: _Match, options: Options, backends: AttentionKernels
) -> Value | Declined:
    node, _, guard, scores, q, keys, v, q_scale, k_scale, sink = found
    # A factor stays with an operand that may need it to fit float16.
    q_factor, k_factor = (
        factor if may_be_float16(v, options) and _may_need(x, factor) else 1.0
        for x, factor in ((q, q_scale), (keys, k_scale))
    )
    scale = q_scale * k_scale / (q_factor * k_factor)

    shape = _batch_and_heads(b, found) + scores.product.shape[-2:]
    if isinstance(terms := scale_and_mask(b, scores, scale, shape), Declined):
        return terms
    scale, cap, gains, mask, visible = terms
    if v.dtype == FLOAT32 and not fits(scale):
        return Declined(f"a scale of {scale:.3g} suggests operands of an extreme size")
    k = b.move_axis(keys, -1, -2)
    causal = (
        isinstance(mask, Constant) and mask.shape[2:] == shape[2:] and mask.fact(is_causal_mask)
    )
    # The causal form selects, as the graph does. A mask is only added.
    hides = visible is not None and not causal and not hidden_keys.values_share_faults(q, k, v)
    guards_fed_scores = guard == "isnan" and any(map(_is_fed, (q, k)))

    q, k, v = (b.reshape(b.cast(x, v.dtype), shape[:2] + x.shape[-2:]) for x in (q, k, v))
    if (shared := (_shared_heads(b, k), _shared_heads(b, v)))[0].shape[1] == shared[1].shape[1]:
        k, v = shared
    q, k = b.mul(q, q_factor), b.mul(k, k_factor)
    q = b.mul(q, b.cast(gains, q.dtype)) if gains else q
    if hides and visible:
        largest = LARGEST_FLOAT16 if may_be_float16(v, options) else _LARGEST_BFLOAT16
        q, k = hidden_keys.shielded(b, q, k, visible, largest)

    op, others = ops.Attention(scale, causal, cap=cap, has_sinks=sink is not None), []
    lineage, b.lineage = b.lineage, ()
    band = None
    if mask and not causal and (band := _causal_for_cudnn(b, op, mask, shape, backends)):
        op, lineage = (
            dataclasses.replace(op, causal=True, window=band.window),
            (lineage, band.lineage),
        )
        if band.seen:
            seen = b.expand(band.seen, with_axis(with_rank(band.seen.shape, 4), 3, shape[3]))
            others.append(b.where(seen, b.constant(0, FLOAT32), op.HIDDEN))
    elif mask and not causal and not is_filled_with(mask, 0):
        op, mask = _masked(b, op, mask, guard, shape[3], backends)
        others.append(mask)
    if sink:
        others.append(in_heads(b, sink, (*sink.shape[:-1], shape[3]), shape))
    b.lineage = lineage
    b.absorb(*found.parts)
    if sink:
        b.absorb_between(node.inputs[0], scores.result, sink)
    y = b.emit(op, *(_widened(b, x) for x in (q, k, v)), *others)
    y = b.slice(y, 3, range(v.shape[3]))
    if band and band.seen:
        y = b.where(band.blind_queries(b), _without_keys(b, y, v, band.hidden, guard), y)
    if guards_fed_scores:
        y = hidden_keys.with_spoilt_rows_zeroed(b, y, v)
    return b.reshape(y, node.output.shape)


def _causal_for_cudnn(
    b: Rewriter, op: ops.Attention, mask: Value, shape: Shape, backends: AttentionKernels
) -> CausalMask | None:
    """The structure of a mask that is too large to store, if cuDNN is to run the attention."""
    queries, keys = shape[2:]
    if not (op.suits_cudnn and varies_by_query_and_key(mask) and backends.needs_structure(keys)):
        return None
    found = causal_mask(b, mask)
    return found if found and queries <= keys else None


def _without_keys(b: Rewriter, y: Value, v: Value, hidden: float, guard: Guard) -> Operand:
    """What a query gives that sees no key. A finite mask swallows all its scores alike."""
    if hidden == -math.inf:
        return 0 if guard else math.nan
    return hidden_keys.for_each_head(b, b.reduce("mean", v, [2]), y)


def _masked(
    b: Rewriter, op: ops.Attention, mask: Value, guard: Guard, keys: int, backends: AttentionKernels
) -> tuple[ops.Attention, Value]:
    """The op and its mask, which is prepared only where that is needed."""
    guard = guard if guard and not is_finite_mask(mask) else None
    is_raw = not op.suits_cudnn or backends.takes_raw_mask(keys, varies_by_query_and_key(mask))
    is_raw = is_raw and (guard != "isnan" or backends.zeroes_spoilt_rows or only_hides(mask))
    op = dataclasses.replace(op, empty_rows="zero" if guard else None, raw_mask=is_raw)
    if is_raw:
        return op, mask
    return op, prepared_mask(b, b.expand(mask, with_axis(mask.shape, 3, keys)), guard)


def _widened(b: Rewriter, x: Value) -> Value:
    """With zeros, up to the multiple of 8 that tensor cores need."""
    return b.pad(x, (0,) * 4, (0, 0, 0, -x.shape[3] % 8))


def _is_fed(x: Value) -> bool:
    return x.root.node is None and not is_cache(x.root)


def _may_need(x: Value, factor: float) -> bool:
    """Whether `x` may fit float16 only once it is multiplied by `factor`."""
    already_narrow = uncast(x.root).dtype == FLOAT16
    moderate = 1 / _MODERATE <= factor <= _MODERATE
    return not already_narrow and not (moderate and hidden_keys.is_ordinary(x))


def _batch_and_heads(b: Rewriter, found: _Match) -> Shape:
    """As the graph has them. Where it merges them, as they were, so that nothing is copied."""
    q, scores = found.q, found.scores
    results = [*(result for result, _ in scores.steps), scores.product, found.node.output]
    for x in (*results, q.source) if keeps_rows(q) else results:
        if x.rank == 4:
            return x.shape[:2]
    *batch, heads = q.shape[:-2]
    if batch:
        return math.prod(batch), heads
    match factors_of(b, q):
        case [[*outer, inner], _, [width]] if inner.stride == width.extent:
            if not is_symbolic([inner.size]):
                return math.prod(factor.size for factor in outer), inner.size
    return heads, 1


def _unwrapped(value: Value) -> Value:
    """Looks through casts, and reshapes of the batch axes."""
    return chain(uncast(value), lambda x: uncast(x.source) if keeps_rows(x) else None)[-1]


def _unguarded(value: Value) -> tuple[Value, Guard]:
    """Matches the two ways to zero the rows that see no key: by their NaNs, or by their mask."""
    match operands(value, "where"):
        case (test, zero, x) if is_filled_with(zero, 0):
            if operands(test, "isnan") == (x,):
                return _unwrapped(x), "isnan"
            if _finds_empty_rows(test, x):
                return _unwrapped(x), "mask"
    return value, None


def _finds_empty_rows(test: Value, weights: Value) -> bool:
    """Whether `test` is max(mask) == -inf, for the mask that is added just before the softmax."""
    peak, number = with_scalar(test, "equal") or (test, 0)
    if number != -math.inf or not operands(weights, "softmax"):
        return False
    mask = peak.source if peak.op == ops.Reduce((peak.rank - 1,), "max") else peak
    if mask is peak and weights.shape[-1] != 1:  # the maximum of one key is that key
        return False
    mask = mask.source if isinstance(mask.op, ops.Expand) else mask
    return any(
        term is mask and not operands(scores, "add")
        for term, scores in either_order(weights.source, "add")
    )


def _unscaled(b: Rewriter, value: Value) -> tuple[Value, float]:
    """Takes the numbers that multiply `value` out from under any views of it."""

    def operand(y: Value) -> Value | None:
        if found := scaled(y):
            return found[0] if found[1] > 0 and b.is_exclusive(y) else None
        return y.source if isinstance(y.op, ops.Reshape | ops.Transpose | ops.Expand) else None

    x, *results = reversed(chain(value, operand, _MOST_WRAPPERS))
    b.absorb(*filter(scaled, results))
    scale = 1.0
    for y in results:
        if isinstance(y.op, ops.View):
            x = y if x is y.source else b.view(y.op, x)
        elif found := scaled(y):
            scale *= found[1]
    return x, scale


def _with_scale_on_scores(b: Rewriter, found: _Match) -> Value | None:
    """Moves the operands' factors to the scores, where they join the softmax kernel."""
    node, old, scale = found.node, found.scores.product, found.q_scale * found.k_scale
    if scale == 1 or not fits(scale):  # unscaled scores could overflow
        return None
    new = b.mul(b.matmul(found.q, found.keys), scale)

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
