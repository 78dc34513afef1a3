"""Calls into the attention kernels."""

from __future__ import annotations

import math

from onnx2cudnn._backends.kernels import wgmma
from onnx2cudnn._backends.kernels.source import Generated, Source, c_type
from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import FLOAT32, round_up
from onnx2cudnn._partition.partition import Partition

_MOST_SHORT_KEYS = 256
_SHORT_BLOCKS = 400  # about as many as run at once


def _heads(source: Source, x: Value) -> str:
    qualifier = "" if x in source.partition.outputs else "const "
    strides = ", ".join(map(source.size, x.layout.strides[:3]))
    return f"Heads<{qualifier}{c_type(x.layout.dtype)}>{{{source.pointer(x)}, {strides}}}"


def warp_counts(node: Node, specialised: bool) -> list[int]:
    """Likeliest first. More warps in a block share more keys; fewer spread further over the GPU."""
    batch, heads, queries, _ = node.output.shape
    if not specialised:
        return [4]
    return [8, 4] if batch * heads * queries >= 1 << 15 and queries > 64 else [4, 2, 1]


def generate(partition: Partition, specialised: bool, warps: int) -> Generated:
    node, source = partition.nodes[0], Source(partition, specialised, "mma", "attention")
    op, (q, k, v, *mask) = node.op, node.inputs
    assert isinstance(op, ops.Attention)
    batch, heads, queries, _ = q.shape
    form = (
        q.shape[3],
        v.shape[3],
        warps,
        int(op.causal),
        len(mask),
        f"EmptyRows::{op.empty_rows or 'impossible'}",
    )
    arguments = [
        *(_heads(source, x) for x in (q, k, v)),
        _heads(source, mask[0]) if mask else "{}",
        _heads(source, node.output),
        *map(source.size, (heads, heads // k.shape[1], queries, k.shape[2])),
        source.number(op.scale, FLOAT32),
    ]
    source.line(f"attend<{', '.join(map(str, form))}>({', '.join(arguments)});")
    return source.finish(
        f"attention, {warps} warps", batch * heads * -(-queries // (16 * warps)), 32 * warps
    )


def is_short(node: Node) -> bool:
    """Whether keys are few enough, and heads narrow enough, for the kernel on wgmma."""
    op, (q, k, v, *mask) = node.op, node.inputs
    assert isinstance(op, ops.Attention)
    fits = k.shape[2] <= _MOST_SHORT_KEYS and q.shape[3] == v.shape[3] <= 64
    return fits and op.scale > 0 and not (mask and mask[0].layout.strides[2])


def short_variants(partition: Partition) -> list[Generated]:
    """Likeliest first."""
    op, (batch, heads, queries, _) = partition.nodes[0].op, partition.nodes[0].output.shape
    assert isinstance(op, ops.Attention)
    tiles = -(-queries // 64)
    counts = {1, min(2, tiles), min(4, tiles)}
    ranked = sorted(counts, key=lambda n: abs(math.log(batch * heads * tiles / n / _SHORT_BLOCKS)))
    return [_short(partition, op, count) for count in ranked]


def _short(partition: Partition, op: ops.Attention, tiles: int) -> Generated:
    node = partition.nodes[0]
    source = Source(partition, True, "mma", "hopper", "attention", "short_attention")
    (q, k, v, *mask), kind = node.inputs, c_type(node.output.layout.dtype)
    batch, heads, queries, width = q.shape
    pitch, keys = round_up(width, 32), round_up(k.shape[2], 16)
    form = {
        "heads": heads,
        "heads_per_key": heads // k.shape[1],
        "queries": queries,
        "keys": k.shape[2],
        "width": width,
        "pitch": pitch,
        "tiles": tiles,
        "causal": op.causal,
        "masked": len(mask),
        "empty": (None, "nan", "zero").index(op.empty_rows),
    }
    score = wgmma.instruction("score", keys, kind, a_in_registers=True)
    mix = wgmma.instruction("mix", pitch, kind, a_in_registers=True, b_by_rows=True)
    source.constants("Form", form, score + mix)

    def mapped(x: Value, rows: int) -> str:
        strides = tuple(stride or 8 for stride in x.layout.strides[2::-1])
        return source.tensor_map(x, TensorMap(x.shape[::-1], strides, (pitch, rows, 1, 1)))

    arguments = (
        _heads(source, q),
        mapped(k, keys),
        mapped(v, keys),
        _heads(source, mask[0]) if mask else "{}",
        mapped(node.output, 16),
        source.block_index,
        source.number(op.scale, FLOAT32),
    )
    source.line(f"attend_at_once<Form>({', '.join(arguments)});")
    return source.finish(
        f"attention on wgmma, {64 * tiles} queries a block",
        batch * heads * -(-queries // (64 * tiles)),
        128,
        (2 * keys + 64) * pitch * 2 + keys * 4 + 16,
        awaits=False,
        blocks_at_once=3 if keys <= 208 else 2,
    )


def empty_row_filler(partition: Partition, specialised: bool) -> Generated:
    """Follows cuDNN's attention, which sees a finite mask and so averages over hidden keys."""
    node, source = partition.nodes[0], Source(partition, specialised, "mma", "attention")
    assert isinstance(node.op, ops.Attention)
    mask, y = node.inputs[3], node.output
    sizes = map(source.size, (*mask.shape[:3], *y.shape[:3], mask.shape[3], y.shape[3]))
    arguments = ", ".join((_heads(source, mask), _heads(source, y), *sizes))
    source.line(f"fill_empty_rows<EmptyRows::{node.op.empty_rows}>({arguments});")
    return source.finish("empty rows", -(-math.prod(mask.shape[:3]) // 4), 128)
