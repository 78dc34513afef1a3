"""Depthwise convolution over one or two axes, with any epilogue."""

from __future__ import annotations

import math

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.conv.depthwise.generator import generate, tiles
from onnx2cudnn._compile.analysis.magnitudes import is_depthwise
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.types import FLOAT32, compute_dtype

_MOST_TAPS = 81
_REASON = "cuDNN's depthwise engines take about three times as long as memory needs"


def offer(request: Request) -> list[Offer] | Declined:
    node = request.partition.nodes[0]
    assert isinstance(node.op, ops.Conv)
    (x, w), window = node.inputs, node.op.window
    if not is_depthwise(node):
        return Declined("the convolution does not have one filter for each channel")
    if compute_dtype(x.dtype) != FLOAT32:
        return Declined(f"it sums in float32, and the input is {x.dtype}")
    if window.rank > 2:
        return Declined(f"the convolution has {window.rank} spatial axes")
    if not isinstance(w, Weight):
        return Declined("the filter is not a constant")
    if math.prod(window.size) > _MOST_TAPS:
        return Declined(f"the window has more than {_MOST_TAPS} taps")
    if request.options.prefer == "cudnn":
        return [Offer(Standing.RESERVE)]
    return [Offer(Standing.UNRIVALLED, _REASON)]


def variants(request: Request) -> list[Kernel]:
    partition, effort = request.partition, request.effort
    ranked = tiles(partition.nodes[0], effort.specialise, request.target.multiprocessors)
    return [generate(partition, effort.specialise, tile) for tile in ranked[: effort.candidates]]


FAMILY = Family("depthwise", "kernel", (ops.Conv,), offer, variants, sized=True)
