"""Depthwise convolution over one or two axes, with any epilogue."""

from __future__ import annotations

import math

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.conv.depthwise.generator import generate, tiles
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.products import is_depthwise
from onnx2cudnn._ir.types import FLOAT32, compute_dtype
from onnx2cudnn._program.kernel import Kernel

_MOST_TAPS = 81


def why_not_this_shape(node: Node) -> Declined | None:
    if not is_depthwise(node):
        return Declined("the convolution does not have one filter for each channel")
    if (axes := node.output.rank - 2) > 2:
        return Declined(f"the convolution has {axes} spatial axes")
    return None


def supports(request: Request) -> Declined | None:
    x, w = (node := request.partition.nodes[0]).inputs
    if declined := why_not_this_shape(node):
        return declined
    if compute_dtype(x.dtype) != FLOAT32:
        return Declined(f"it sums in float32, and the input is {x.dtype}")
    if not isinstance(w, Weight):
        return Declined("the filter is not a constant")
    if math.prod(w.shape[2:]) > _MOST_TAPS:
        return Declined(f"the window has more than {_MOST_TAPS} taps")
    return None


def variants(request: Request) -> list[Kernel]:
    partition, effort = request.partition, request.effort
    knows_sizes = effort.specialise or partition.is_prepared
    node = (partition.at_example if knows_sizes else partition).nodes[0]
    ranked = tiles(node, knows_sizes, request.target.multiprocessors)
    return [generate(partition, effort.specialise, tile) for tile in ranked[: effort.candidates]]


FAMILY = Family(
    name="depthwise", anchors=(ops.Conv,), supports=supports, variants=variants, sized=True
)
