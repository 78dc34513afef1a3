"""8-bit, 16-bit and TF32 convolutions and GEMMs on Hopper's wgmma and TMA, with any epilogue."""

from __future__ import annotations

from collections.abc import Iterator

from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels.gemm.gating import gate_of
from onnx2cudnn._backends.kernels.gemm.wgmma.generator import generate, work_of
from onnx2cudnn._backends.kernels.gemm.wgmma.tiling import Tiling, Work, estimate, tilings
from onnx2cudnn._compile.partition.quotient import Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.products import PRODUCTS, is_8_bit
from onnx2cudnn._program.kernel import Kernel

_DOUBT = 1.25  # how far the estimate may be off between the two ways to load inputs
_CLOSE = 1.06  # to the best estimate of one way, beyond which timing gains a network 1 or 2%


def match(graph: PartitionGraph, options: Options, target: Target) -> Iterator[Match]:
    """A gated pair of products with weights, which one main loop can accumulate side by side."""
    for partition in graph.partitions:
        product = partition.nodes[0]
        if not partition.group and (gate := gate_of(graph, partition)):
            products = gate.nodes[0], product
            if all(isinstance(x.inputs[1], Weight) and not is_8_bit(x) for x in products):
                order = *products, *gate.epilogue, *partition.epilogue
                yield Match([gate, partition], order=order)


def supports(request: Request) -> Declined | None:
    if isinstance(work := work_of(request), Declined):
        return work
    if not tilings(work):
        return Declined("no tile both suits its sizes and fits in shared memory")
    return None


def variants(request: Request) -> list[Kernel]:
    work = work_of(request)
    assert not isinstance(work, Declined)
    chosen = _worth_timing(work, request.effort.candidates, request.effort.is_tight)
    return [generate(request.partition, work, tiling) for tiling in chosen]


def _worth_timing(work: Work, count: int, is_tight: bool) -> list[Tiling]:
    """Up to `count` of each way to load inputs: as windows, or as patches."""
    ranked = tilings(work)
    windows, patches = ([t for t in ranked if t.patch == kind][:count] for kind in (False, True))
    if count == 1 or not (patches or is_tight):
        return ranked[:count]

    def near(among: list[Tiling], best: Tiling, factor: float) -> list[Tiling]:
        return [t for t in among if estimate(work, t) < factor * estimate(work, best)]

    if is_tight:
        close = [t for way in (windows, patches) if way for t in near(way, way[0], _CLOSE)]
        chosen = near(close, ranked[0], _DOUBT)
    else:
        chosen = windows[:1] + near(windows + patches, ranked[0], _DOUBT)
    return [tiling for tiling in ranked if tiling in chosen]


FAMILY = Family(
    name="gemm_wgmma",
    anchors=PRODUCTS,
    group="gated_matmul",
    match=match,
    supports=supports,
    variants=variants,
    sized=True,
    only_proposes=True,
)
