"""Chooses each row's next token, at the end of the wrapped graph.

A sample is the greatest of the logits plus Gumbel noise. The noise is a hash of a request's key and
the token's id, so it does not depend on what else is in the batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx2cudnn._generation.scheduler import Sampling
from onnx2cudnn._importer.lowerings.onnx.ordering import top_k
from onnx2cudnn._importer.lowerings.onnx.reductions import position_of
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.scans import accumulate
from onnx2cudnn._ir.types import FLOAT32, Array

NOT_A_NUMBER = -1  # the choice where the logits hold NaN, or their greatest is infinite

_SETTINGS = "\0temperature", "\0top_k", "\0top_p", "\0seed", "\0position"
_FEW, _ALL = 256, math.inf  # of the best tokens. Selecting a few is far quicker than sorting all.
_DIGITS = 23  # of a uniform number, which must round to neither 0 nor 1
_COLDEST = 1e-30


class Sampler(NamedTuple):
    inputs: tuple[str, ...] = ()  # none, if all rows are greedy
    ranked: float = 0  # how many of the best tokens it puts in order


def choose(b: Tracer, logits: Value, *settings: Value, ranked: float) -> Sequence[Value]:
    scores = b.cast(logits, FLOAT32) if settings else logits
    peak = b.reduce("max", scores, [1])
    if settings:
        temperature, k, p, seed, position = (b.unsqueeze(x, 1) for x in settings)
        scores = b.div(b.sub(scores, peak), b.apply("max", temperature, _COLDEST))
        if ranked:
            least = _least_kept(b, scores, int(min(ranked, scores.shape[1])), k, p)
            scores = b.where(b.apply("less", scores, least), -math.inf, scores)
        noise = b.where(b.apply("less", 0, temperature), _gumbel(b, scores, seed, position), 0)
        scores = b.add(scores, noise)
    is_finite = b.apply("less", b.apply("abs", peak), math.inf)
    return [b.where(is_finite, position_of(b, "max", scores, 1), NOT_A_NUMBER)]


def _least_kept(b: Tracer, scores: Value, ranked: int, k: Value, p: Value) -> Value:
    """The best `k` are kept, and of those the fewest that hold the share `p` of their mass."""
    best, _ = top_k(b, scores, ranked)
    is_kept = b.apply("less", b.positions(best.shape, 1), k)
    weights = b.where(is_kept, b.apply("exp", best), 0)
    before = b.sub(accumulate(b, "add", weights, 1), weights)
    is_needed = b.apply("less", before, b.mul(b.reduce("sum", weights, [1]), p))
    is_kept = b.apply("and", is_kept, b.apply("or", is_needed, b.apply("equal", p, 1)))
    least = b.reduce("min", b.where(is_kept, best, 0), [1])
    keeps_all = b.apply("and", b.apply("less", ranked, k), b.apply("equal", p, 1))
    return b.where(keeps_all, -math.inf, least)


def _gumbel(b: Tracer, scores: Value, seed: Value, position: Value) -> Value:
    key = b.apply("scramble", b.add(b.apply("scramble", seed), position))
    words = b.apply("scramble", b.add(key, b.positions(scores.shape, 1, key.dtype)))
    bits = b.cast(b.apply("shift_right", words, 64 - _DIGITS), FLOAT32)
    uniform = b.mul(b.add(bits, 0.5), 2.0**-_DIGITS)
    # Among many tokens the winner's number is tiny, and log(1 - u) would lose its digits.
    exponential = b.apply("neg", b.apply("log1p", b.apply("neg", uniform)))
    return b.apply("neg", b.apply("log", exponential))


def sampler(
    settings: Sequence[Sampling], positions: Sequence[int]
) -> tuple[Sampler, dict[str, Array]]:
    """The cheapest that serves all these rows, and its inputs but for the logits."""
    if not any(x.temperature for x in settings):
        return Sampler(), {}
    temperatures, ks, ps, seeds = zip(*settings, strict=True)
    cutting = [x.top_k or _ALL for x in settings if x.top_k or x.top_p < 1]
    ranked = _ALL if max(cutting, default=0) > _FEW else _FEW if cutting else 0
    columns = (
        np.array(temperatures, np.float32),
        np.array([k or np.iinfo(np.int64).max for k in ks], np.int64),
        np.array(ps, np.float32),
        np.array(seeds, np.uint64),
        np.array(positions, np.uint64),
    )
    return Sampler(_SETTINGS, ranked), dict(zip(_SETTINGS, columns, strict=True))
