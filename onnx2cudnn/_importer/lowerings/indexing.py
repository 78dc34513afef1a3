"""Ops that read or write at given indices."""

from __future__ import annotations

import math

import numpy as np

from onnx2cudnn._importer.registry import lowers
from onnx2cudnn._importer.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import (
    INT64,
    Shape,
    require,
)


@lowers("Gather")
def gather(b: Tracer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    if isinstance(indices, Constant) and not isinstance(x, Constant):
        return b.take(x, x.axis(axis), indices.array)
    return b.emit(ops.Gather(x.axis(axis)), x, indices)


@lowers("GatherElements")
def gather_elements(b: Tracer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.emit(ops.GatherElements(x.axis(axis)), x, indices)


@lowers("GatherND")
def gather_nd(b: Tracer, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    rows = flat_indices(b, x.shape, indices, batch_dims)
    rest = x.shape[batch_dims + indices.shape[-1] :]
    return gather(b, b.reshape(x, (math.prod(x.shape[: x.rank - len(rest)]), *rest)), rows)


def flat_indices(b: Tracer, shape: Shape, indices: Value, batch_dims: int = 0) -> Value:
    """Merges the coordinates on the last axis of `indices` into one index over `shape`."""
    require(batch_dims + indices.shape[-1] <= len(shape), "the indices have too many coordinates")
    batch, indices = shape[:batch_dims], b.cast(indices, INT64)
    require(indices.shape[:batch_dims] == batch, "the batch axes of data and indices differ")
    samples = np.arange(math.prod(batch)).reshape(batch + (1,) * (indices.rank - 1 - batch_dims))
    flat: Value = b.constant(samples, INT64)
    for i, size in enumerate(shape[batch_dims : batch_dims + indices.shape[-1]]):
        coordinate = b.apply("checked_index", b.select(indices, indices.rank - 1, i), size)
        flat = b.add(b.mul(flat, size), coordinate)
    return b.expand(flat, indices.shape[:-1])
