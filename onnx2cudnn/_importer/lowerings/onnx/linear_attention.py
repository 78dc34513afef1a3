"""Linear attention with a decay and the delta rule, in chunks of tokens and with no loop.

For each token, a head's state S of `[key width, value width]` becomes

    S = exp(decay) * S;    u = rate * (v - k @ S);    S = S + outer(k, u);    y = q @ S

With no rate, `u` is `v`. Within a chunk, the updates `u` solve one triangular system, so a chunk
is an affine map of the state that it starts from. A parallel scan composes those maps.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from onnx2cudnn._importer.lowerings.onnx.attention import join_heads, repeat_heads, split_heads
from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.dims import all_equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.scans import accumulate, delayed, in_pieces
from onnx2cudnn._ir.types import require

UpdateRule: TypeAlias = Literal["linear", "gated", "delta", "gated_delta"]

# With a decay for each key channel, every pair of a chunk's tokens stores a vector.
_CHUNK, _CHUNK_WITH_CHANNEL_DECAY = 64, 16


class Tokens(NamedTuple):
    """Each is `[batch, heads, tokens, width]`, with a head for each output, or for each state."""

    q: Value
    k: Value
    v: Value
    decay: Value | None  # a logarithm, for each head or each key channel
    rate: Value | None


class Result(NamedTuple):
    y: Value
    states: Value  # after each chunk: [batch, heads, chunks, key width, value width]


def attend_linearly(
    b: Tracer,
    given: Tokens,
    past: Value | None,
    rule: UpdateRule,
    query_heads: int,
    heads: int,
    scale: float,
    every_state: bool = False,
) -> tuple[Value, ...]:
    """The output and the final state, then the state after each token if `every_state`."""
    tokens = _in_heads(b, given, rule, query_heads, heads, scale)
    y, after_chunks = _recur(b, tokens, _first_state(b, tokens, past), every_state)
    states = [b.select(after_chunks, 2, after_chunks.shape[2] - 1)]
    if every_state:
        states.append(b.move_axis(b.narrow(after_chunks, 2, 0, given.q.shape[1]), 2, 1))
    y = b.cast(join_heads(b, y), given.q.dtype)
    return y, *(b.cast(x, (past or given.q).dtype) for x in states)


def _in_heads(
    b: Tracer, given: Tokens, rule: UpdateRule, query_heads: int, heads: int, scale: float
) -> Tokens:
    """From inputs of `[batch, tokens, channels]`. Adjacent `heads` may share queries or keys."""
    q, k, v, decay, rate = (x and b.widen(x) for x in given)
    assert q and k and v
    fits = all(x.rank == 3 and all_equal(x.shape[:2], q.shape[:2]) for x in given if x)
    require(fits, "its inputs must have one batch and length, and one axis of channels")
    require(bool(decay) == ("gated" in rule), f"a decay goes with the gated rules, not {rule!r}")
    require(bool(rate) == ("delta" in rule), f"a beta goes with the delta rules, not {rule!r}")
    q, v = split_heads(b, q, query_heads), split_heads(b, v, heads)
    width = q.shape[3]
    k = repeat_heads(b, split_heads(b, k, k.shape[2] // width), heads)
    require(query_heads % heads == 0 or heads % query_heads == 0, "its heads do not form groups")
    require(not decay or decay.shape[2] in (heads, heads * width), "its decay does not suit heads")
    require(not rate or rate.shape[2] in (1, heads), "its beta does not suit its heads")
    q = repeat_heads(b, b.mul(q, scale or width**-0.5), max(query_heads, heads))
    decay, rate = (x and split_heads(b, x, min(x.shape[2], heads)) for x in (decay, rate))
    return Tokens(q, k, v, decay, rate)


def _first_state(b: Tracer, tokens: Tokens, past: Value | None) -> Value:
    shape = (*tokens.v.shape[:2], tokens.k.shape[3], tokens.v.shape[3])
    if not past:
        return b.full(shape, 0, tokens.v.dtype)
    require(all_equal(past.shape, shape), f"its state is {past.type}, not {[*shape]}")
    return b.cast(past, tokens.v.dtype)


def _recur(b: Tracer, tokens: Tokens, state: Value, every_state: bool) -> Result:
    length = tokens.q.shape[2]
    if length == 0:
        y = b.full((*tokens.q.shape[:3], tokens.v.shape[3]), 0, state.dtype)
        return Result(y, b.unsqueeze(state, 2))
    if length <= 1:
        return _step(b, tokens, state)
    by_channel = tokens.decay and tokens.decay.shape[3] > 1
    size = 1 if every_state else _CHUNK_WITH_CHANNEL_DECAY if by_channel else _CHUNK
    y, states = _chunks(b, Tokens._make(x and in_pieces(b, x, 2, size) for x in tokens), state)
    y = b.reshape(y, (*y.shape[:2], y.shape[2] * size, y.shape[4]))
    return Result(b.narrow(y, 2, 0, length), states)


def _step(b: Tracer, tokens: Tokens, state: Value) -> Result:
    """One token leaves tensor cores nothing to do, and they would round the state."""
    q, k, u = b.move_axis(tokens.q, 2, 3), b.move_axis(tokens.k, 2, 3), tokens.v
    if tokens.decay:
        state = b.mul(state, b.apply("exp", b.move_axis(tokens.decay, 2, 3)))
    if tokens.rate:
        u = b.mul(b.sub(u, b.reduce("sum", b.mul(k, state), [2])), tokens.rate)
    state = b.add(state, b.mul(k, u))
    y = b.reduce("sum", b.mul(q, repeat_heads(b, state, q.shape[1])), [2])
    return Result(y, b.unsqueeze(state, 2))


def _chunks(b: Tracer, tokens: Tokens, first: Value) -> Result:
    """The tokens are `[batch, heads, chunks, size, width]`."""
    q, k, u, decay, rate = tokens
    size, first = k.shape[3], b.unsqueeze(first, 2)
    decay = decay or b.full((*k.shape[:4], 1), 0, k.dtype)
    # From token j to token i. A difference of running sums would lose a weak decay after a strong.
    is_later = b.constant(np.tri(size, k=-1, dtype=bool)[..., None])
    steps = b.where(is_later, b.unsqueeze(decay, 4), 0)
    between = b.apply("exp", accumulate(b, "add", steps, 3))
    from_start = b.apply("exp", accumulate(b, "add", decay, 3))
    to_end = b.move_axis(b.mul(k, b.select(between, 3, size - 1)), 3, 4)

    # A chunk takes the state S to `kept @ S + added`, where `kept` may be only a diagonal.
    kept, erased = b.move_axis(b.narrow(from_start, 3, size - 1, 1), 3, 4), None
    if rate:
        solved = _inverse(b, b.mul(_scores(b, k, k, between, -1), rate))
        erased = b.matmul(solved, b.mul(b.mul(k, from_start), rate))
        u = b.matmul(solved, b.mul(u, rate))
    added = b.matmul(to_end, u)
    if erased:
        identity = b.constant(np.eye(k.shape[4]), k.dtype)
        kept = b.sub(b.where(b.apply("equal", identity, 1), kept, 0), b.matmul(to_end, erased))
    starts, ends = _scan(b, kept, added, first)
    u = b.sub(u, b.matmul(erased, starts)) if erased else u

    k, u, between, from_start, starts = (
        repeat_heads(b, x, q.shape[1]) for x in (k, u, between, from_start, starts)
    )
    within = b.matmul(_scores(b, q, k, between, 0), u)
    return Result(b.add(b.matmul(b.mul(q, from_start), starts), within), ends)


def _scores(b: Tracer, q: Value, k: Value, between: Value, diagonal: int) -> Value:
    """Each query times each key as it has decayed by then, up to a diagonal."""
    if between.shape[5] == 1:
        scores = b.mul(b.matmul(q, b.move_axis(k, 3, 4)), b.squeeze(between, 5))
    else:
        terms = b.mul(b.mul(b.unsqueeze(q, 4), b.unsqueeze(k, 3)), between)
        scores = b.squeeze(b.reduce("sum", terms, [5]), 5)
    return b.where(b.constant(np.tri(q.shape[3], k=diagonal, dtype=bool)), scores, 0)


def _inverse(b: Tracer, lower: Value) -> Value:
    """Of the identity plus a strictly `lower` triangle, by diagonal blocks that double in size.

    The series of its powers takes as few products, and cancels hugely where keys repeat.
    """
    size = lower.shape[-1]
    row, column = np.indices((size, size))
    inverse: Value = b.constant(row == column, lower.dtype)
    for level in range(size.bit_length() - 1):
        joining = b.where(b.constant((row ^ column) >> level == 1), lower, 0)
        joining = b.matmul(b.matmul(inverse, joining), inverse) if level else joining
        inverse = b.sub(inverse, joining)
    return inverse


def _scan(b: Tracer, kept: Value, added: Value, first: Value) -> tuple[Value, Value]:
    """The state before each chunk, and after it. Each round doubles the chunks that a map spans."""
    count, span = added.shape[2], 1
    compose = b.mul if kept.shape[4] == 1 else b.matmul
    while span < count:
        added = b.add(added, compose(kept, delayed(b, "add", added, 2, span)))
        earlier = compose(b.narrow(kept, 2, span, count - span), b.narrow(kept, 2, 0, count - span))
        kept, span = b.concat([b.narrow(kept, 2, 0, span), earlier], 2), 2 * span
    ends = b.add(added, compose(kept, first))
    return b.concat([first, b.narrow(ends, 2, 0, count - 1)], 2) if count > 1 else first, ends


@lowers("LinearAttention")
def linear_attention(
    b: Tracer,
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    wanted: tuple[bool, ...],
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: UpdateRule = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Value, ...]:
    """`chunk_size` is a hint that changes no result, and the size here is chosen for memory."""
    fits = q_num_heads == kv_num_heads if v_num_heads else q_num_heads % kv_num_heads == 0
    require(fits and v_num_heads % kv_num_heads == 0, "its heads do not form groups")
    require(q.shape[-1] * kv_num_heads == k.shape[-1] * q_num_heads, "keys must suit queries")
    given, heads = Tokens(q, k, v, decay, beta), v_num_heads or kv_num_heads
    return attend_linearly(b, given, past, update_rule, q_num_heads, heads, scale, any(wanted[2:]))
