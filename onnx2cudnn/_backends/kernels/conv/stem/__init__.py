"""The first convolution of an image model, whose input has four channels."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.codegen import reasons
from onnx2cudnn._backends.kernels.conv.stem.generator import generate, tilings
from onnx2cudnn._backends.kernels.gemm.problem import (
    Problem,
    could_win,
    flat_problem,
    problem_of,
    problem_of_node,
)
from onnx2cudnn._compile.analysis.magnitudes import is_8_bit
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined

_MOST_TAPS = 128


def _problem_of(request: Request) -> Problem | Declined:
    node = request.partition.nodes[0]
    problem = problem_of_node(node) if is_8_bit(node) else problem_of(request)
    return flat_problem(problem)


def offer(request: Request) -> list[Offer] | Declined:
    if not isinstance(request.partition.nodes[0].op, ops.Conv):
        return Declined("it is not a convolution")
    if isinstance(problem := _problem_of(request), Declined):
        return problem
    if problem.channels != 4:
        return Declined(f"the input has {problem.channels} channels, not 4")
    if problem.k > 4 * _MOST_TAPS:
        return Declined(f"the window has more than {_MOST_TAPS} taps")
    if not tilings(problem, request.target):
        return Declined("no patch of the image fits in shared memory")
    if is_8_bit(request.partition.nodes[0]):
        return [Offer(Standing.UNRIVALLED, reasons.EIGHT_BITS)]
    if request.target.has_wgmma:
        return [Offer(Standing.FAVOURITE, reasons.QUICKER_ON_HOPPER)]
    return [Offer(Standing.RIVAL if could_win(problem, request) else Standing.RESERVE)]


def variants(request: Request) -> list[Kernel]:
    problem = _problem_of(request)
    assert not isinstance(problem, Declined)
    ranked = tilings(problem, request.target)[: -(-request.effort.candidates // 2)]
    return [generate(request.partition, problem, tiling) for tiling in ranked]


FAMILY = Family("stem", "kernel", (ops.Conv,), offer, variants)
