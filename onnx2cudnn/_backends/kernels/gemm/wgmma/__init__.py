"""8-bit, 16-bit and TF32 convolutions and GEMMs on Hopper's wgmma and TMA, with any epilogue."""

from __future__ import annotations

from onnx2cudnn._backends.family import Family, Offer, Request, Standing
from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.codegen import reasons
from onnx2cudnn._backends.kernels.gemm.problem import Problem
from onnx2cudnn._backends.kernels.gemm.wgmma.generator import generate, is_tf32, work_of
from onnx2cudnn._backends.kernels.gemm.wgmma.tiling import Tiling, Work, estimate, tilings
from onnx2cudnn._compile.analysis.magnitudes import PRODUCTS, is_8_bit
from onnx2cudnn._ir.declined import Declined

_TOO_SMALL = 1 << 25  # multiply-adds, below which setting up the pipeline may not pay
_DOUBT = 1.25  # how far the estimate may be off between the two ways to load inputs


def offer(request: Request) -> list[Offer] | Declined:
    if isinstance(work := work_of(request), Declined):
        return work
    node, problem = request.partition.nodes[0], work.problem
    if not tilings(work):
        return Declined("no tile both suits its sizes and fits in shared memory")
    if is_8_bit(node):
        return [Offer(Standing.UNRIVALLED, reasons.EIGHT_BITS)]
    # A narrow group fills little of each step.
    if is_tf32(node) or (problem.groups > 1 and problem.channels < 32):
        return [Offer(Standing.RIVAL)]
    return [Offer(Standing.FAVOURITE, reasons.QUICKER_ON_HOPPER)]


def spare_variants(problem: Problem, request: Request) -> int:
    """How many of the effort's candidates are better spent on a kernel that starts sooner."""
    small = problem.m * problem.n * problem.k <= _TOO_SMALL
    return request.effort.candidates // 3 if small else 0


def variants(request: Request) -> list[Kernel]:
    work = work_of(request)
    assert not isinstance(work, Declined)
    own = request.effort.candidates
    if not is_8_bit(request.partition.nodes[0]):  # the kernel on mma, or a library, takes its share
        own = -(-(own - spare_variants(work.problem, request)) * 2 // 3)
    return [generate(request.partition, work, tiling) for tiling in _worth_timing(work, own)]


def _worth_timing(work: Work, count: int) -> list[Tiling]:
    """Up to `count` of each way to load inputs. One that loads windows is always among them."""
    ranked = tilings(work)
    windows, patches = ([t for t in ranked if t.patch == kind][:count] for kind in (False, True))
    if count == 1 or not patches:
        return ranked[:count]
    limit = _DOUBT * estimate(work, ranked[0])
    chosen = {*windows[:1], *(t for t in (*windows, *patches) if estimate(work, t) < limit)}
    return [tiling for tiling in ranked if tiling in chosen]


FAMILY = Family("gemm_wgmma", "kernel", PRODUCTS, offer, variants, groups=(None, "gated_matmul"))
