"""Attention on Hopper over so few keys that a whole row of scores fits in registers."""

from __future__ import annotations

import math

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.attention.heads import why_not_on_wgmma
from onnx2cudnn._backends.kernels.attention.wgmma_short.generator import KEY_COUNTS, generate
from onnx2cudnn._compile.partition.partition import INLINED
from onnx2cudnn._device.target import H100
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._program.kernel import Kernel

_WIDEST_HEAD = 64
_BLOCKS_TO_FILL_AN_H100 = 400


def supports(request: Request) -> Declined | None:
    node = request.partition.nodes[-1]
    q, k, v = node.inputs[:3]
    if declined := why_not_on_wgmma(request.partition):
        return declined
    if (keys := request.partition.most(k.shape[2])) > KEY_COUNTS[-1]:
        return Declined(f"a row of {keys} scores would not fit in registers")
    if q.shape[3] != v.shape[3]:
        return Declined("queries and values differ in width")
    if q.shape[3] > _WIDEST_HEAD:
        return Declined(f"heads are wider than {_WIDEST_HEAD}")
    return None


def variants(request: Request) -> list[Kernel]:
    partition, effort = request.partition, request.effort
    batch, heads, queries, _ = map(partition.most, partition.nodes[-1].output.shape)
    tiles = -(-queries // 64)
    enough = _BLOCKS_TO_FILL_AN_H100 * request.target.multiprocessors / H100.multiprocessors
    counts = {1, min(2, tiles), min(4, tiles)}
    ranked = sorted(counts, key=lambda n: abs(math.log(batch * heads * tiles / n / enough)))
    return [generate(partition, effort.specialise, n) for n in ranked[: effort.candidates]]


FAMILY = Family(
    name="short_attention",
    anchors=(ops.Attention,),
    group=INLINED,
    supports=supports,
    variants=variants,
    sized=True,
)
