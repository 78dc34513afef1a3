"""Calls into the attention kernel."""

from __future__ import annotations

import math

from onnx2cudnn._backends.kernels.source import Generated, Source, c_type
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import (
    FLOAT32,
)
from onnx2cudnn._partition.partition import Partition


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


def empty_row_filler(partition: Partition, specialised: bool) -> Generated:
    """Follows cuDNN's attention, which sees a finite mask and so averages over hidden keys."""
    node, source = partition.nodes[0], Source(partition, specialised, "mma", "attention")
    assert isinstance(node.op, ops.Attention)
    mask, y = node.inputs[3], node.output
    sizes = map(source.size, (*mask.shape[:3], *y.shape[:3], mask.shape[3], y.shape[3]))
    arguments = ", ".join((_heads(source, mask), _heads(source, y), *sizes))
    source.line(f"fill_empty_rows<EmptyRows::{node.op.empty_rows}>({arguments});")
    return source.finish("empty rows", -(-math.prod(mask.shape[:3]) // 4), 128)
