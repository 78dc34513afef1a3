"""What `phases.cuh` needs to know of a transposed convolution."""

from __future__ import annotations

from onnx2cudnn._backends.kernels.gemm.problem import Problem
from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node

_AXES = "d", "h", "w"


def _window(node: Node) -> ops.Window:
    """Over three axes. Any other product has one phase."""
    if isinstance(node.op, ops.ConvTranspose):
        return node.op.window.with_rank(3)
    return ops.Window.dense((1, 1, 1))


def constants(node: Node) -> dict[str, int]:
    window = _window(node)
    fields = {"phases": window.strides, "filter": window.size, "crop": window.before}
    return {
        f"{name}_{axis}": number
        for name, numbers in fields.items()
        for axis, number in zip(_AXES, numbers, strict=True)
    }


def result_map(node: Node, p: Problem, pitch: int, words: int, box: int, patch: bool) -> TensorMap:
    """That of the first phase, with one more axis that moves it on by so many pixels."""
    deep, down, across = _window(node).strides
    if not patch:
        return TensorMap((words, p.m, across, 1), (across * pitch, pitch, pitch), (box, 16, 1, 1))
    line = p.out_width * across
    plane = p.out_height * down * line
    sizes = words, p.out_width, p.out_height, p.planes
    last_offset = (deep - 1) * plane + (down - 1) * line + across - 1
    strides = tuple(pixels * pitch for pixels in (across, down * line, deep * plane, 1))
    return TensorMap((*sizes, last_offset + 1), strides, (box, 8, 2, 1, 1))
