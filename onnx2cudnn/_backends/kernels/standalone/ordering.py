"""Writes the kernels that sort, select the greatest, and suppress boxes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from onnx2cudnn._backends.kernels.codegen.anchors import replaced
from onnx2cudnn._backends.kernels.codegen.lanes import element
from onnx2cudnn._backends.kernels.codegen.source import Source, register_type
from onnx2cudnn._backends.kernels.standalone.grid import THREADS, Grid, address, write
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.types import FLOAT32, with_axis
from onnx2cudnn._program.kernel import Kernel

_MERGED_RUNS = 16
_TOP_THREADS, _TOP_CHUNK = 1024, 1 << 14


def sort(partition: Partition, specialised: bool) -> Kernel:
    node: Any = partition.anchor
    runs = [1]
    while runs[-1] * _MERGED_RUNS < partition.most(node.output.shape[node.op.axis]):
        runs.append(runs[-1] * _MERGED_RUNS)
    *earlier, last = (
        _merge(Source(partition, specialised, "standalone/sort"), run, turn, last=run == runs[-1])
        for turn, run in enumerate(runs)
    )
    return dataclasses.replace(last, earlier=tuple(earlier))


def _merge(source: Source, run: int, turn: int, last: bool) -> Kernel:
    """Between passes, the order so far lies in one half of the workspace, then in the other."""
    node: Any = source.partition.anchor
    (x,), y, axis = node.inputs, node.output, node.op.axis
    grid = Grid(source, y.shape, y.layout.order)
    own = grid.coordinates[axis]

    def slot(half: int, place: str) -> str:
        offset = address(source, y, replaced(grid.coordinates, axis, place))
        start = f"(i64*){source.workspace(2 * y.type.nbytes)} + {source.size(half % 2 * y.size)}"
        return f"({start})[{offset} - {source.pointer(y)}]"

    with source.block("const auto position_at = [&](Index place) -> Index"):
        source.line(f"return {slot(turn - 1, 'place') if turn else 'place'};")
    source.line(";")
    with source.block(f"const auto key_at = [&](Index place) -> {register_type(x)}"):
        position = source.let("position_at(place)")
        source.line(f"return {element(source, x, replaced(grid.coordinates, axis, position))};")
    source.line(";")
    merge = f"merged_place<{_MERGED_RUNS}, {int(node.op.descending)}>"
    place = source.let(f"{merge}({own}, {source.size(run)}, {source.size(y.shape[axis])}, key_at)")
    if last:
        write(source, y, replaced(grid.coordinates, axis, place), f"position_at({own})")
    else:
        source.line(f"{slot(turn, place)} = position_at({own});")
    return grid.finish("merge")


def top(partition: Partition, specialised: bool) -> Kernel:
    node: Any = partition.anchor
    lengths = [node.inputs[0].shape[node.op.axis]]  # of a row, before each pass
    while partition.most(lengths[-1]) > _TOP_CHUNK:
        lengths.append(-(-lengths[-1] // _TOP_CHUNK) * node.op.count)
    *earlier, last = (
        _select(Source(partition, specialised, "standalone/top"), lengths, turn)
        for turn in range(len(lengths))
    )
    return dataclasses.replace(last, earlier=tuple(earlier))


def _select(source: Source, lengths: Sequence[int], turn: int) -> Kernel:
    """The rows that each pass leaves follow each other in the workspace."""
    partition, length, is_last = source.partition, lengths[turn], turn == len(lengths) - 1
    node: Any = partition.anchor
    (x,), y, op = node.inputs, node.output, node.op
    across, chunks = with_axis(y.shape, op.axis, 1), 1 if is_last else -(-length // _TOP_CHUNK)
    rows = math.prod(across)
    row, chunk = source.unravel(source.let("blockIdx.x"), (rows, chunks))
    coordinates, start = source.unravel(row, across), source.let(f"{chunk} * {_TOP_CHUNK}")

    def entries(number: int) -> str:
        workspace = source.workspace(8 * rows * sum(lengths[1:]))
        before = source.size(rows * sum(lengths[1:number]))
        return f"((u64*){workspace} + {before} + {row} * {source.size(lengths[number])})"

    with source.block("const auto entry_at = [&](int i) -> u64", "};"):
        position = source.let(f"{start} + i")
        if turn:
            source.line(f"return {entries(turn)}[{position}];")
        else:
            key = element(source, x, replaced(coordinates, op.axis, position))
            source.line(f"return entry_of<{op.descending:d}>({key}, {position});")
    with source.block("const auto keep = [&](int slot, u64 entry)", "};"):
        if is_last:
            write(source, y, replaced(coordinates, op.axis, "slot"), "~u32(entry)")
        else:
            source.line(f"{entries(turn + 1)}[{chunk} * {op.count} + slot] = entry;")
    held = min(partition.most(length), _TOP_CHUNK)
    threads = THREADS if held <= 4 * THREADS else _TOP_THREADS
    form = f"{op.count}, {threads}, {-(-held // threads)}, {is_last:d}"
    own = f"min(Index({_TOP_CHUNK}), {source.size(length)} - {start})"
    source.line(f"select_top<{form}>({own}, entry_at, keep);")
    return source.finish(partition.kind, "select", rows * chunks, threads)


def suppress(partition: Partition, specialised: bool) -> Kernel:
    node: Any = partition.anchor
    (boxes, scores, *least), y, op = node.inputs, node.output, node.op
    source = Source(partition, specialised, "rows/team", "standalone/top", "standalone/suppress")
    *rows, count = scores.shape
    image, category = source.unravel(source.let("blockIdx.x"), rows)
    with source.block("const auto entry_at = [&](int i) -> u64", "};"):
        score = element(source, scores, [image, category, "i"])
        passes = f"{element(source, least[0], [])} < {score}" if least else "true"
        source.line(f"return {passes} ? entry_of<true>({score}, i) : 0;")
    with source.block("const auto box_at = [&](Index i)", "};"):
        numbers = ", ".join(element(source, boxes, [image, "i", str(n)]) for n in range(4))
        source.line(f"return box_of<{op.centred:d}>({numbers});")
    with source.block("const auto keep = [&](int slot, u32 i)", "};"):
        write(source, y, [image, category, "(slot + 1)"], "i")
    threads = THREADS if partition.most(count) <= 4 * THREADS else _TOP_THREADS
    lists = f"(u64*){source.workspace(8 * scores.size)} + blockIdx.x * {source.size(count)}"
    limits = source.size(count), source.size(op.most), source.number(op.threshold, FLOAT32)
    kept = source.let(f"suppress<{threads}>({', '.join(limits)}, {lists}, entry_at, box_at, keep)")
    unused = f"Index i = {kept} + threadIdx.x; i < {source.size(op.most)}; i += {threads}"
    with source.block(f"for ({unused})"):
        write(source, y, [image, category, "(i + 1)"], "-1")
    write(source, y, [image, category, "0"], kept)
    return source.finish(partition.kind, "greedy", math.prod(rows), threads)


def list_kept(partition: Partition, specialised: bool) -> Kernel:
    """A block lists one row's boxes, once it has added up the counts of the rows before."""
    node: Any = partition.anchor
    (kept,), y, source = node.inputs, node.output, Source(partition, specialised, "rows/team")
    rows = kept.shape[:2]
    source.line("i64 start[1] = {};")
    with source.block(f"for (Index row = threadIdx.x; row < blockIdx.x; row += {THREADS})"):
        source.line(f"start[0] += {element(source, kept, [*source.unravel('row', rows), '0'])};")
    add = "[](i64 a, i64 b) { return a + b; }"
    source.line(f"team_combine<{THREADS}, 1, {THREADS}>(start, {add});")
    own = source.unravel(source.let("blockIdx.x"), rows)
    # A program may be warmed up on numbers that do not add up to its count.
    room = f"{source.size(y.shape[0])} - start[0]"
    count = source.let(f"min({element(source, kept, [*own, '0'])}, {room})")
    with source.block(f"for (Index i = threadIdx.x; i < {count}; i += {THREADS})"):
        box = element(source, kept, [*own, "(i + 1)"])
        for column, number in enumerate((*own, box)):
            write(source, y, ["(start[0] + i)", str(column)], number)
    return source.finish(partition.kind, "rows", math.prod(rows), THREADS)


def token_order(partition: Partition, specialised: bool) -> Kernel:
    (node,) = partition.nodes
    (kept,), source = node.inputs, Source(partition, specialised, "standalone/token_order")
    batch, length = kept.shape
    with source.block("auto is_kept = [&](Index token)", "};"):
        if kept.layout.is_dense(kept.shape):
            source.line(f"return {source.pointer(kept)}[token];")
        else:
            source.line(f"return {element(source, kept, source.unravel('token', kept.shape))};")
    arguments = (
        f"is_kept, {source.pointer(node.output)}, {source.size(batch)}, {source.size(length)}"
    )
    source.line(f"order_tokens<{THREADS}, {ops.TokenOrder.SEQUENCES_AT}>({arguments});")
    return source.finish(partition.kind, "rows", batch, THREADS)
