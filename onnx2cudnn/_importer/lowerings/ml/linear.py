"""Linear models, and how any model's scores become its outputs."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from onnx2cudnn._importer.lowerings.ml.features import DOMAIN, as_rows
from onnx2cudnn._importer.lowerings.onnx.indexing import gather
from onnx2cudnn._importer.lowerings.onnx.reductions import position_of, softmax
from onnx2cudnn._importer.lowerings.registry import Floats, Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT32, INT64, require

Transform: TypeAlias = Literal["NONE", "LOGISTIC", "SOFTMAX"]


def transformed(b: Tracer, scores: Value, transform: Transform) -> Value:
    if transform == "NONE":
        return scores
    return softmax(b, scores) if transform == "SOFTMAX" else b.apply("sigmoid", scores)


def best_label(b: Tracer, scores: Value, labels: Ints) -> Value:
    """The first class wins a tie."""
    return gather(b, b.constant(labels, INT64), b.squeeze(position_of(b, "max", scores, 1), 1))


def _scores(b: Tracer, x: Value, count: int, coefficients: Floats, intercepts: Floats) -> Value:
    rows = b.cast(as_rows(b, x), FLOAT32)
    fits = count > 0 and len(coefficients) == count * rows.shape[1]
    require(fits, f"{len(coefficients)} coefficients do not give {count} scores of {x.type}")
    require(len(intercepts) in (0, count), f"it needs {count} intercepts, or none")
    y = b.matmul(rows, b.constant(np.reshape(coefficients, (count, -1)).T.copy(), FLOAT32))
    return b.add(y, b.constant(intercepts, FLOAT32)) if intercepts else y


@lowers("LinearRegressor", domain=DOMAIN)
def linear_regressor(
    b: Tracer,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: Literal["NONE"] = "NONE",
    targets: int = 1,
) -> Value:
    return _scores(b, x, targets, coefficients, intercepts)


@lowers("LinearClassifier", domain=DOMAIN)
def linear_classifier(
    b: Tracer,
    x: Value,
    *,
    classlabels_ints: Ints = (),
    coefficients: Floats,
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    """`multi_class` only records how it was trained."""
    scores = _scores(b, x, len(classlabels_ints), coefficients, intercepts)
    return best_label(b, scores, classlabels_ints), transformed(b, scores, post_transform)
