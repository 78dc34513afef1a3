"""Chooses the kernels for a reduction, a softmax or a norm that are worth building."""

from __future__ import annotations

import math

from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.kernels.rows.split import FEWEST_PARTS, SplitRows
from onnx2cudnn._backends.kernels.rows.team import Team, TeamShape
from onnx2cudnn._backends.kernels.rows.whole import WholeRows
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.types import FLOATS
from onnx2cudnn._program.kernel import Kernel

_MOST_EXCHANGED = 48 << 10  # all the static shared memory that CUDA allows a block on any GPU
_FEWEST_TIMED = 1 << 19  # elements, below which a launch is most of any variant's time
# Elements that take one block longer to read than two more kernels take to launch.
_TOO_MANY_FOR_A_BLOCK = 1 << 16
_ALWAYS_SPLIT = 1 << 21  # elements, from which no team makes up for half-used cache lines


def generate(request: Request) -> list[Kernel]:
    return [form.generate() for form in _forms(request)]


def _forms(request: Request) -> list[WholeRows | SplitRows]:
    """The plainest is first, to check the others."""
    partition, effort = request.partition, request.effort
    usual = WholeRows(partition, effort.specialise)
    team, size = usual.team, partition.most(usual.team.x.size)
    can_be_timed = all(x.dtype in FLOATS or x.dtype.itemsize == 1 for x in partition.operands)
    is_too_long = size >= _TOO_MANY_FOR_A_BLOCK * partition.most(team.row_blocks)
    if (size < _FEWEST_TIMED and not is_too_long) or not can_be_timed:
        return [usual]
    split = _split(request, team)
    if not effort.tunes:
        return [split] if split and is_too_long else [usual]
    if split and split.strands > 1 and size >= _ALWAYS_SPLIT:
        return [usual, split]
    shapes = _other_shapes(team, partition.most(team.steps))[: effort.candidates * 2 // 3]
    others = (WholeRows(partition, effort.specialise, shape) for shape in shapes)
    fitting = [each for each in others if each.team.exchanged_bytes <= _MOST_EXCHANGED]
    return [usual, *fitting, split] if split else [usual, *fitting]


def _other_shapes(usual: Team, steps: int) -> list[TeamShape]:
    if usual.lanes_in_row:
        size = usual.shape.size
        shapes = [(n, 1) for n in (size // 2, size * 2, size // 4, size // 8) if 2 <= n <= 1024]
    else:
        shapes = [(256, 2), (256, 4), (128, 4), (64, 4), (16, 16), (8, 32), (4, 32), (2, 64)]
        # About eight steps a thread keep its loads in flight, and leave enough blocks.
        shapes.sort(key=lambda shape: abs(math.log(steps / shape[0] / 8)))
    return [TeamShape(*shape) for shape in shapes if shape != usual.shape]


def _split(request: Request, usual: Team) -> SplitRows | None:
    """Where whole rows would leave multiprocessors idle, or waste most of each cache line."""
    partition = request.partition
    assert partition.anchor
    if partition.group or isinstance(partition.anchor.op, ops.NormWithStatistics | ops.RowMax):
        return None
    split = SplitRows(partition, request.effort.specialise)
    is_starved = partition.most(usual.row_blocks) < request.target.multiprocessors
    is_long = partition.most(split.parts) >= FEWEST_PARTS
    return split if is_long and (is_starved or split.strands > 1) else None
