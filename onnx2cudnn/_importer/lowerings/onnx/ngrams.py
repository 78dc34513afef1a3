"""Counts of n-grams in sequences of integers."""

from __future__ import annotations

import itertools
from typing import Literal

import numpy as np

from onnx2cudnn._importer.lowerings.onnx.indexing import scatter
from onnx2cudnn._importer.lowerings.registry import Floats, Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT32, INT64, require


@lowers("TfIdfVectorizer", pins=True)
def tf_idf(
    b: Tracer,
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats | None = None,
) -> Value:
    require(x.rank in (1, 2), f"{x.type} must be a sequence, or a batch of them")
    tokens = b.flatten(b.cast(x, INT64), x.rank - 1)
    batch, length = tokens.shape
    counts = []
    for n, (start, end) in enumerate(itertools.pairwise((*ngram_counts, len(pool_int64s))), 1):
        pool = b.constant(np.reshape(pool_int64s[start:end], (-1, 1, n)), INT64)
        gaps = range(1, min(max_skip_count, length) + 2 if n > 1 else 2)
        limits.check_table(len(gaps), length, n)
        places = [
            range(first, first + n * gap, gap)
            for gap in gaps
            for first in range(length - (n - 1) * gap)
            if min_gram_length <= n <= max_gram_length
        ]
        grams = b.unsqueeze(b.take(tokens, 1, np.reshape(places, (-1, n))), 1)
        found = b.cast(b.reduce("min", b.apply("equal", grams, pool), [3]), FLOAT32)
        counts.append(b.squeeze(b.reduce("sum", found, [2]), 2, 3))
    each, width = b.concat(counts, 1), max(ngram_indexes) + 1
    columns = b.expand(b.constant(ngram_indexes, INT64), each.shape)
    y = scatter(b, b.full((batch, width), 0, FLOAT32), columns, each, 1, "add")
    if mode == "IDF":
        y = b.apply("min", y, 1)
    if weights and mode != "TF":
        indexes, factors = b.constant(ngram_indexes, INT64), b.constant(weights, FLOAT32)
        y = b.mul(y, scatter(b, b.full((width,), 0, FLOAT32), indexes, factors, 0))
    return b.reshape(y, (*x.shape[:-1], width))
