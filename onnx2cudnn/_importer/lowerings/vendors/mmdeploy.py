"""OpenMMLab's spellings of ops that ONNX has since gained."""

from __future__ import annotations

from typing import Literal

from onnx2cudnn._importer.lowerings.onnx.sampling import Padding, deformable_conv, grid_sample
from onnx2cudnn._importer.lowerings.registry import Ints, lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import require

_DOMAIN = "mmdeploy"
_MODES: tuple[Literal["linear", "nearest", "cubic"], ...] = "linear", "nearest", "cubic"
_PADDINGS: tuple[Padding, ...] = "zeros", "border", "reflection"


@lowers("grid_sampler", domain=_DOMAIN)
def grid_sampler(
    b: Tracer,
    x: Value,
    grid: Value,
    *,
    align_corners: Literal[0, 1] = 0,
    interpolation_mode: Literal[0, 1, 2] = 0,
    padding_mode: Literal[0, 1, 2] = 0,
) -> Value:
    mode, padding = _MODES[interpolation_mode], _PADDINGS[padding_mode]
    return grid_sample(b, x, grid, align_corners=align_corners, mode=mode, padding_mode=padding)


@lowers("MMCVModulatedDeformConv2d", domain=_DOMAIN)
def modulated_conv(
    b: Tracer,
    x: Value,
    offset: Value,
    mask: Value | None,
    w: Value,
    bias: Value | None = None,
    *,
    deform_groups: int = 1,
    dilation: Ints = (1, 1),
    groups: int = 1,
    padding: Ints = (0, 0),
    stride: Ints = (1, 1),
) -> Value:
    """`padding` has a number for each axis, or both ends of the first axis and then the second."""
    require(len(padding) in (2, 4), f"padding is {list(padding)}, and needs 2 or 4 numbers")
    pads = padding * 2 if len(padding) == 2 else padding[::2] + padding[1::2]
    return deformable_conv(
        b,
        *(x, w, offset, bias, mask),
        dilations=dilation,
        group=groups,
        offset_group=deform_groups,
        pads=pads,
        strides=stride,
    )


@lowers("MMCVDeformConv2d", domain=_DOMAIN)
def unmodulated_conv(
    b: Tracer,
    x: Value,
    offset: Value,
    w: Value,
    bias: Value | None = None,
    *,
    deform_groups: int = 1,
    dilation: Ints = (1, 1),
    groups: int = 1,
    padding: Ints = (0, 0),
    stride: Ints = (1, 1),
) -> Value:
    return modulated_conv(
        b,
        *(x, offset, None, w, bias),
        deform_groups=deform_groups,
        dilation=dilation,
        groups=groups,
        padding=padding,
        stride=stride,
    )
