"""The convolutions and GEMMs into which ONNX Runtime fuses an activation or a layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

from onnx2cudnn._importer.lowerings.microsoft.general import DOMAIN, with_bias
from onnx2cudnn._importer.lowerings.onnx import activations, withdrawn
from onnx2cudnn._importer.lowerings.onnx.convolution import AutoPad, conv
from onnx2cudnn._importer.lowerings.onnx.products import gemm
from onnx2cudnn._importer.lowerings.registry import Floats, Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import require

ConvActivation: TypeAlias = Literal[
    "", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "HardSwish", "Clip"
]
GemmActivation: TypeAlias = Literal[
    "",
    "Relu",
    "Sigmoid",
    "Tanh",
    "LeakyRelu",
    "HardSigmoid",
    "Elu",
    "Selu",
    "Softplus",
    "Softsign",
    "ThresholdedRelu",
    "ScaledTanh",
    "ParametricSoftplus",
]

# Each activation's lowering, and its attributes in the order of `activation_params`.
_ACTIVATIONS: Mapping[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "": (lambda b, x: x, ()),
    "Relu": (lambda b, x: b.apply("relu", x), ()),
    "Sigmoid": (lambda b, x: b.apply("sigmoid", x), ()),
    "Tanh": (lambda b, x: b.apply("tanh", x), ()),
    "Softplus": (lambda b, x: b.apply("softplus", x), ()),
    "Softsign": (activations.softsign, ()),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "Elu": (activations.elu, ("alpha",)),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "ScaledTanh": (withdrawn.scaled_tanh, ("alpha", "beta")),
    "ParametricSoftplus": (withdrawn.parametric_softplus, ("alpha", "beta")),
    "Clip": (activations.clip_by_attributes, ("min", "max")),
}


@lowers("FusedConv", domain=DOMAIN)
def fused_conv(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: ConvActivation = "",
    activation_params: Floats = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    activate, names = _ACTIVATIONS[activation]
    require(
        len(activation_params) == len(names),
        f"activation '{activation}' takes {len(names)} activation_params",
    )
    y = conv(
        b,
        x,
        w,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    parameters = dict(zip(names, activation_params, strict=True))
    return activate(b, with_bias(b, y, residual), **parameters)


@lowers("NhwcConv", domain=DOMAIN)
def channels_last_conv(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """The filter has its channels last too."""
    y = conv(
        b,
        b.move_axis(x, -1, 1),
        b.move_axis(w, -1, 1),
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return b.move_axis(y, 1, -1)


@lowers("FusedGemm", domain=DOMAIN)
def fused_gemm(
    b: Tracer,
    x: Value,
    y: Value,
    c: Value | None = None,
    *,
    activation: GemmActivation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    activate, names = _ACTIVATIONS[activation]
    offered = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: value for name, value in offered.items() if value is not None}
    for name in parameters:
        require(name in names, f"activation '{activation}' takes no activation_{name}")
    product = gemm(b, x, y, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return activate(b, product, **parameters)
