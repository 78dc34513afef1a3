"""Writes the call into the attention kernel on wgmma."""

from __future__ import annotations

from onnx2cudnn._backends.kernels.attention.heads import (
    HOPPER_HEADERS,
    heads_of,
    mask_lanes,
    ragged_heads,
    score_mod,
    sizes_of,
)
from onnx2cudnn._backends.kernels.codegen import wgmma
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.types import round_up
from onnx2cudnn._program.kernel import Kernel

# Where the count of keys varies, one kernel serves each stretch between these.
KEY_COUNTS = 0, 32, 64, 96, 128, 192, 256


def _least_and_most_keys(partition: Partition, specialised: bool) -> tuple[int, int]:
    keys = partition.nodes[-1].inputs[1].shape[2]
    if specialised or (partition.bucket and not is_symbolic([keys])):
        return keys, round_up(keys, 16)
    least, most = partition.bucket.interval(keys) if partition.bucket else (keys, keys)
    return max(n for n in KEY_COUNTS if n < max(least, 1)), min(n for n in KEY_COUNTS if n >= most)


def generate(partition: Partition, specialised: bool, tiles: int) -> Kernel:
    """A block takes `tiles` tiles of 64 queries in turn."""
    node = partition.nodes[-1]
    source = Source(
        partition, specialised, *HOPPER_HEADERS, "attention/wgmma_short/short_attention"
    )
    (q, k, v), kind = node.inputs[:3], c_type(node.output.layout.dtype)
    batch, heads, queries, width = q.shape
    pitch, (least, keys) = round_up(width, 32), _least_and_most_keys(partition, specialised)
    form = {"least_keys": least, "most_keys": keys, "width": width, "pitch": pitch, "tiles": tiles}
    qk = wgmma.instruction("qk_wgmma", keys, kind, a_in_registers=True)
    pv = wgmma.instruction("pv_wgmma", pitch, kind, a_in_registers=True, b_by_rows=True)
    source.constants("Form", form, qk + pv)

    arguments = (
        heads_of(source, q),
        ragged_heads(source, k, pitch, keys),
        ragged_heads(source, v, pitch, keys),
        ragged_heads(source, node.output, pitch, 16),
        source.block_index,
        sizes_of(source),
        score_mod(source, mask_lanes(source)),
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
