"""Depthwise convolution over one or two axes, with any pointwise tail."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx2cudnn._backends.kernels.lanes import Lanes
from onnx2cudnn._backends.kernels.source import Generated, Source
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import FLOAT32, compute_dtype, with_rank
from onnx2cudnn._partition.partition import Partition

_THREADS = 128
_MOST_TAPS = 81


class Tile(NamedTuple):
    """The results that one thread computes."""

    rows: int
    columns: int
    channels: int


def accepts(node: Node) -> bool:
    op, x = node.op, node.inputs[0]
    if not isinstance(op, ops.Conv) or compute_dtype(x.dtype) != FLOAT32 or op.window.rank > 2:
        return False
    depthwise = 1 < op.groups == x.shape[1] == node.output.shape[1]
    return (
        depthwise and isinstance(node.inputs[1], Weight) and math.prod(op.window.size) <= _MOST_TAPS
    )


def tiles(node: Node, specialised: bool) -> list[Tile]:
    """Likeliest first. Larger tiles read less, and smaller ones fill the GPU at small batches."""
    assert isinstance(node.op, ops.Conv)
    y, window = node.output, node.op.window
    height, width = with_rank(y.shape[2:], 2)
    lanes = math.gcd(y.shape[1], 16 // y.layout.dtype.itemsize)
    half = min(lanes, 4)
    if window.extent != window.size:
        return [Tile(1, 1, lanes)]
    if not specialised:
        return [Tile(1, 2, half)]
    wide = 7 if width % 7 == 0 else 4
    pair = min(lanes, 2)
    square = Tile(7, 7, 1) if wide == 7 else Tile(4, 4, pair)
    large = [
        Tile(4, 2, half),
        Tile(2, 2, lanes),
        square,
        Tile(2, wide, half),
        Tile(1, wide, half),
        Tile(1, 4, lanes),
        Tile(2, wide, pair),
        Tile(2, 2, half),
        Tile(wide, 1, half),
    ]
    small = [
        Tile(1, 1, half),
        Tile(1, 2, half),
        Tile(1, 1, lanes),
        Tile(1, 1, pair),
        Tile(1, 2, pair),
        Tile(2, 2, half),
    ]
    ranked = large + small if y.size >= 1 << 20 else small + large
    return list(
        dict.fromkeys(Tile(min(t.rows, height), min(t.columns, width), t.channels) for t in ranked)
    )


def generate(partition: Partition, specialised: bool, tile: Tile) -> Generated:
    node, source = partition.nodes[0], Source(partition, specialised, "depthwise")
    assert isinstance(node.op, ops.Conv)
    (x, w), y, window, size = node.inputs, node.output, node.op.window, source.size
    source.restaged[partition.operands.index(w)] = Layout.dense(
        w.layout.dtype, w.shape, (*range(1, w.rank), 0)
    )
    height, width = with_rank(y.shape[2:], 2)
    counts = (
        y.shape[0],
        -(-height // tile.rows),
        -(-width // tile.columns),
        y.shape[1] // tile.channels,
    )
    index = source.thread_index(_THREADS)
    source.line(f"if ({index} >= {size(math.prod(counts))}) return;")
    sample, *origin = source.unravel(index, counts)
    top, left, channel = (
        source.let(f"{start} * {n}") for start, n in zip(origin, tile, strict=True)
    )

    taps = zip(
        *(with_rank(field, 2) for field in (window.size, window.strides, window.dilations)),
        strict=True,
    )
    axes = ", ".join("Taps<{}, {}, {}>".format(*axis) for axis in taps)
    corner = (
        f"{start} * {stride} - {size(padding)}"
        for start, stride, padding in zip(
            (top, left), with_rank(window.strides, 2), (0, *window.before)[-2:], strict=True
        )
    )
    image = f"{source.pointer(x)} + {sample} * {size(math.prod(x.shape[1:]))} + {channel}"
    sizes = map(size, (*with_rank(x.shape[2:], 2), x.shape[1]))
    source.line("float sums[{}][{}][{}];".format(*tile))
    arguments = ", ".join((image, f"{source.pointer(w)} + {channel}", *corner, *sizes))
    source.line(f"depthwise<{axes}>(sums, {arguments});")

    with source.block(f"EACH(row, {tile.rows}) EACH(column, {tile.columns})"):
        spatial = source.let(f"{top} + row"), source.let(f"{left} + column")
        source.line(
            f"if ({spatial[0]} >= {size(height)} || {spatial[1]} >= {size(width)}) continue;"
        )
        lanes = Lanes(source, [sample, channel, *spatial[-window.rank :]], 1, tile.channels)
        lanes.known[y] = "sums[row][column]"
        lanes.store(partition.outputs[0])
    label = "depthwise, {}x{}x{} results a thread".format(*tile)
    return source.finish(label, -(-math.prod(counts) // _THREADS), _THREADS)
