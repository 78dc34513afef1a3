"""Writes the kernels for scatters, running totals, sorts, suppression, bit casts and ranges."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.codegen.lanes import Lanes
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type, register_type
from onnx2cudnn._backends.kernels.pointwise.anchors import checked, element, replaced
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import known_factor
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOAT32, Shape, with_axis

_THREADS = 256
_MERGED_RUNS = 16
_QUANTISING_THREADS = 512
_MOST_RANGES = 256  # which each block of a dynamic quantiser merges, one in a thread
_MOST_HELD = 8  # vectors that each of its threads loads at once


class _Grid:
    """A kernel with one thread for each element of `shape`, laid out in `order`."""

    def __init__(self, source: Source, shape: Shape, order: Shape) -> None:
        self._source, self._count = source, math.prod(shape)
        index = source.thread_index(_THREADS)
        source.line(f"if ({index} >= {source.size(self._count)}) return;")
        walked = source.unravel(index, [shape[axis] for axis in order])
        self.coordinates = [walked[order.index(axis)] for axis in range(len(shape))]

    def finish(self, stage: str) -> Kernel:
        source = self._source
        return source.finish(source.partition.kind, stage, -(-self._count // _THREADS), _THREADS)


def _address(source: Source, value: Value, coordinates: Sequence[str]) -> str:
    pairs = zip(coordinates, value.layout.strides, strict=True)
    terms = [f"{coordinate} * {source.size(stride)}" for coordinate, stride in pairs if stride]
    return f"({source.pointer(value)} + ({' + '.join(terms) or 0}))"


def _write(source: Source, y: Value, coordinates: Sequence[str], expression: str) -> None:
    lanes = Lanes(source, coordinates, None, 1)
    lanes.known[y] = lanes.declare(register_type(y), expression)
    lanes.store(y)


def _scatter(partition: Partition, specialised: bool) -> Kernel:
    node: Any = partition.anchor
    (x, indices, updates), y, op = node.inputs, node.output, node.op
    source = Source(partition, specialised)
    copy = _Grid(source, y.shape, y.layout.order)
    _write(source, y, copy.coordinates, element(source, x, copy.coordinates))

    source = Source(partition, specialised, "standalone/scatter")
    grid = _Grid(source, updates.shape, y.layout.order)
    index = checked(source, indices, grid.coordinates, x.shape[op.axis])
    target = replaced(grid.coordinates, op.axis, index)
    update = element(source, updates, grid.coordinates)
    if op.function == "none":
        _write(source, y, target, update)
    else:
        word = "u64" if y.layout.dtype.itemsize == 8 else "u32"
        combined = f"fn_{op.function}({register_type(y)}(old), {update})"
        change = f"[&]({c_type(y.layout.dtype)} old) {{ return {combined}; }}"
        source.line(f"update_atomically<{word}>({_address(source, y, target)}, {change});")
    return dataclasses.replace(grid.finish("update"), earlier=(copy.finish("copy"),))


def _cumulative(partition: Partition, specialised: bool) -> Kernel:
    """One thread walks each row. Lowerings cut long rows into pieces."""
    node: Any = partition.anchor
    (x,), y, op, source = node.inputs, node.output, node.op, Source(partition, specialised)
    grid = _Grid(source, with_axis(y.shape, op.axis, 1), y.layout.order)
    here = replaced(grid.coordinates, op.axis, "step")
    source.line(f"{register_type(y)} total = 0;")
    with source.block(f"for (Index step = 0; step < {source.size(y.shape[op.axis])}; ++step)"):
        term = element(source, x, here)
        source.line(f"total = step ? fn_{op.function}(total, {term}) : {term};")
        _write(source, y, here, "total")
    return grid.finish("scan")


def _sort(partition: Partition, specialised: bool) -> Kernel:
    node: Any = partition.anchor
    runs = [1]
    while runs[-1] * _MERGED_RUNS < partition.most(node.output.shape[node.op.axis]):
        runs.append(runs[-1] * _MERGED_RUNS)
    *earlier, last = (
        _merge(
            Source(partition, specialised, "standalone/ordering"), run, turn, last=run == runs[-1]
        )
        for turn, run in enumerate(runs)
    )
    return dataclasses.replace(last, earlier=tuple(earlier))


def _merge(source: Source, run: int, turn: int, last: bool) -> Kernel:
    """Between passes, the order so far lies in one half of the workspace, then in the other."""
    node: Any = source.partition.anchor
    (x,), y, axis = node.inputs, node.output, node.op.axis
    grid = _Grid(source, y.shape, y.layout.order)
    own = grid.coordinates[axis]

    def slot(half: int, place: str) -> str:
        offset = _address(source, y, replaced(grid.coordinates, axis, place))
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
        _write(source, y, replaced(grid.coordinates, axis, place), f"position_at({own})")
    else:
        source.line(f"{slot(turn, place)} = position_at({own});")
    return grid.finish("merge")


def _suppress(partition: Partition, specialised: bool) -> Kernel:
    node: Any = partition.anchor
    (corners, candidates), y, op = node.inputs, node.output, node.op
    source = Source(partition, specialised, "standalone/ordering")
    row, count = source.let("blockIdx.x"), source.size(y.shape[1])
    with source.block(f"for (Index box = threadIdx.x; box < {count}; box += {_THREADS})"):
        _write(source, y, [row, "box"], element(source, candidates, [row, "box"]))
    with source.block("const auto box_at = [&](Index box) -> Box"):
        sides = [element(source, corners, [row, "box", str(side)]) for side in range(4)]
        source.line(f"return Box{{{', '.join(sides)}}};")
    source.line(";")
    flag_at = f"[&](Index box) {{ return {_address(source, y, [row, 'box'])}; }}"
    limits = f"{source.size(op.most)}, {source.number(op.threshold, FLOAT32)}"
    source.line(f"suppress({count}, {limits}, box_at, {flag_at});")
    return source.finish(partition.kind, "greedy", y.shape[0], _THREADS)


def _bit_cast(partition: Partition, specialised: bool) -> Kernel:
    """Bypasses the float32 registers, in which a 16-bit NaN would lose its payload."""
    node: Any = partition.anchor
    (x,), y, source = node.inputs, node.output, Source(partition, specialised)
    grid = _Grid(source, y.shape, y.layout.order)
    bits = source.let(f"*{_address(source, x, grid.coordinates)}", c_type(x.dtype))
    source.line(f"{c_type(y.dtype)} result;")
    source.line(f"memcpy(&result, &{bits}, sizeof(result));")
    source.line(f"*{_address(source, y, grid.coordinates)} = result;")
    return grid.finish("copy")


def _dynamic_quantize(partition: Partition, specialised: bool) -> Kernel:
    (node,) = partition.nodes
    (x,), width = node.inputs, math.gcd(known_factor(node.output.size), 8)
    shares = -(-partition.most(x.size) // (width * _QUANTISING_THREADS))
    items = min(-(-shares // _MOST_RANGES), _MOST_HELD)
    blocks = min(-(-shares // items), _MOST_RANGES)
    kernels = []
    for stage, results in (("find_ranges", ()), ("quantize_to_range", node.outputs)):
        source = Source(partition, specialised, "rows/team", "standalone/dynamic_quantize")
        ranges = f"reinterpret_cast<Range*>({source.workspace(8 * blocks)})"
        sizes = map(source.size, (x.size, blocks))
        arguments = ", ".join((source.pointer(x), *sizes, ranges, *map(source.pointer, results)))
        source.line(f"{stage}<{_QUANTISING_THREADS}, {width}, {items}>({arguments});")
        kernels.append(
            source.finish(partition.kind, stage, blocks, _QUANTISING_THREADS, awaits=False)
        )
    return dataclasses.replace(kernels[1], earlier=(kernels[0],))


GENERATORS: dict[type[ops.Op], Callable[[Partition, bool], Kernel]] = {
    ops.DynamicQuantize: _dynamic_quantize,
    ops.Scatter: _scatter,
    ops.Cumulative: _cumulative,
    ops.ArgSort: _sort,
    ops.Suppress: _suppress,
    ops.BitCast: _bit_cast,
}
