"""Convolution in groups of few channels, on `mma.sync`, with any epilogue."""

from __future__ import annotations

import itertools
import math

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.codegen.mma import why_not_on_mma
from onnx2cudnn._backends.kernels.conv.patch import Tiling, generate, shared_budget
from onnx2cudnn._backends.kernels.gemm.problem import Problem, problem_of, typical_problem
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.products import is_8_bit
from onnx2cudnn._ir.types import even_share, round_up
from onnx2cudnn._program.kernel import Kernel

_USUAL_COLUMNS, _MOST_COLUMNS = 32, 64
_USUAL_RESULTS = 256  # output pixels of one block
_SLABS = 2  # of 16 pixels, that a warp takes at a time
_LONGEST_FILTER = 640  # in 16-bit words, since its instructions are all written out
_WIDEST_PATCH = 32  # output pixels, since a squarer patch has less halo


def supports(request: Request) -> Declined | None:
    node = request.partition.nodes[0]
    if not isinstance(node.op, ops.Conv) or node.op.groups == 1:
        return Declined("the convolution has no groups")
    if is_8_bit(node):
        return Declined("it multiplies only floats")
    if isinstance(problem := problem_of(request, takes_tf32=True), Declined):
        return problem
    if declined := why_not_on_mma(node.inputs[0].layout.dtype, request.target):
        return declined
    p = typical_problem(request.partition)
    if p.channels % 8 or p.pixel_stride % 8 or node.inputs[0].layout.alignment < 16:
        return Declined("a group's channels are not aligned to 16 bytes")
    if p.n > _MOST_COLUMNS or p.k > _LONGEST_FILTER:
        return Declined("a group has too many outputs, or too long a filter")
    return None if tilings(p, request.target) else Declined("no patch fits in shared memory")


def variants(request: Request) -> list[Kernel]:
    partition, problem = request.partition, problem_of(request, takes_tf32=True)
    assert not isinstance(problem, Declined)
    p = typical_problem(partition)
    ranked = tilings(p, request.target)[: request.effort.candidates]
    return [generate(partition, "grouped", problem, t, _shared_bytes(p, t)) for t in ranked]


def _shared_bytes(p: Problem, t: Tiling) -> int:
    pixel_pitch, filter_pitch = t.columns // p.n * p.channels // 8 | 1, round_up(p.k // 8, 4) + 1
    return 16 * (t.columns * filter_pitch + t.pixels * pixel_pitch)


def tilings(p: Problem, target: Target) -> list[Tiling]:
    """Those that fit in shared memory, likeliest first. `p` counts 16-bit words."""
    found, columns = set(), even_share(p.groups, max(_USUAL_COLUMNS // p.n, 1)) * p.n
    for results, warps in itertools.product((32, 64, 128, 256, 512), (4, 8)):
        across = even_share(p.out_width, _WIDEST_PATCH if p.taps_h > 1 else results)
        down = even_share(p.out_height, results // across)
        found.add(Tiling.of(p, down, across, columns, _SLABS, warps))

    def unlikeliness(t: Tiling) -> tuple[float, ...]:
        idleness = max(math.log(2 * target.multiprocessors / t.blocks(p)), 0)
        return 2 * idleness + abs(math.log(t.down * t.across / _USUAL_RESULTS)), -t.warps, *t

    fitting = (t for t in found if _shared_bytes(p, t) <= shared_budget(target))
    return sorted(fitting, key=unlikeliness)


FAMILY = Family(
    name="grouped", anchors=(ops.Conv,), supports=supports, variants=variants, sized=True
)
