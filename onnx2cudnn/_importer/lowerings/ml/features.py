"""The steps that prepare a table of features, and that label a table of results."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from onnx2cudnn._importer.lowerings.onnx.indexing import from_start, gather
from onnx2cudnn._importer.lowerings.onnx.reductions import lp_norm
from onnx2cudnn._importer.lowerings.registry import Floats, Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT32, FLOAT64, FLOATS, require

DOMAIN = "ai.onnx.ml"


def as_rows(b: Tracer, x: Value) -> Value:
    """A vector is one row."""
    require(x.rank in (1, 2), f"it takes rows of features, not {x.type}")
    return b.unsqueeze(x, 0) if x.rank == 1 else x


def _per_feature(b: Tracer, name: str, numbers: Floats | Ints, x: Value) -> Value:
    if len(numbers) == 1:
        return b.constant(numbers[0], x.dtype)
    fits = x.rank in (1, 2) and len(numbers) == x.shape[-1]
    require(fits, f"{name} has {len(numbers)} numbers, which do not suit {x.type}")
    return b.constant(numbers, x.dtype)


@lowers("Scaler", domain=DOMAIN)
def scaler(b: Tracer, x: Value, *, offset: Floats = (0,), scale: Floats = (1,)) -> Value:
    x = x if x.dtype == FLOAT64 else b.cast(x, FLOAT32)
    centred = b.sub(x, _per_feature(b, "offset", offset, x))
    return b.cast(b.mul(centred, _per_feature(b, "scale", scale, x)), FLOAT32)


@lowers("Normalizer", domain=DOMAIN)
def normalizer(b: Tracer, x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    rows = b.cast(as_rows(b, x), FLOAT32)
    size = b.reduce("max", rows, [1]) if norm == "MAX" else lp_norm(b, rows, (1,), int(norm[1]))
    return b.reshape(b.div(rows, b.where(b.apply("equal", size, 0), 1, size)), x.shape)


@lowers("Binarizer", domain=DOMAIN)
def binarizer(b: Tracer, x: Value, *, threshold: float = 0.0) -> Value:
    real = x if x.dtype in FLOATS else b.cast(x, FLOAT64)
    return b.cast(b.apply("less", threshold, real), x.dtype)


@lowers("Imputer", domain=DOMAIN)
def imputer(
    b: Tracer,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    is_real = x.dtype in FLOATS
    replaced = replaced_value_float if is_real else replaced_value_int64
    imputed = imputed_value_floats if is_real else imputed_value_int64s
    is_missing = b.apply("isnan", x) if math.isnan(replaced) else b.apply("equal", x, replaced)
    return b.where(is_missing, _per_feature(b, "imputed_value", imputed, x), x)


@lowers("ArrayFeatureExtractor", domain=DOMAIN)
def extract_features(b: Tracer, x: Value, indices: Value) -> Value:
    require(x.rank, "it cannot index a scalar")
    flat = from_start(b, b.reshape(indices, (indices.size,)), x.shape[-1])
    taken = gather(b, x, flat, axis=-1)
    return b.unsqueeze(taken, 0) if x.rank == 1 else taken


@lowers("ZipMap", domain=DOMAIN)
def zip_map(
    b: Tracer, x: Value, *, classlabels_int64s: Ints = (), classlabels_strings: tuple[str, ...] = ()
) -> Value:
    """It stays a tensor until a run returns it. As in ONNX Runtime, its labels are sorted."""
    rows, labels = as_rows(b, x), classlabels_int64s or classlabels_strings
    require(rows.shape[1] == len(labels), f"{len(labels)} labels do not suit {x.type}")
    return b.take(b.cast(rows, FLOAT32), 1, np.argsort(labels))
