"""Divides attention among warpgroups, and writes the call into its kernel."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.attention.heads import (
    HEADERS,
    empty_rows_code,
    heads_map,
    masks_of,
)
from onnx2cudnn._backends.kernels.codegen import wgmma
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import FLOAT32, round_up

_STAGES = 2
_SPARE_REGISTERS = 32  # what a thread needs beside its scores, weights and accumulators
# Warpgroups in a block, and blocks on a multiprocessor.
_ARRANGEMENTS = (2, 2), (3, 1), (1, 3), (2, 1)


class Tiling(NamedTuple):
    warpgroups: int
    blocks_at_once: int
    tile: int  # of keys
    overlap: bool

    def __str__(self) -> str:
        shape = f"{64 * self.warpgroups}x{self.tile} tiles, {self.blocks_at_once} at once"
        return f"{shape}, overlapped" if self.overlap else shape


def _panel(node: Node) -> int:
    return 32 if max(x.shape[3] for x in node.inputs[:3]) <= 32 else 64


def _shared_bytes(node: Node, t: Tiling) -> int:
    widths = [round_up(x.shape[3], _panel(node)) for x in node.inputs[1:3]]
    return 2 * (64 * t.warpgroups * max(widths) + _STAGES * t.tile * sum(widths)) + 64


def _fits(node: Node, t: Tiling, target: Target) -> bool:
    registers = min(512 // (t.warpgroups * t.blocks_at_once) // 8 * 8, 255)
    scores = t.tile * 3 // 4 if t.overlap else t.tile // 2
    needed = scores + round_up(node.output.shape[3], 16) // 2 + _SPARE_REGISTERS
    shared = (target.shared_bytes + 1024) // t.blocks_at_once - 1024
    return needed <= registers and _shared_bytes(node, t) <= shared


def tilings(node: Node, target: Target) -> list[Tiling]:
    """Likeliest first."""
    (batch, heads, queries, _), keys = node.output.shape, node.inputs[1].shape[2]

    def estimate(t: Tiling) -> float:
        at_once = t.warpgroups * t.blocks_at_once
        blocks = batch * heads * -(-queries // (64 * t.warpgroups))
        busiest = -(-blocks // target.multiprocessors) * t.warpgroups
        busy = min(at_once, busiest) + t.overlap
        start = 64 if t.blocks_at_once > 1 else 192  # in keys; a neighbour hides some of it
        loading = 1.15 if t.warpgroups == 1 else 1
        return busiest * (-(-keys // t.tile) * (t.tile + 24) + start) * (1 + 1 / busy) * loading

    every = itertools.product(_ARRANGEMENTS, (128, 64), (False, True))
    found = (Tiling(*arrangement, tile, overlap) for arrangement, tile, overlap in every)
    return sorted((t for t in found if _fits(node, t, target)), key=estimate)


def _heads_at_once(node: Node, target: Target) -> int:
    """As many as leave their keys and values in L2, so that the longest blocks of all go first."""
    q, k, v = node.inputs[:3]
    count = q.shape[0] * q.shape[1]
    most = target.l2_bytes // 4 * count // (2 * (k.size + v.size))
    return max(n for n in range(1, max(min(most, count), 1) + 1) if count % n == 0)


def _lies_in_pairs(mask: Value) -> bool:
    *outer, _ = mask.layout.strides
    return mask.layout.alignment >= 8 and not any(n % 2 for n in (*outer, mask.shape[3]))


def generate(partition: Partition, tiling: Tiling, target: Target) -> Kernel:
    node, op = partition.nodes[0], partition.nodes[0].op
    assert isinstance(op, ops.Attention)
    headers = "codegen/mma", "codegen/hopper", *HEADERS, "attention/wgmma_long/long_attention"
    source = Source(partition, True, *headers)
    (q, k, v, *masks), y, panel = node.inputs, node.output, _panel(node)
    (batch, heads, queries, width), kind = q.shape, c_type(y.layout.dtype)
    rows, is_triangular = 64 * tiling.warpgroups, op.causal or (masks and masks[0].shape[2] > 1)
    form = {
        "heads": heads,
        "heads_per_key": heads // k.shape[1],
        "heads_at_once": _heads_at_once(node, target) if is_triangular else 1,
        "queries": queries,
        "keys": k.shape[2],
        "key_width": width,
        "value_width": v.shape[3],
        "panel": panel,
        "stages": _STAGES,
        "causal": op.causal,
        "mask": len(masks),
        "mask_in_pairs": bool(masks) and _lies_in_pairs(masks[0]),
        "empty": empty_rows_code(op),
    }
    qk = wgmma.instruction("qk_wgmma", tiling.tile, kind)
    columns = round_up(v.shape[3], 16)
    pv = wgmma.instruction("pv_wgmma", columns, kind, a_in_registers=True, b_by_rows=True)
    source.constants("Form", form | tiling._asdict(), qk + pv)

    mask, spans = masks_of(source, node)
    keys, values = (heads_map(source, x, panel, tiling.tile) for x in (k, v))
    members = "{}", "shared", keys, values, mask, source.number(op.scale, FLOAT32)
    arguments = heads_map(source, q, panel, rows), spans, heads_map(source, y, panel, 16)
    source.line("extern __shared__ __align__(1024) char shared[];")
    source.line(f"LongAttention<Form, {kind}>{{{', '.join(members)}}}.run({', '.join(arguments)});")
    return source.finish(
        f"attention on wgmma, {tiling}",
        f"wgmma_{rows}x{tiling.tile}",
        batch * heads * -(-queries // rows),
        128 * tiling.warpgroups,
        _shared_bytes(node, tiling),
        awaits=False,
        blocks_at_once=tiling.blocks_at_once,
    )
