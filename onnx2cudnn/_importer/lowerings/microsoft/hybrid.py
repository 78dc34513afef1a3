"""The convolutional and linear-attention layers of hybrid decoders, and their gates."""

from __future__ import annotations

from typing import Literal

from onnx2cudnn._importer.lowerings.microsoft.general import DOMAIN
from onnx2cudnn._importer.lowerings.onnx.activations import swish
from onnx2cudnn._importer.lowerings.onnx.convolution import conv
from onnx2cudnn._importer.lowerings.onnx.linear_attention import Tokens, UpdateRule, attend_linearly
from onnx2cudnn._importer.lowerings.onnx.normalization import rms_norm
from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.dims import all_equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import require


@lowers("CausalConvWithState", domain=DOMAIN)
def causal_conv(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: Literal[0, 1] = 0,
    dilation: int = 1,
    ndim: Literal[1] = 1,
    state_window: Literal[0] = 0,
) -> tuple[Value, Value]:
    """Its state is the last positions of its input, as many as its filter reaches back."""
    require(w.rank == 3 and x.rank >= 3 and dilation > 0, f"{w.type} cannot filter {x.type}")
    time, reach = 1 if channels_last else 2, (w.shape[2] - 1) * dilation
    state_shape = (*x.shape[:time], reach, *x.shape[time + 1 :])
    past = past or b.full(state_shape, 0, x.dtype)
    require(all_equal(past.shape, state_shape), f"its state is {past.type}, not {[*state_shape]}")
    joined = series = b.concat([past, x], time)
    if channels_last:
        series = b.move_axis(b.reshape(joined, (*joined.shape[:2], w.shape[0])), 2, 1)
    y = conv(b, series, w, bias, dilations=(dilation,), group=w.shape[0])
    y = y if activation == "none" else swish(b, y)
    y = b.reshape(b.move_axis(y, 1, 2), x.shape) if channels_last else y
    return y, b.narrow(joined, time, x.shape[time], reach)


@lowers("LinearAttention", domain=DOMAIN)
def linear_attention(
    b: Tracer,
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: UpdateRule = "gated_delta",
) -> tuple[Value, ...]:
    """`kv_num_heads` counts the states. Unlike the standard op, it allows a gate that is unused."""
    gates = decay if "gated" in update_rule else None, beta if "delta" in update_rule else None
    given = Tokens(q, k, v, *gates)
    return attend_linearly(b, given, past, update_rule, q_num_heads, kv_num_heads, scale)


@lowers("LinearAttentionGate", domain=DOMAIN)
def linear_attention_gate(
    b: Tracer, x: Value, bias: Value, scale: Value, rate: Value | None = None
) -> tuple[Value, ...]:
    decay = b.mul(b.apply("softplus", b.add(b.cast(x, bias.dtype), bias)), scale)
    return b.cast(decay, x.dtype), *([b.apply("sigmoid", rate)] if rate else [])


@lowers("GatedRMSNorm", domain=DOMAIN)
def gated_rms_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    """Each run of as many channels as `scale` has is normalised by itself."""
    fits = x.rank and scale.rank == 1 and scale.size and all_equal(x.shape, gate.shape)
    require(fits, f"scale {scale.type} and gate {gate.type} do not suit {x.type}")
    in_heads = (*x.shape[:-1], x.shape[-1] // scale.size, scale.size)
    heads, gate = (b.reshape(b.widen(each), in_heads) for each in (x, gate))
    gate = b.apply("sigmoid", gate) if activation == "sigmoid" else swish(b, gate)
    y = b.mul(rms_norm(b, heads, b.widen(scale), epsilon=epsilon), gate)
    return b.reshape(b.cast(y, x.dtype), x.shape)


@lowers("GatedAdd", domain=DOMAIN)
def gated_add(b: Tracer, x: Value, y: Value, gate: Value, weight: Value | None = None) -> Value:
    """With `weight`, the gate is the sigmoid of a projection."""
    gate = b.apply("sigmoid", b.matmul(gate, weight)) if weight else gate
    fits = all_equal(x.shape, y.shape) and all_equal(gate.shape, (*x.shape[:-1], 1))
    require(fits, f"{y.type} and its gate {gate.type} do not suit {x.type}")
    return b.add(x, b.mul(y, gate))
