"""Divides a depthwise convolution among threads, and writes its kernel."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx2cudnn._backends.kernels.codegen.lanes import Lanes
from onnx2cudnn._backends.kernels.codegen.source import Source
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import round_up, with_rank
from onnx2cudnn._program.kernel import Kernel

_THREADS = 128
_FILLS_THE_GPU = 1 << 20  # results
_FEWEST_SWEPT_TAPS = 25  # below this, memory sets the pace
_WIDEST_SWEPT_LINE = 32
_SHORTEST_STRIP = 7
_LONG_FILTER = 9  # taps along a line, from which a thread needs more results to repay its loads
_BUSY_THREADS = 224  # on each multiprocessor, in a sweep
_REGISTERS, _MOST_REGISTERS_A_THREAD = 1 << 16, 255


class Tile(NamedTuple):
    """The results that one thread computes: all at once, or a row at a time if it is `swept`."""

    rows: int
    columns: int
    channels: int
    threads: int = _THREADS  # in a block
    swept: bool = False


def tiles(node: Node, knows_sizes: bool, multiprocessors: int) -> list[Tile]:
    """Likeliest first. Larger tiles read less, and smaller ones fill the GPU at small batches."""
    assert isinstance(node.op, ops.Conv)
    y, window = node.output, node.op.window
    height, width = with_rank(y.shape[2:], 2)
    lanes = math.gcd(y.shape[1], 16 // y.layout.dtype.itemsize)
    half = min(lanes, 4)
    if window.extent != window.size:
        return [Tile(1, 1, lanes)]
    if not knows_sizes:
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
    if sweeps := _sweeps(node, multiprocessors):
        large = [*sweeps[:2], square, *large, *sweeps[2:]]
    elif math.prod(window.size[:-1]) == 1 and window.size[-1] >= _LONG_FILTER:
        large = [Tile(1, 16, pair), Tile(1, 8, pair), Tile(1, 16, 1), Tile(1, 8, half), *large]
    ranked = large + small if y.size >= _FILLS_THE_GPU else small + large
    return list(
        dict.fromkeys(
            t._replace(rows=min(t.rows, height), columns=min(t.columns, width)) for t in ranked
        )
    )


def _sweeps(node: Node, multiprocessors: int) -> list[Tile]:
    """Strips as tall as keeps the GPU busy, since each one's first steps finish nothing."""
    assert isinstance(node.op, ops.Conv)
    window = node.op.window
    if window.rank < 2 or math.prod(window.size) < _FEWEST_SWEPT_TAPS:
        return []
    batch, channels, height, width = node.output.shape
    (down, across), (down_stride, across_stride) = window.size, window.strides
    sweeps = []
    for columns in (7, 14, 4) if width % 7 == 0 else (8, 4):
        line = (columns - 1) * across_stride + across
        # Weights, unfinished rows, the lines in use and in flight, and addresses.
        registers = down * across + -(-down // down_stride) * columns + 2 * down_stride * line + 32
        if columns > width or line > _WIDEST_SWEPT_LINE or registers > _MOST_REGISTERS_A_THREAD:
            continue
        abreast = batch * channels * -(-width // columns)
        wanted = -(-multiprocessors * _BUSY_THREADS // abreast)
        rows = -(-height // max(1, min(wanted, height // _SHORTEST_STRIP)))
        # Blocks that start early pile onto the multiprocessors that come free first. So each is
        # made large enough to fill one, and they share the work evenly.
        share = -(-abreast * -(-height // rows) // multiprocessors)
        waves = -(-share // min(1024, _REGISTERS // round_up(registers, 8) // 128 * 128))
        sweeps.append(Tile(rows, columns, 1, round_up(-(-share // waves), 32), swept=True))
    return sweeps


def generate(partition: Partition, specialised: bool, tile: Tile) -> Kernel:
    node, source = partition.nodes[0], Source(partition, specialised, "conv/depthwise/depthwise")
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
    source.is_in_order = True
    index = source.thread_index(tile.threads)
    source.line(f"if ({index} >= {size(math.prod(counts))}) return;")
    sample, *origin = source.unravel(index, counts)
    top, left, channel = (
        source.let(f"{start} * {n}") for start, n in zip(origin, tile[:3], strict=True)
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
    arguments = ", ".join((image, f"{source.pointer(w)} + {channel}", *corner, *sizes))

    # Left to the compiler, a bias would be loaded again after every store.
    per_channel = Lanes(source, [sample, channel, *["0"] * window.rank], 1, tile.channels)
    for operand in (operand for later in partition.nodes[1:] for operand in later.inputs):
        if isinstance(operand, Weight) and not any(operand.layout.broadcast(y.rank).strides[2:]):
            per_channel.get(operand)

    def store(result: str) -> None:
        spatial = source.let(f"{top} + row"), source.let(f"{left} + column")
        source.line(
            f"if ({spatial[0]} >= {size(height)} || {spatial[1]} >= {size(width)}) continue;"
        )
        lanes = Lanes(source, [sample, channel, *spatial[-window.rank :]], 1, tile.channels)
        lanes.known = per_channel.known | {y: lanes.declare("float", result)}
        lanes.store(partition.outputs[0])

    label = "depthwise, {}x{}x{} results a thread".format(*tile)
    blocks = -(-math.prod(counts) // tile.threads)
    if tile.swept:
        sweep = f"sweep<{axes}, {tile.columns}>({arguments}, {tile.rows}, [&](int row, auto& acc)"
        with source.block(sweep, "});"), source.block(f"EACH(column, {tile.columns})"):
            store("acc[column]")
        label += ", a row at a time"
        variant = f"depthwise_sweep_{tile.rows}x{tile.columns}"
        return source.finish(label, variant, blocks, tile.threads, awaits=False, blocks_at_once=1)
    source.line("float acc[{}][{}][{}];".format(*tile))
    source.line(f"depthwise<{axes}>(acc, {arguments});")
    with source.block(f"EACH(row, {tile.rows}) EACH(column, {tile.columns})"):
        store("acc[row][column][l]")
    return source.finish(label, "depthwise_{}x{}x{}".format(*tile), blocks, tile.threads)
