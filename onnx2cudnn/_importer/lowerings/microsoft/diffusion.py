"""The ops that ONNX Runtime's optimiser writes into diffusion models, convolutions aside."""

from __future__ import annotations

from typing import Literal

from onnx2cudnn._importer.lowerings.microsoft.general import DOMAIN, with_bias
from onnx2cudnn._importer.lowerings.onnx.normalization import group_norm
from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import require


@lowers("GroupNorm", domain=DOMAIN)
def group_norm_and_silu(
    b: Tracer,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: Literal[0, 1] = 1,
    epsilon: float = 1e-5,
) -> Value:
    channels = -1 if channels_last else 1
    require(scale.size == x.shape[channels], f"{scale.type} does not suit the channels of {x.type}")
    y = group_norm(b, b.move_axis(x, channels, 1), scale, shift, num_groups=groups, epsilon=epsilon)
    return b.move_axis(b.apply("silu", y) if activation else y, 1, channels)


@lowers("SkipGroupNorm", domain=DOMAIN)
def skip_group_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: Literal[0, 1] = 1,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    """A `skip` of two axes holds one number for each channel of each image."""
    channels = x.rank - 1 if channels_last else 1
    if skip.rank == 2:
        skip = b.move_axis(b.reshape(skip, skip.shape + (1,) * (x.rank - 2)), 1, channels)
    total = b.add(with_bias(b, x, bias and b.along(bias, channels, x.rank)), skip)
    y = group_norm_and_silu(
        b,
        total,
        scale,
        shift,
        activation=activation,
        groups=groups,
        channels_last=channels_last,
        epsilon=epsilon,
    )
    return y, total


@lowers("BiasSplitGelu", domain=DOMAIN)
def bias_split_gelu(b: Tracer, x: Value, bias: Value) -> Value:
    value, gate = b.split(b.add(x, bias), x.rank - 1, [x.shape[-1] // 2] * 2)
    return b.mul(value, b.apply("gelu", gate))


@lowers("BiasAdd", domain=DOMAIN)
def bias_add(b: Tracer, x: Value, bias: Value, skip: Value) -> Value:
    return b.add(b.add(x, bias), skip)
