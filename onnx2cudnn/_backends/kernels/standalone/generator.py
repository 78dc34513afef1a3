"""Writes the kernels for scatters, running totals, bit casts and ranges."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from onnx2cudnn._backends.kernels.codegen.anchors import checked, replaced
from onnx2cudnn._backends.kernels.codegen.lanes import element
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type, register_type
from onnx2cudnn._backends.kernels.standalone import ordering
from onnx2cudnn._backends.kernels.standalone.grid import Grid, address, write
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import known_factor
from onnx2cudnn._ir.types import with_axis
from onnx2cudnn._program.kernel import Kernel

_QUANTISING_THREADS = 512
_MOST_RANGES = 256  # which each block of a dynamic quantiser merges, one in a thread
_MOST_HELD = 8  # vectors that each of its threads loads at once
_STEPS_AT_ONCE = 16  # of a scan, whose loads the compiler would not move above its stores


def _scatter(partition: Partition, specialised: bool) -> Kernel:
    node: Any = partition.anchor
    (x, indices, updates), y, op = node.inputs, node.output, node.op
    source = Source(partition, specialised)
    copy = Grid(source, y.shape, y.layout.order)
    write(source, y, copy.coordinates, element(source, x, copy.coordinates))

    source = Source(partition, specialised, "standalone/scatter")
    grid = Grid(source, updates.shape, y.layout.order)
    index = checked(source, indices, grid.coordinates, x.shape[op.axis])
    target = replaced(grid.coordinates, op.axis, index)
    update = element(source, updates, grid.coordinates)
    if op.function == "none":
        write(source, y, target, update)
    else:
        word = "u64" if y.layout.dtype.itemsize == 8 else "u32"
        combined = f"fn_{op.function}({register_type(y)}(old), {update})"
        change = f"[&]({c_type(y.layout.dtype)} old) {{ return {combined}; }}"
        source.line(f"update_atomically<{word}>({address(source, y, target)}, {change});")
    return dataclasses.replace(grid.finish("update"), earlier=(copy.finish("copy"),))


def _cumulative(partition: Partition, specialised: bool) -> Kernel:
    """One thread walks each row. Lowerings cut long rows into pieces."""
    node: Any = partition.anchor
    (x,), y, op, source = node.inputs, node.output, node.op, Source(partition, specialised)
    grid = Grid(source, with_axis(y.shape, op.axis, 1), y.layout.order)
    here = replaced(grid.coordinates, op.axis, "step")
    source.line(f"{register_type(y)} total = 0;")
    length = source.size(y.shape[op.axis])
    each_step = f"EACH(i, {_STEPS_AT_ONCE}) if (const Index step = first + i; step < {length})"
    with source.block(f"for (Index first = 0; first < {length}; first += {_STEPS_AT_ONCE})"):
        source.line(f"{register_type(y)} terms[{_STEPS_AT_ONCE}];")
        with source.block(each_step):
            source.line(f"terms[i] = {element(source, x, here)};")
        with source.block(each_step):
            source.line(f"total = step ? fn_{op.function}(total, terms[i]) : terms[i];")
            write(source, y, here, "total")
    return grid.finish("scan")


def _bit_cast(partition: Partition, specialised: bool) -> Kernel:
    """Bypasses the float32 registers, in which a 16-bit NaN would lose its payload."""
    node: Any = partition.anchor
    (x,), y, source = node.inputs, node.output, Source(partition, specialised)
    grid = Grid(source, y.shape, y.layout.order)
    bits = source.let(f"*{address(source, x, grid.coordinates)}", c_type(x.dtype))
    source.line(f"{c_type(y.dtype)} result;")
    source.line(f"memcpy(&result, &{bits}, sizeof(result));")
    source.line(f"*{address(source, y, grid.coordinates)} = result;")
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
    ops.ArgSort: ordering.sort,
    ops.Top: ordering.top,
    ops.Suppress: ordering.suppress,
    ops.ListKept: ordering.list_kept,
    ops.TokenOrder: ordering.token_order,
    ops.BitCast: _bit_cast,
}
