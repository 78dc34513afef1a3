"""Kernels in which each thread computes a few adjacent results on its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, Run, place, runs, vector_width
from onnx2cudnn._backends.kernels.codegen.source import Source, register_type
from onnx2cudnn._backends.kernels.pointwise.anchors import ANCHORS
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.layout import SECTOR_BYTES
from onnx2cudnn._ir.products import is_depthwise
from onnx2cudnn._program.kernel import Kernel

_THREADS = 256
_MOST_UNFOLDED = 32  # taps that one thread takes, so that the compiler knows where each lies


def generate(partition: Partition, specialised: bool) -> Kernel:
    source, anchor, y = Source(partition, specialised), partition.anchor, partition.outputs[0]
    walked = runs(y.shape, y.layout.order, None if anchor else partition.operands)
    axis, width = (walked[-1].axis, vector_width(source, walked[-1].size)) if walked else (None, 1)
    if anchor and isinstance(anchor.op, ops.Conv | ops.ConvTranspose | ops.MatMul):
        width = width if axis == 1 and is_depthwise(anchor) else 1
    if anchor and isinstance(anchor.op, ops.Unfold) and axis == 1 and y.shape[1] <= _MOST_UNFOLDED:
        width = y.shape[1] if width * y.layout.dtype.itemsize == 16 else width

    source.is_in_order = True
    across = _run_across(source, walked)
    # Where the largest operand lies across the result, a warp takes a tile and not a line. Its
    # loads and its stores then both fill whole sectors.
    vectors = max(SECTOR_BYTES // (width * y.layout.dtype.itemsize), 1)
    threads = y.size // width
    if across:
        *outer, line = (run.size for run in walked)
        threads = math.prod(outer) * -(-line // (vectors * width)) * vectors
    index = source.thread_index(_THREADS)
    source.line(f"if ({index} >= {source.size(threads)}) return;")
    coordinates = ["0"] * y.rank
    if across:
        _place_transposed(source, coordinates, index, walked, across, vectors, width)
    else:
        place(source, coordinates, index, walked, width)
    lanes = Lanes(source, coordinates, axis, width)
    if anchor:
        lanes.known[anchor.output] = _anchor(lanes, anchor)
    lanes.store(y)
    blocks = -(-threads // _THREADS)
    return source.finish(partition.kind, f"vec{width}", blocks, _THREADS)


def _run_across(source: Source, walked: Sequence[Run]) -> Run | None:
    """The result's outer run along which its largest operand is contiguous, if there is one."""
    partition, y = source.partition, source.partition.outputs[0]
    anchor = partition.anchor
    if not (source.specialised or partition.is_prepared) or partition.live:
        return None
    if anchor and not isinstance(anchor.op, ops.Concat | ops.Pad):
        return None
    alike = [x for x in partition.inputs if x.rank == y.rank]
    if not alike or len(walked) < 2:
        return None
    strides = max(alike, key=lambda x: partition.most(x.size)).layout.strides
    *outer, line = walked
    if not strides[line.axis] or partition.most(line.size) * y.layout.dtype.itemsize < SECTOR_BYTES:
        return None
    return next((x for x in outer if strides[x.axis] == 1 and partition.most(x.size) >= 8), None)


def _place_transposed(
    source: Source,
    coordinates: list[str],
    index: str,
    walked: Sequence[Run],
    across: Run,
    vectors: int,
    width: int,
) -> None:
    """A line of the result is cut into sectors, of so many `vectors`. Its last may be partial."""
    *outer, line = (run for run in walked if run is not across)
    sectors = -(-line.size // (vectors * width))
    sizes = *(run.size for run in outer), sectors, across.size, vectors
    *places, sector, coordinates[across.axis], vector = source.unravel(index, sizes)
    for run, coordinate in zip(outer, places, strict=True):
        coordinates[run.axis] = coordinate
    coordinates[line.axis] = source.let(f"({sector} * {vectors} + {vector}) * {width}")
    if sectors * vectors * width != line.size:
        source.line(f"if ({coordinates[line.axis]} >= {source.size(line.size)}) return;")


def _anchor(lanes: Lanes, node: Node) -> str:
    body, keeps_adjacent = ANCHORS[type(node.op)]
    if lanes.axis is None or lanes.width == 1 or keeps_adjacent(node, lanes.axis, lanes.width):
        return body(lanes, node)
    result = lanes.declare(register_type(node.output))
    with lanes.source.block(f"EACH(lane, {lanes.width})"):
        coordinates = lanes.coordinates.copy()
        coordinates[lanes.axis] = lanes.source.let(f"{coordinates[lanes.axis]} + lane")
        single = body(Lanes(lanes.source, coordinates, None, 1), node)
        lanes.source.line(f"{result}[lane] = {single}[0];")
    return result
