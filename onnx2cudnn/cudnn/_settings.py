"""Checks the builder's arguments, and turns them into settings of cuDNN's descriptors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.layout import channels_last
from onnx2cudnn._ir.types import FLOAT8S, FLOAT64, FLOATS, INT8, INT32, UINT8, DType, Shape
from onnx2cudnn._util.errors import InputError, ModelError
from onnx2cudnn.cudnn._core import Nested, arithmetic_type, expect
from onnx2cudnn.cudnn._enums import Attr, ConvolutionMode, Kind, Mode, Type
from onnx2cudnn.cudnn._library import data_type
from onnx2cudnn.cudnn._tensor import Tensor, packed_strides

Sizes: TypeAlias = int | Sequence[int]
LayoutName: TypeAlias = Literal["row_major", "channels_last"]

STORED_TYPES = FLOATS | FLOAT8S | {INT8, UINT8, INT32}
BINARY = "add sub mul div pow min max".split()
_UNARY = "neg abs sqrt exp log sin cos tan erf floor ceil identity".split()
ARITHMETIC = {name: Mode[name.upper()] for name in BINARY + _UNARY}
# Each activation's name in cuDNN, and the attribute and default of its parameter.
ACTIVATIONS: dict[str, tuple[str, Attr | None, float]] = {
    "relu": ("RELU", None, 0),
    "leaky_relu": ("RELU", Attr.POINTWISE_RELU_LOWER_CLIP_SLOPE, 0.01),
    "sigmoid": ("SIGMOID", None, 0),
    "tanh": ("TANH", None, 0),
    "elu": ("ELU", Attr.POINTWISE_ELU_ALPHA, 1.0),
    "softplus": ("SOFTPLUS", None, 0),
    "swish": ("SWISH", Attr.POINTWISE_SWISH_BETA, 1.0),
    "gelu": ("GELU", None, 0),
    "gelu_tanh": ("GELU_APPROX_TANH", None, 0),
}
PROPAGATE_NAN = (Type.NAN_PROPOGATION, 1)


def per_axis(sizes: Sizes, rank: int) -> list[int]:
    result = [sizes] * rank if isinstance(sizes, int) else list(sizes)
    expect(len(result) == rank, f"{sizes} does not have one entry for each of {rank} spatial axes")
    return result


def stored_type(dtype: DTypeLike) -> DType:
    expect(
        np.dtype(dtype) in STORED_TYPES,
        f"a tensor must hold floats, int8, uint8 or int32, not {np.dtype(dtype)}",
    )
    return np.dtype(dtype)


def sum_type(x: Tensor) -> DType:
    """What a product of `x` accumulates in."""
    return INT32 if x.dtype in (INT8, UINT8) else arithmetic_type(x)


def strides_of(shape: Shape, layout: LayoutName | Sequence[int]) -> Shape:
    if isinstance(layout, str):
        expect(layout in ("row_major", "channels_last"), f"no layout is named {layout!r}")
        last = layout == "channels_last" and len(shape) > 2
        return packed_strides(shape, channels_last(len(shape)) if last else range(len(shape)))
    expect(len(layout) == len(shape) and min(layout) > 0, f"{layout} are not strides for {shape}")
    return tuple(layout)


def window_of(
    size: Sequence[int], stride: Sizes, dilation: Sizes, before: Sizes, after: Sizes | None
) -> ops.Window:
    fields = size, stride, dilation, before, before if after is None else after
    values = [tuple(per_axis(sizes, len(size))) for sizes in fields]
    expect(
        size and min(map(min, values[:3])) > 0,
        "a window's sizes, strides and dilations must be positive",
    )
    return ops.Window(*values)


def positions_of(window: ops.Window, spatial: Shape) -> Shape:
    with suppress(ModelError):
        if min(positions := window.positions(spatial)) > 0:
            return positions
    raise InputError(f"a window of {window.extent} does not fit in an input of {spatial}")


def convolution_settings(window: ops.Window, y: Tensor, flip: bool) -> Nested:
    mode = ConvolutionMode.CONVOLUTION if flip else ConvolutionMode.CROSS_CORRELATION
    return Nested(
        Kind.CONVOLUTION,
        {
            Attr.CONVOLUTION_COMP_TYPE: data_type(y.dtype),
            Attr.CONVOLUTION_CONV_MODE: (Type.CONVOLUTION_MODE, mode),
            Attr.CONVOLUTION_SPATIAL_DIMS: window.rank,
            Attr.CONVOLUTION_DILATIONS: list(window.dilations),
            Attr.CONVOLUTION_FILTER_STRIDES: list(window.strides),
            Attr.CONVOLUTION_PRE_PADDINGS: list(window.before),
            Attr.CONVOLUTION_POST_PADDINGS: list(window.after),
        },
    )


def factor_setting(number: float, y: Tensor) -> tuple[Type, float]:
    return Type.DOUBLE if y.dtype == FLOAT64 else Type.FLOAT, number


def pointwise_settings(mode: Mode, compute: DType, settings: Mapping[Attr, Any]) -> Nested:
    return Nested(
        Kind.POINTWISE,
        {
            Attr.POINTWISE_MODE: (Type.POINTWISE_MODE, mode),
            Attr.POINTWISE_MATH_PREC: data_type(compute),
            Attr.POINTWISE_NAN_PROPAGATION: PROPAGATE_NAN if mode == Mode.RELU_FWD else None,
            **settings,
        },
    )


def activation_settings(function: str, parameter: float | None) -> tuple[str, dict[Attr, Any]]:
    expect(
        function in ACTIVATIONS,
        f"no activation is named {function!r}: {', '.join(ACTIVATIONS)}",
    )
    stem, attribute, default = ACTIVATIONS[function]
    expect(attribute or parameter is None, f"{function} takes no parameter")
    number = default if parameter is None else parameter
    return stem, {attribute: (Type.DOUBLE, number)} if attribute else {}
