"""Normalisation. Statistics are never narrower than float32, whatever `stash_type` allows."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

from onnx2cudnn._importer.lowerings.onnx.reductions import lp_norm
from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.reading.files import element_type
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT64, compute_dtype, require
from onnx2cudnn._util.errors import UnsupportedError

StashType: TypeAlias = Literal[1, 10, 11, 16]  # float32, float16, float64, bfloat16


def stashed(b: Tracer, x: Value, stash_type: StashType) -> Value:
    return b.cast(x, FLOAT64) if element_type(stash_type) == FLOAT64 else x


def _per_channel(b: Tracer, vector: Value, x: Value) -> Value:
    require(equal(vector.size, x.shape[1]), f"{vector.type} does not suit the channels of {x.type}")
    return b.along(vector, 1, x.rank)


def _affine(b: Tracer, x: Value, scale: Value, bias: Value | None) -> Value:
    y = b.mul(x, b.cast(scale, x.dtype))
    return b.add(y, b.cast(bias, x.dtype)) if bias else y


@lowers("BatchNormalization")
def batch_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    wanted: tuple[bool, ...] = (),
) -> tuple[Value, ...]:
    if not training_mode and any(wanted[1:]):
        raise UnsupportedError("training outputs need training_mode=1, which opset 14 brought")
    channels = b.unsqueeze(x, 1) if x.rank == 1 else x
    gain, shift, *running = (
        b.cast(_per_channel(b, p, channels) if spatial else p, compute_dtype(x.dtype))
        for p in (scale, bias, mean, variance)
    )
    if not training_mode:
        factor = b.div(gain, b.apply("sqrt", b.add(running[1], epsilon)))
        return (
            b.reshape(
                _affine(b, channels, factor, b.sub(shift, b.mul(running[0], factor))), x.shape
            ),
        )
    op = ops.NormWithStatistics((0, *range(2, channels.rank)), epsilon, over_batch=True)
    y, batch_mean, inverse_deviation = b.emit_all(op, channels, gain, shift)
    if 0 <= epsilon <= 0.1:  # a larger one would swamp the variance that it was added to
        batch_variance = b.apply("relu", b.sub(b.apply("pow", inverse_deviation, -2), epsilon))
    else:
        centred = b.sub(b.cast(channels, batch_mean.dtype), batch_mean)
        batch_variance = b.reduce("mean", b.mul(centred, centred), op.axes)
    batch = batch_mean, batch_variance
    updated = (
        b.cast(
            b.reshape(b.add(b.mul(new, 1 - momentum), b.mul(old, momentum)), given.shape),
            given.dtype,
        )
        for given, old, new in zip((mean, variance), running, batch, strict=True)
    )
    return b.reshape(y, x.shape), *updated


@lowers("LayerNormalization")
def layer_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
    wanted: tuple[bool, ...] = (),
) -> tuple[Value, ...]:
    """The result has the type of `scale`, which before opset 17 need not be that of `x`."""
    axes, x = tuple(range(x.axis(axis), x.rank)), stashed(b, x, stash_type)
    if scale.dtype.itemsize > x.dtype.itemsize:
        x = b.cast(x, scale.dtype)
    if not any(wanted[1:]):
        return (_affine(b, b.cast(b.emit(ops.Norm(axes, epsilon), x), scale.dtype), scale, bias),)
    op = ops.NormWithStatistics(axes, epsilon, over_batch=False)
    shift = bias or b.full(scale.shape, 0, scale.dtype)
    y, *statistics = b.emit_all(op, x, b.cast(scale, x.dtype), b.cast(shift, x.dtype))
    stash = element_type(stash_type)
    return b.cast(y, scale.dtype), *(b.cast(statistic, stash) for statistic in statistics)


@lowers("RMSNormalization")
def rms_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> Value:
    op = ops.Norm(tuple(range(x.axis(axis), x.rank)), epsilon, centred=False)
    return b.mul(b.cast(b.emit(op, stashed(b, x, stash_type)), scale.dtype), scale)


@lowers("InstanceNormalization")
def instance_norm(
    b: Tracer, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    y = b.emit(ops.Norm(tuple(range(2, x.rank)), epsilon), x)
    return _affine(b, y, _per_channel(b, scale, x), _per_channel(b, bias, x))


@lowers("GroupNormalization")
def group_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> Value:
    """Scale and bias are for each group in opset 18, and for each channel from opset 21."""
    grouped = b.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    op = ops.Norm(tuple(range(2, grouped.rank)), epsilon)
    y = b.cast(b.emit(op, stashed(b, grouped, stash_type)), x.dtype)
    shape = (num_groups, scale.size // num_groups) + (1,) * (x.rank - 2)
    return b.reshape(_affine(b, y, b.reshape(scale, shape), b.reshape(bias, shape)), x.shape)


@lowers("MeanVarianceNormalization", since=9)
def mean_variance_norm(
    b: Tracer, x: Value, *, axes: Ints | None = None, epsilon: float = 1e-9
) -> Value:
    """Before opset 29, ONNX's own function subtracts two moments, which cancel at a large mean."""
    if axes is None:
        axes = tuple(axis for axis in (0, 2, 3) if axis < x.rank)
    axes, wide = axes or tuple(range(x.rank)), b.widen(x)
    centred = b.sub(wide, b.reduce("mean", wide, axes))
    deviation = b.apply("sqrt", b.reduce("mean", b.mul(centred, centred), axes))
    return b.cast(b.div(centred, b.add(deviation, epsilon)), x.dtype)


@lowers("LpNormalization")
def lp_normalization(b: Tracer, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    length = lp_norm(b, b.widen(x), (axis,), p)
    return b.cast(b.where(b.apply("equal", length, 0), 0, b.div(b.widen(x), length)), x.dtype)


@lowers("LRN")
def local_response_norm(
    b: Tracer, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    wide = b.widen(x)
    # The channels become a spatial axis, so that pooling averages over neighbouring ones.
    squares = b.reshape(b.mul(wide, wide), (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    window = ops.Window((size, 1), (1, 1), (1, 1), ((size - 1) // 2, 0), (size // 2, 0))
    mean = b.reshape(b.emit(ops.Pool(window, "mean"), squares), x.shape)
    return b.cast(b.div(wide, b.apply("pow", b.add(b.mul(mean, alpha), bias), beta)), x.dtype)
