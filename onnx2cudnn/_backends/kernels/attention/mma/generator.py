"""Calls into the attention kernels."""

from __future__ import annotations

import math

from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.attention.heads import HEADERS, heads_of, score_mod, sizes_of
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.types import FLOAT32


def warp_counts(node: Node, specialised: bool) -> list[int]:
    """Likeliest first. More warps in a block share more keys; fewer spread further over the GPU."""
    batch, heads, queries, _ = node.output.shape
    if not specialised:
        return [4]
    return [8, 4] if batch * heads * queries >= 1 << 15 and queries > 64 else [4, 2, 1]


def generate(partition: Partition, specialised: bool, warps: int) -> Kernel:
    node = partition.nodes[0]
    source = Source(partition, specialised, "codegen/mma", *HEADERS, "attention/mma/attention")
    q, k, v = node.inputs[:3]
    batch, heads, queries, _ = q.shape
    arithmetic = "tf32x3" if partition.exact else "tf32"
    form = (
        arithmetic if q.layout.dtype == FLOAT32 else c_type(q.layout.dtype),
        q.shape[3],
        v.shape[3],
        warps,
    )
    tensors = (heads_of(source, x) for x in (q, k, v, node.output))
    arguments = *tensors, sizes_of(source), score_mod(source)
    source.line(f"attend<{', '.join(map(str, form))}>({', '.join(arguments)});")
    blocks = batch * heads * -(-queries // (16 * warps))
    return source.finish(f"attention, {warps} warps", f"mma_{16 * warps}", blocks, 32 * warps)


def empty_row_filler(partition: Partition, specialised: bool) -> Kernel:
    """Follows cuDNN's attention, which sees a finite mask and so averages over hidden keys."""
    node = partition.nodes[0]
    source = Source(partition, specialised, "attention/heads", "attention/mma/empty_rows")
    mask, y = node.inputs[3], node.output
    sizes = map(source.size, (*mask.shape[:3], *y.shape[:3], mask.shape[3], y.shape[3]))
    arguments = ", ".join((heads_of(source, mask), heads_of(source, y), *sizes))
    source.line(f"fill_empty_rows({arguments});")
    return source.finish("empty rows", "empty_rows", -(-math.prod(mask.shape[:3]) // 4), 128)
