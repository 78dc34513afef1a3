"""Writes the call into the attention kernel on wgmma."""

from __future__ import annotations

from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.attention.heads import (
    HEADERS,
    empty_rows_code,
    heads_map,
    heads_of,
)
from onnx2cudnn._backends.kernels.codegen import wgmma
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.types import FLOAT32, round_up


def generate(partition: Partition, tiles: int) -> Kernel:
    """A block takes `tiles` tiles of 64 queries in turn."""
    node, op = partition.nodes[0], partition.nodes[0].op
    assert isinstance(op, ops.Attention)
    headers = "codegen/mma", "codegen/hopper", *HEADERS, "attention/wgmma_short/short_attention"
    source = Source(partition, True, *headers)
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
        "masked": bool(mask),
        "empty": empty_rows_code(op),
    }
    qk = wgmma.instruction("qk_wgmma", keys, kind, a_in_registers=True)
    pv = wgmma.instruction("pv_wgmma", pitch, kind, a_in_registers=True, b_by_rows=True)
    source.constants("Form", form, qk + pv)

    arguments = (
        heads_of(source, q),
        heads_map(source, k, pitch, keys),
        heads_map(source, v, pitch, keys),
        heads_of(source, mask[0]) if mask else "{}",
        heads_map(source, node.output, pitch, 16),
        source.block_index,
        source.number(op.scale, FLOAT32),
    )
    source.line(f"attend_at_once<Form>({', '.join(arguments)});")
    return source.finish(
        f"attention on wgmma, {64 * tiles} queries a block",
        f"wgmma_{64 * tiles}x{keys}",
        batch * heads * -(-queries // (64 * tiles)),
        128,
        (2 * keys + 64) * pitch * 2 + keys * 4 + 16,
        awaits=False,
        blocks_at_once=3 if keys <= 208 else 2,
    )
