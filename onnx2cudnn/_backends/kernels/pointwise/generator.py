"""Kernels in which each thread computes a few adjacent results on its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2cudnn._backends.kernels.codegen.inlining import InlinedLanes
from onnx2cudnn._backends.kernels.codegen.lanes import Run, place, runs, vector_width
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._backends.kernels.pointwise import siblings
from onnx2cudnn._backends.kernels.pointwise.loop_fusion import walking_order
from onnx2cudnn._backends.producers import is_by_thread
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.layout import SECTOR_BYTES
from onnx2cudnn._ir.products import is_depthwise
from onnx2cudnn._ir.types import Shape
from onnx2cudnn._program.kernel import Kernel

_THREADS = 256
_MOST_UNFOLDED = 32  # taps that one thread takes, so that the compiler knows where each lies
# Where vectors are narrow, a thread takes several, so as to keep enough loads in flight.
_NARROW, _ITEMS, _FEWEST_FOR_ITEMS = 2, 4, 1 << 20


def generate(partition: Partition, specialised: bool) -> Kernel:
    source = Source(partition, specialised)
    if partition.group != siblings.KIND:
        source.is_in_order = _order(partition) == partition.outputs[0].layout.order
        blocks, width = _write(source, partition, source.block_index)
        return source.finish(partition.kind, f"vec{width}", blocks, _THREADS)
    blocks = 0
    for member in siblings.members(partition):
        block = f"(Index(blockIdx.x) - {source.size(blocks)})"
        with source.block(f"if ({block} >= 0) [&]()", "}();"):
            blocks += _write(source, member, block)[0]
    return source.finish(partition.kind, "siblings", blocks, _THREADS)


def _order(partition: Partition) -> Shape:
    return tuple(walking_order(partition)) if partition.group else partition.outputs[0].layout.order


def _write(source: Source, partition: Partition, block: str) -> tuple[int, int]:
    """Computes and stores a partition's result. Gives its blocks, and the width of its vectors."""
    anchor, y = partition.anchor, partition.outputs[0]
    is_plain = all(isinstance(node.op, ops.Elementwise) for node in partition.nodes)
    walked = runs(y.shape, _order(partition), partition.operands if is_plain else None)
    axis, width = (walked[-1].axis, vector_width(source, walked[-1].size)) if walked else (None, 1)
    if anchor and isinstance(anchor.op, ops.Conv | ops.ConvTranspose | ops.MatMul):
        width = width if axis == 1 and is_depthwise(anchor) else 1
    if anchor and isinstance(anchor.op, ops.Unfold) and axis == 1 and y.shape[1] <= _MOST_UNFOLDED:
        width = y.shape[1] if width * y.layout.dtype.itemsize == 16 else width

    across = _run_across(source, walked)
    # Where a largest operand lies across the result, a warp takes a tile and not a line. Its
    # loads and its stores then both fill whole sectors.
    vectors = max(SECTOR_BYTES // (width * y.layout.dtype.itemsize), 1)
    threads = y.size // width
    if across:
        *outer, line = (run.size for run in walked)
        threads = math.prod(outer) * -(-line // (vectors * width)) * vectors
    items = 1 if across else _items(source, partition, width)
    index = source.let(f"{block} * {_THREADS * items} + threadIdx.x")
    source.line(f"if ({index} >= {source.size(threads)}) return;")

    def lanes_at(index: str) -> InlinedLanes:
        coordinates = ["0"] * y.rank
        if across:
            _place_transposed(source, coordinates, index, walked, across, vectors, width)
        else:
            place(source, coordinates, index, walked, width)
        return InlinedLanes(source, coordinates, axis, width)

    if items > 1:
        each = f"min({index} + item * {_THREADS}, {source.size(threads - 1)})"
        source.line(f"Vector<{c_type(y.layout.dtype)}, {width}> results[{items}];")
        with source.block(f"EACH(item, {items})"):
            source.line(f"store({lanes_at(source.let(each)).storable(y)}, results[item].lane);")
        with source.block(f"EACH(item, {items})"):
            (lanes := lanes_at(source.let(each))).known[y] = "results[item].lane"
            lanes.store(y)
    else:
        lanes = lanes_at(index)
        if anchor and not partition.group:
            lanes.get(anchor.output)
        lanes.store(y)
    return -(-threads // (_THREADS * items)), width


def _items(source: Source, partition: Partition, width: int) -> int:
    is_known = source.specialised or partition.is_prepared
    is_large = partition.most(partition.outputs[0].size) >= _FEWEST_FOR_ITEMS
    return _ITEMS if is_known and is_large and width <= _NARROW and is_by_thread(partition) else 1


def _run_across(source: Source, walked: Sequence[Run]) -> Run | None:
    """The result's outer run along which a largest operand is contiguous, if there is one."""
    partition, y = source.partition, source.partition.outputs[0]
    anchor = partition.anchor
    if not (source.specialised or partition.is_prepared) or partition.live or partition.group:
        return None
    if anchor and not isinstance(anchor.op, ops.Concat | ops.Pad):
        return None
    alike = [x for x in partition.inputs if x.rank == y.rank]
    if not alike or len(walked) < 2:
        return None
    *outer, line = walked
    if partition.most(line.size) * y.layout.dtype.itemsize < SECTOR_BYTES:
        return None
    most = max(partition.most(x.size) for x in alike)
    largest = [x.layout.strides for x in alike if partition.most(x.size) == most]
    long = [x for x in outer if partition.most(x.size) >= 8]
    return next((x for s in largest for x in long if s[line.axis] and s[x.axis] == 1), None)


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
