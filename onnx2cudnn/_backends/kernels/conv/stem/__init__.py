"""The first convolution of an image model, whose input has four channels."""

from __future__ import annotations

import math

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.conv.stem.generator import generate, tilings
from onnx2cudnn._backends.kernels.gemm.problem import (
    Problem,
    flat_problem,
    problem_of,
    problem_of_shapes,
    with_typical_sizes,
)
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.products import is_8_bit
from onnx2cudnn._ir.types import INT8, DType, Shape

CHANNELS, _MOST_TAPS = 4, 128


def takes_codes(op: ops.Op, dtype: DType, weights: Shape) -> bool:
    """Whether it can run a product in 8 bits, given the type and the shape of its weights."""
    if not isinstance(op, ops.Conv) or op.groups > 1 or op.window.rank > 2 or dtype != INT8:
        return False
    outputs, channels = weights[:2]
    return channels == CHANNELS and outputs % 8 == 0 and math.prod(op.window.extent) <= _MOST_TAPS


def _problem_of(request: Request) -> Problem | Declined:
    node = request.partition.nodes[0]
    problem = problem_of_shapes(request.partition) if is_8_bit(node) else problem_of(request)
    return flat_problem(problem)


def supports(request: Request) -> Declined | None:
    if isinstance(problem := _problem_of(request), Declined):
        return problem
    if problem.channels != CHANNELS:
        return Declined(f"the input has {problem.channels} channels, not {CHANNELS}")
    if problem.k > CHANNELS * _MOST_TAPS:
        return Declined(f"the window has more than {_MOST_TAPS} taps")
    if not tilings(with_typical_sizes(problem, request.partition), request.target):
        return Declined("no patch of the image fits in shared memory")
    return None


def variants(request: Request) -> list[Kernel]:
    problem = _problem_of(request)
    assert not isinstance(problem, Declined)
    typical = with_typical_sizes(problem, request.partition)
    ranked = tilings(typical, request.target)[: request.effort.candidates]
    return [generate(request.partition, problem, tiling) for tiling in ranked]


FAMILY = Family(name="stem", anchors=(ops.Conv,), supports=supports, variants=variants, sized=True)
