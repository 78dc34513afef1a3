"""The first convolution of an image model, whose input has four channels."""

from __future__ import annotations

import itertools
import math

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.codegen.mma import why_not_on_mma
from onnx2cudnn._backends.kernels.conv.patch import Tiling, generate, shared_budget
from onnx2cudnn._backends.kernels.gemm.problem import Problem, problem_of, with_typical_sizes
from onnx2cudnn._device.target import H100, Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.types import INT8, DType, Shape, even_share
from onnx2cudnn._program.kernel import Kernel

CHANNELS, _MOST_TAPS = 4, 128
_WIDEST = 128
_BLOCKS_TO_FILL_AN_H100 = 900


def takes_codes(op: ops.Op, dtype: DType, weights: Shape) -> bool:
    """Whether it can run a product in 8 bits, given the type and the shape of its weights."""
    if not isinstance(op, ops.Conv) or op.groups > 1 or op.window.rank > 2 or dtype != INT8:
        return False
    outputs, channels = weights[:2]
    return channels == CHANNELS and outputs % 8 == 0 and math.prod(op.window.extent) <= _MOST_TAPS


def supports(request: Request) -> Declined | None:
    if isinstance(problem := problem_of(request), Declined):
        return problem
    if problem.groups > 1 or problem.is_3d:
        return Declined("the convolution has groups, or three spatial axes")
    if declined := why_not_on_mma(
        request.partition.nodes[0].inputs[0].layout.dtype, request.target
    ):
        return declined
    if problem.channels != CHANNELS:
        return Declined(f"the input has {problem.channels} channels, not {CHANNELS}")
    if problem.k > CHANNELS * _MOST_TAPS:
        return Declined(f"the window has more than {_MOST_TAPS} taps")
    if not tilings(with_typical_sizes(problem, request.partition), request.target):
        return Declined("no patch of the image fits in shared memory")
    return None


def variants(request: Request) -> list[Kernel]:
    problem = problem_of(request)
    assert not isinstance(problem, Declined)
    p = with_typical_sizes(problem, request.partition)
    ranked = tilings(p, request.target)[: request.effort.candidates]
    return [generate(request.partition, "stem", problem, t, _shared_bytes(p, t)) for t in ranked]


def _shared_bytes(p: Problem, t: Tiling) -> int:
    return -(-p.k // 16) * 32 * t.columns + t.pixels * 8


def tilings(p: Problem, target: Target) -> list[Tiling]:
    """Those that fit in shared memory, likeliest first."""
    across, columns = even_share(p.out_width, _WIDEST), 32 if p.n <= 32 else 64
    enough = _BLOCKS_TO_FILL_AN_H100 * target.multiprocessors / H100.multiprocessors
    found = {
        Tiling.of(p, min(rows, p.out_height), across, columns, slabs, warps)
        for rows, slabs, warps in itertools.product((1, 2, 4, 8), (1, 2), (4, 8))
    }

    def unlikeliness(t: Tiling) -> tuple[float, ...]:
        usual_slabs = 2 if t.blocks(p) > enough / 4 else 1
        distance = abs(math.log(t.blocks(p) / enough))
        return distance + (0 if t.slabs == usual_slabs else 1), -t.warps, *t

    fitting = (t for t in found if _shared_bytes(p, t) <= shared_budget(target))
    return sorted(fitting, key=unlikeliness)


FAMILY = Family(name="stem", anchors=(ops.Conv,), supports=supports, variants=variants, sized=True)
