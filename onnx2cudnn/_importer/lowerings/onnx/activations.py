"""Activations that take parameters, or that are built from simpler functions."""

from __future__ import annotations

from typing import Literal

from onnx2cudnn._importer.lowerings.onnx.reductions import floating
from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.constants import scalar
from onnx2cudnn._ir.graph import Value


@lowers("Clip", since=11)
def clip(b: Tracer, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    # cuDNN runs ReLU followed by a minimum hundreds of times faster than ReLU with an upper clip.
    if low is not None:
        low = b.reshape(low, ())
        x = b.apply("relu", x) if scalar(low) == 0 else b.apply("max", x, low)
    return x if high is None else b.apply("min", x, b.reshape(high, ()))


@lowers("Clip")
def clip_by_attributes(
    b: Tracer, x: Value, *, min: float | None = None, max: float | None = None
) -> Value:
    return clip(b, x, *(None if end is None else b.constant(end, x.dtype) for end in (min, max)))


@lowers("LeakyRelu")
def leaky_relu(b: Tracer, x: Value, *, alpha: float = 0.01) -> Value:
    return b.apply("leaky_relu", x, alpha)


@lowers("PRelu")
def parametric_relu(b: Tracer, x: Value, slope: Value) -> Value:
    return b.apply("leaky_relu", x, slope)


@lowers("ThresholdedRelu")
def thresholded_relu(b: Tracer, x: Value, *, alpha: float = 1.0) -> Value:
    return b.where(b.apply("less", alpha, x), x, 0)


@lowers("Elu")
def elu(b: Tracer, x: Value, *, alpha: float = 1.0) -> Value:
    return b.apply("elu", x, alpha)


@lowers("Selu")
def selu(
    b: Tracer,
    x: Value,
    *,
    alpha: float = 1.67326319217681884765625,
    gamma: float = 1.05070102214813232421875,
) -> Value:
    return b.mul(b.apply("elu", x, alpha), gamma)


@lowers("Celu")
def celu(b: Tracer, x: Value, *, alpha: float = 1.0) -> Value:
    bent = b.mul(b.sub(b.apply("exp", b.div(b.widen(x), alpha)), 1), alpha)
    return b.add(b.apply("relu", x), b.cast(b.apply("min", bent, 0), x.dtype))


@lowers("Shrink")
def shrink(b: Tracer, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    """ONNX's own function would round the attributes to an integer input's type."""
    y = floating(b, x)
    above = b.where(b.apply("less", lambd, y), b.sub(y, bias), 0)
    return b.cast(b.where(b.apply("less", y, -lambd), b.add(y, bias), above), x.dtype)


@lowers("HardSigmoid")
def hard_sigmoid(b: Tracer, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.clamp(b.add(b.mul(x, alpha), beta), 0, 1)


@lowers("HardSwish")
def hard_swish(b: Tracer, x: Value) -> Value:
    return b.mul(x, hard_sigmoid(b, x, alpha=1 / 6))


@lowers("Swish")
def swish(b: Tracer, x: Value, *, alpha: float = 1.0) -> Value:
    return b.apply("silu", x) if alpha == 1 else b.mul(x, b.apply("sigmoid", b.mul(x, alpha)))


@lowers("Gelu")
def gelu(b: Tracer, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return b.apply("gelu" if approximate == "none" else "gelu_tanh", x)


@lowers("Mish")
def mish(b: Tracer, x: Value) -> Value:
    return b.mul(x, b.apply("tanh", b.apply("softplus", x)))


@lowers("Softsign")
def softsign(b: Tracer, x: Value) -> Value:
    return b.div(x, b.add(b.apply("abs", x), 1))
