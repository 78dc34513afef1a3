"""Calls into the attention kernels."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.kernels.attention.heads import HEADERS, heads_of, score_mod, sizes_of
from onnx2cudnn._backends.kernels.codegen.mma import arithmetic
from onnx2cudnn._backends.kernels.codegen.source import Source
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.types import FLOAT32
from onnx2cudnn._program.kernel import Kernel

_STEP_BYTES, _PADDING_BYTES = 32, 16
_MOST_STEPS_FOR_TWO_SLABS = 10  # of keys and values together, beyond which registers run out
_ROWS_TO_FILL_A_MULTIPROCESSOR = 256


class Tiling(NamedTuple):
    """The constants of `Tiling` in attention.cuh."""

    warps: int
    slabs: int
    keys: int
    key_steps: int
    value_steps: int

    @property
    def rows(self) -> int:
        return 16 * self.slabs * self.warps

    @property
    def shared_bytes(self) -> int:
        pitches = [n * _STEP_BYTES + _PADDING_BYTES for n in (self.key_steps, self.value_steps)]
        stage = self.keys * sum(pitches)
        return stage + max(stage, self.rows * max(pitches))


def tilings(request: Request) -> list[Tiling]:
    """Likeliest first. More rows in a block share more keys; fewer spread further over the GPU."""
    partition, node = request.partition, request.partition.nodes[-1]
    steps = [_steps(node, operand) for operand in (0, 2)]
    keys = 64 if sum(steps) <= 8 else 32 if sum(steps) <= 16 else 16
    batch, heads, queries, _ = map(partition.most, node.output.shape)
    enough_rows = _ROWS_TO_FILL_A_MULTIPROCESSOR * request.target.multiprocessors
    if not (request.effort.specialise or partition.is_prepared):
        forms = [(4, 1, keys)]
    elif batch * heads * queries < enough_rows or queries <= 64:
        forms = [(4, 1, keys), (2, 1, keys), (1, 1, keys)]
    elif sum(steps) > _MOST_STEPS_FOR_TWO_SLABS:
        forms = [(8, 1, keys), (4, 1, keys)]
    else:
        forms = [(4, 2, keys), (4, 2, keys // 2), (8, 1, keys), (4, 1, keys)]
    found = (Tiling(*form, *steps) for form in forms)
    return [tiling for tiling in found if tiling.shared_bytes <= request.target.shared_bytes]


def _steps(node: Node, operand: int) -> int:
    x = node.inputs[operand]
    return -(-x.shape[3] * x.layout.dtype.itemsize // _STEP_BYTES)


def generate(partition: Partition, specialised: bool, tiling: Tiling) -> Kernel:
    node = partition.nodes[-1]
    assert isinstance(node.op, ops.Attention)
    source = Source(partition, specialised, "codegen/mma", *HEADERS, "attention/mma/attention")
    q, k, v = node.inputs[:3]
    (batch, heads, queries, _), dtype = q.shape, q.layout.dtype
    tag = "tf32x3" if partition.exact and dtype == FLOAT32 else arithmetic(dtype, dtype)
    form = {"key_width": q.shape[3], "value_width": v.shape[3], "keeps_order": node.op.scale > 0}
    source.constants("Tiling", tiling._asdict() | form, f"using Arithmetic = {tag};")
    tensors = (heads_of(source, x) for x in (q, k, v, node.output))
    source.line(f"attend<Tiling>({', '.join((*tensors, sizes_of(source), score_mod(source)))});")
    return source.finish(
        f"attention, {tiling.warps} warps of {16 * tiling.slabs}x{tiling.keys}",
        f"mma_{tiling.rows}x{tiling.keys}",
        batch * heads * -(-queries // tiling.rows),
        32 * tiling.warps,
        tiling.shared_bytes,
    )


def empty_row_filler(partition: Partition, specialised: bool) -> Kernel:
    """Follows cuDNN's attention, which sees a finite mask and so averages over hidden keys."""
    node = partition.nodes[-1]
    source = Source(partition, specialised, "attention/heads", "attention/mma/empty_rows")
    mask, y = node.inputs[3], node.output
    sizes = map(source.size, (*mask.shape[:3], *y.shape[:3], mask.shape[3], y.shape[3]))
    arguments = ", ".join((heads_of(source, mask), heads_of(source, y), *sizes))
    source.line(f"fill_empty_rows({arguments});")
    return source.finish("empty rows", "empty_rows", -(-math.prod(mask.shape[:3]) // 4), 128)
