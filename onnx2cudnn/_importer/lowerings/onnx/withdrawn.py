"""The experimental ops of ONNX's first releases, which old published models still hold."""

from __future__ import annotations

from onnx2cudnn._importer.lowerings.onnx.convolution import add_bias
from onnx2cudnn._importer.lowerings.onnx.normalization import mean_variance_norm
from onnx2cudnn._importer.lowerings.onnx.shapes import slice_axes
from onnx2cudnn._importer.lowerings.registry import Floats, Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import require

lowers("DynamicSlice")(slice_axes)


@lowers("Affine")
def affine(b: Tracer, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return b.add(b.mul(x, alpha), beta)


@lowers("Scale")
def scaled(b: Tracer, x: Value, *, scale: float = 1.0) -> Value:
    return b.mul(x, scale)


@lowers("ImageScaler")
def image_scaler(b: Tracer, x: Value, *, bias: Floats = (), scale: float = 1.0) -> Value:
    return add_bias(b, b.mul(x, scale), b.constant(bias, x.dtype) if bias else None)


@lowers("ScaledTanh")
def scaled_tanh(b: Tracer, x: Value, *, alpha: float, beta: float) -> Value:
    return b.mul(b.apply("tanh", b.mul(x, beta)), alpha)


@lowers("ParametricSoftplus")
def parametric_softplus(b: Tracer, x: Value, *, alpha: float, beta: float) -> Value:
    return b.mul(b.apply("softplus", b.mul(x, beta)), alpha)


@lowers("Crop")
def crop(b: Tracer, x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`scale` is the height and width to keep. It overrides the right and bottom borders."""
    require(x.rank == 4, f"{x.type} is not a batch of images")
    require(len(border) == 4, "border must give the left, top, right and bottom")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    require(min(height, width) >= 0, f"border {list(border)} removes more than {x.type} has")
    return b.slice(b.slice(x, 2, range(top, top + height)), 3, range(left, left + width))


@lowers("MeanVarianceNormalization")
def mean_variance_norm_by_flags(
    b: Tracer, x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    """As in ONNX Runtime, the samples of a batch share their statistics."""
    axes = tuple(axis for axis in range(x.rank) if across_channels or axis != 1)
    if normalize_variance:
        return mean_variance_norm(b, x, axes=axes)
    return b.sub(x, b.reduce("mean", x, axes))
