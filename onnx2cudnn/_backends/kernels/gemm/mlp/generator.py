"""Divides an MLP among warpgroups, and writes the pointwise functions around its products."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx2cudnn._backends.kernels.codegen import wgmma
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._backends.kernels.gemm.epilogue import lanes_at
from onnx2cudnn._backends.producers import needed_for
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.products import channel_axis, channels_from_end
from onnx2cudnn._ir.types import FLOAT32, round_up
from onnx2cudnn._program.kernel import Kernel

_SPARE_REGISTERS = 32  # what a thread needs beside its rows and accumulators
_BARRIER_BYTES = 8


class Widths(NamedTuple):
    inputs: int
    hidden: int
    outputs: int

    @staticmethod
    def of(partition: Partition) -> Widths:
        *_, first, second = partition.anchors
        rows = (first, first.inputs[0]), (first, first.output), (second, second.output)
        return Widths(*(x.shape[channel_axis(product)] for product, x in rows))

    @property
    def panel(self) -> int:
        return 32 if self.inputs % 64 else 64

    def shared_bytes(self, chunk: int) -> int:
        columns = round_up(self.inputs, self.panel) + round_up(self.outputs, 16)
        return 2 * self.hidden * columns + self.hidden // chunk * _BARRIER_BYTES


class Tiling(NamedTuple):
    """With `Widths`, the constants of `Form` in mlp.cuh."""

    warpgroups: int
    chunk: int  # of hidden channels


def rows_of(partition: Partition) -> int:
    product = partition.anchors[-1]
    return math.prod(n for i, n in enumerate(product.output.shape) if i != channel_axis(product))


def tilings(partition: Partition, target: Target) -> list[Tiling]:
    """Likeliest first. More warpgroups hide each other's activations, but leave a longer tail."""
    w, rows, found = Widths.of(partition), rows_of(partition.at_example), []
    for chunk in (n for n in (64, 32) if w.hidden % n == 0):
        registers = w.inputs // 4 + w.outputs // 2 + chunk * 3 // 4 + _SPARE_REGISTERS
        if w.shared_bytes(chunk) <= target.shared_bytes:
            counts = (n for n in (4, 3, 2) if registers <= wgmma.registers_for(n))
            found += [Tiling(count, chunk) for count in counts]

    def estimate(t: Tiling) -> float:
        rounds = -(-rows // (64 * t.warpgroups * target.multiprocessors))
        return rounds * (t.warpgroups + 0.5) * (1 + 8 / t.chunk)

    return sorted(found, key=estimate)


def _write_function(source: Source, given: Value | None, y: Value, stores: bool = False) -> str:
    """A lambda that makes two adjacent channels of `given` into those of `y`, in their place."""
    name, partition = source.name("function"), source.partition
    operands = [x for x in needed_for(y, partition, given) if x in partition.inputs] + [y] * stores
    with source.block(f"auto {name} = [&](Index m, Index n, float (&pair)[2])", "};"):
        axis = y.axis(channels_from_end(partition.anchors[-1]))
        lanes = lanes_at(source, y, axis, 2, operands)
        lanes.known |= {given: "pair"} if given else {}
        if stores:
            lanes.store(y)
        else:
            lanes.assign("pair", f"{lanes.get(y)}[l]")
    return name


def _before_views(x: Value, partition: Partition) -> Value:
    return x if x in partition.inputs else x.root


def generate(partition: Partition, tiling: Tiling, target: Target) -> Kernel:
    source = Source(partition, True, "codegen/mma", "codegen/hopper", "gemm/mlp/mlp")
    (*norms, first, second), (y,) = partition.anchors, partition.outputs
    w, chunk, kind = Widths.of(partition), tiling.chunk, c_type(first.inputs[1].layout.dtype)
    norm = norms[0].op if norms and isinstance(norms[0].op, ops.Norm) else None
    form = {"panel": w.panel, "normalises": bool(norm), "centres": bool(norm and norm.centred)}
    multiply = (
        wgmma.instruction(name, columns, kind, a_in_registers=True)
        for name, columns in (("first_wgmma", chunk), ("second_wgmma", w.outputs))
    )
    source.constants("Form", w._asdict() | tiling._asdict() | form, "".join(multiply))

    x, hidden = (_before_views(product.inputs[0], partition) for product in (first, second))
    functions = (
        _write_function(source, None, norms[0].inputs[0] if norms else x),
        _write_function(source, norms[0].output if norms else x, x),
        _write_function(source, first.output, hidden),
        _write_function(source, second.output, y),
        _write_function(source, y, y, stores=True),
    )
    maps = (
        TensorMap((w.inputs, w.hidden), (w.inputs,), (w.panel, chunk)),
        TensorMap((w.hidden, w.outputs), (w.hidden,), (chunk, w.outputs)),
    )
    arguments = (
        *map(source.tensor_map, (first.inputs[1], second.inputs[1]), maps),
        source.size(rows := rows_of(partition)),
        source.setting("backwards"),
        source.number(norm.epsilon if norm else 0, FLOAT32),
        *functions,
    )
    source.line(f"run_mlp<Form, {kind}>({', '.join(arguments)});")
    tile = 64 * tiling.warpgroups
    return source.finish(
        f"mlp on wgmma, {tile}x{chunk} tiles",
        f"mlp_{tile}x{chunk}",
        min(-(-partition.most(rows) // tile), target.multiprocessors),
        128 * tiling.warpgroups,
        w.shared_bytes(chunk),
        awaits=False,
        blocks_at_once=1,
    )
