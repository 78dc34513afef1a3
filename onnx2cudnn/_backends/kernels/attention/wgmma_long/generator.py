"""Divides attention among warpgroups, and writes the call into its kernel."""

from __future__ import annotations

from typing import NamedTuple

from onnx2cudnn._backends.kernels.attention.heads import (
    HOPPER_HEADERS,
    mask_lanes,
    mask_varies_by_query,
    ragged_heads,
    score_mod,
    sizes_of,
)
from onnx2cudnn._backends.kernels.codegen import wgmma
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import known_factor
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.types import round_up
from onnx2cudnn._program.kernel import Kernel

_STAGES = 2
_SPARE_REGISTERS = 32  # what a thread needs beside its scores, weights and accumulators
_SLOT_BYTES = 12  # a barrier and a count
# Warpgroups in a block, and blocks on a multiprocessor.
_ARRANGEMENTS = (2, 2), (3, 1), (1, 3), (2, 1), (4, 1)
_SPLITS = 2, 3, 4


class Tiling(NamedTuple):
    warpgroups: int
    blocks_at_once: int
    tile: int  # of keys
    overlap: bool
    splits: int = 1  # of the keys, each among as many more warpgroups

    def __str__(self) -> str:
        shape = f"{64 * self.warpgroups}x{self.tile} tiles, {self.blocks_at_once} at once"
        shape += f", keys split {self.splits} ways" if self.splits > 1 else ""
        return f"{shape}, overlapped" if self.overlap else shape


def _panel(node: Node) -> int:
    return 32 if max(x.shape[3] for x in node.inputs[:3]) <= 32 else 64


def _shared_bytes(node: Node, t: Tiling) -> int:
    widths = [round_up(x.shape[3], _panel(node)) for x in node.inputs[1:3]]
    rings = t.splits * _STAGES * (2 * t.tile * sum(widths) + 2 * _SLOT_BYTES)
    return 2 * 64 * t.warpgroups * max(widths) + rings + _SLOT_BYTES


def _fits(node: Node, t: Tiling, target: Target) -> bool:
    registers = wgmma.registers_for(t.warpgroups * t.splits * t.blocks_at_once)
    scores = t.tile * 3 // 4 if t.overlap else t.tile // 2
    needed = scores + round_up(node.output.shape[3], 16) // 2 + _SPARE_REGISTERS
    shared = (target.shared_bytes + 1024) // t.blocks_at_once - 1024
    return needed <= registers and _shared_bytes(node, t) <= shared


def tilings(partition: Partition, target: Target) -> list[Tiling]:
    """Likeliest first."""
    node = partition.nodes[-1]
    batch, heads, queries, keys = map(
        partition.most, (*node.output.shape[:3], node.inputs[1].shape[2])
    )

    # TMA is slow over rows that straddle sectors, so more queries should share each.
    is_unaligned = node.inputs[1].shape[3] % 16 != 0

    def estimate(t: Tiling) -> float:
        at_once = t.warpgroups * t.blocks_at_once
        blocks = batch * heads * -(-queries // (64 * t.warpgroups))
        busiest = -(-blocks // target.multiprocessors) * t.warpgroups
        busy = min(at_once, busiest) * t.splits + t.overlap
        start = 64 if t.blocks_at_once > 1 else 192  # in keys; a neighbour hides some of it
        loading = 1 + 1 / t.warpgroups if is_unaligned else 1.15 if t.warpgroups == 1 else 1
        tiles = round_up(-(-keys // t.tile), t.splits)
        return busiest * (tiles * (t.tile + 24) + start) * (1 + 1 / busy) * loading

    loops = [(tile, overlap) for tile in (128, 64) for overlap in (False, True)]
    found = [Tiling(count, at_once, *loop) for count, at_once in _ARRANGEMENTS for loop in loops]
    if batch * heads * -(-queries // 64) <= target.multiprocessors:
        found += [Tiling(1, 1, *loop, n) for loop in loops for n in _SPLITS if n * loop[0] <= keys]
    return sorted((t for t in found if _fits(node, t, target)), key=estimate)


def _heads_at_once(partition: Partition, target: Target) -> int:
    """As many as leave their keys and values in L2, so that the longest blocks of all go first."""
    node = partition.nodes[-1]
    assert isinstance(node.op, ops.Attention)
    if not (node.op.causal or mask_varies_by_query(node)):
        return 1
    q, k, v = node.inputs[:3]
    count, stored = q.shape[0] * q.shape[1], 2 * partition.most(k.size + v.size)
    most, factor = target.l2_bytes // 4 * partition.most(count) // stored, known_factor(count)
    return max(n for n in range(1, max(min(most, factor), 1) + 1) if factor % n == 0)


def generate(partition: Partition, specialised: bool, tiling: Tiling, target: Target) -> Kernel:
    node = partition.nodes[-1]
    source = Source(partition, specialised, *HOPPER_HEADERS, "attention/wgmma_long/long_attention")
    (q, k, v), y, panel = node.inputs[:3], node.output, _panel(node)
    (batch, heads, queries, width), kind = q.shape, c_type(y.layout.dtype)
    rows, keys = 64 * tiling.warpgroups, k.shape[2] if specialised else 1
    assert isinstance(node.op, ops.Attention)
    may_have_window = node.op.has_spans and mask_varies_by_query(node)
    form = {
        "key_width": width,
        "value_width": v.shape[3],
        "panel": panel,
        "stages": _STAGES,
        "whole_tiles": keys % tiling.tile == 0 and not may_have_window,
    }
    qk = wgmma.instruction("qk_wgmma", tiling.tile, kind)
    columns = round_up(v.shape[3], 16)
    pv = wgmma.instruction("pv_wgmma", columns, kind, a_in_registers=True, b_by_rows=True)
    source.constants("Form", form | tiling._asdict(), qk + pv)

    arguments = (
        ragged_heads(source, q, panel, rows),
        *(ragged_heads(source, x, panel, tiling.tile) for x in (k, v)),
        ragged_heads(source, y, panel, 16),
        sizes_of(source),
        source.size(_heads_at_once(partition, target)),
        score_mod(source, mask_lanes(source)),
    )
    source.line(f"attend_in_tiles<Form, {kind}>({', '.join(arguments)});")
    return source.finish(
        f"attention on wgmma, {tiling}",
        f"wgmma_{rows}x{tiling.tile}",
        batch * heads * -(-queries // rows),
        128 * tiling.warpgroups * tiling.splits,
        _shared_bytes(node, tiling),
        awaits=False,
        blocks_at_once=tiling.blocks_at_once,
    )
