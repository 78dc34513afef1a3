"""One table for each architecture, of the families that run on it and how likely each is to win."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from importlib import import_module
from typing import Any

from onnx2cudnn._backends import cublas, cudnn
from onnx2cudnn._backends.family import Family, Request
from onnx2cudnn._backends.kernels import pointwise
from onnx2cudnn._backends.kernels.attention.heads import mask_varies_by_query
from onnx2cudnn._backends.kernels.gemm import problem as gemm
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.products import PRODUCTS, is_8_bit, is_depthwise
from onnx2cudnn._ir.types import FLOAT32, FLOATS
from onnx2cudnn._program.kernel import Kernel


class Priority(IntEnum):
    """How likely a candidate is to be the quickest, best first."""

    ALWAYS = auto()  # a generated kernel that no library comes near, so none is timed
    LIKELY = auto()  # a generated kernel that nearly always wins
    BUILT_IN = auto()  # a library call that takes the whole epilogue, and compiles nothing
    COMPILED = auto()  # a plan that cuDNN takes about a second to compile
    SPLIT = auto()  # a library call, and a generated kernel for the rest of the epilogue
    RIVAL = auto()  # a generated kernel that wins often enough to be timed
    FALLBACK = auto()  # tried only when no other can be built
    NEVER = auto()


ALWAYS, LIKELY, BUILT_IN, COMPILED, SPLIT, RIVAL, FALLBACK, NEVER = Priority


@dataclass(frozen=True)
class Row:
    """A family has the priority of the first of its rows that applies.

    Attributes:
        reason: For the report: why it goes ahead of cuDNN or, with `NEVER`, why it is left out.
        when: It applies only to such requests.
        beside: It applies only where the family of this name, from an earlier row, is a candidate.
        share: How many of the effort's candidates it may time, if not all.
    """

    family: Family
    priority: Priority
    reason: str = ""
    when: Callable[[Request], object] | None = None
    beside: str | None = None
    share: Callable[[Request], int] | None = None

    def variants(self, request: Request) -> Sequence[Kernel]:
        assert self.family.variants
        if self.share:
            effort = dataclasses.replace(request.effort, candidates=self.share(request))
            request = dataclasses.replace(request, effort=effort)
        return self.family.variants(request)


def _kernel(package: str, priority: Priority, reason: str = "", **conditions: Any) -> Row:
    """A row for the `FAMILY` of a package in `kernels`."""
    family = import_module(f"{__package__}.kernels.{package}").FAMILY
    return Row(family, priority, reason, **conditions)


def _prefers_cudnn(request: Request) -> bool:
    return request.options.prefer == "cudnn"


def _is_8_bit(request: Request) -> bool:
    return is_8_bit(request.partition.nodes[0])


def _has_prologue(request: Request) -> bool:
    return bool(request.partition.prologue)


def _has_small_prologue(request: Request) -> bool:
    """Unless its tiles fill the GPU, a pass of its own and a library's product are quicker."""
    rows = _has_prologue(request) and gemm.typical_problem(request.partition).m
    return 0 < rows < 128 * request.target.multiprocessors


def _is_untuned_8_bit(request: Request) -> bool:
    return _is_8_bit(request) and not request.effort.tunes


def _is_packed(request: Request) -> bool:
    return request.partition.is_packed


def _is_product_for_a_library(request: Request) -> bool:
    node = request.partition.anchor
    if not (node and isinstance(node.op, PRODUCTS)):
        return False
    return node.output.dtype in FLOATS or is_8_bit(node)


def _is_small_matmul(request: Request) -> bool:
    """There a compiled engine starts sooner than cuBLASLt's, often enough to be timed beside it."""
    node = request.partition.nodes[0]
    if not isinstance(node.op, ops.MatMul) or is_8_bit(node):
        return False
    is_small = node.output.size * node.inputs[0].shape[-1] <= 1 << 29
    return is_small and cublas.takes_whole_epilogue(request)


def _is_depthwise_volume(request: Request) -> bool:
    node = request.partition.anchor
    return node is not None and is_depthwise(node) and node.output.rank == 5


def _has_narrow_groups(request: Request) -> bool:
    return gemm.has_narrow_groups(request.partition)


def _underuses_wgmma(request: Request) -> bool:
    """TF32 is no quicker there than in a library."""
    stored = request.partition.nodes[0].inputs[0].layout.dtype
    return stored == FLOAT32 or _has_narrow_groups(request)


def _has_mask_for_each_query(request: Request) -> bool:
    return mask_varies_by_query(request.partition.anchors[-1])


def _has_many_queries(request: Request) -> bool:
    """Fewer leave much of wgmma's tiles empty."""
    return request.partition.most(request.partition.anchors[-1].output.shape[2]) >= 256


def _half(request: Request) -> int:
    return -(-request.effort.candidates // 2)


def _third_if_tiny(request: Request) -> int:
    """Below this many multiply-adds, wgmma's pipeline may not repay the time to set it up."""
    problem = gemm.typical_problem(request.partition)
    return request.effort.candidates // 3 if problem.m * problem.n * problem.k <= 1 << 25 else 0


def _most_of_the_rest(request: Request) -> int:
    return -(-(request.effort.candidates - _third_if_tiny(request)) * 2 // 3)


_AT_MEMORY_SPEED = (
    "a generated kernel also runs at memory speed, "
    "and cuDNN would take about a second to compile it"
)
_QUICKER = "on Hopper a generated kernel is nearly always quicker"
_EIGHT_BITS = "8-bit products run on generated kernels unless cuDNN is preferred"
_SKIPS_PADDING = "its tokens are packed, and a generated kernel leaves out the padding"
_DEPTHWISE = "cuDNN's depthwise engines take about three times as long as memory needs"
_DEPTHWISE_VOLUME = "cuDNN has no quick depthwise engine over three axes"
_FEW_CHANNELS = "its groups have few channels, and a generated kernel takes several at once"
_ONE_QUERY = (
    "one query leaves tensor cores idle, and a generated kernel spreads its keys over the GPU"
)
_SAVES_A_PASS = "a generated kernel computes its input as it loads it"
_SMALL_PROLOGUE = "it is too small to gain by computing its input as it loads it"
_FOR_STEM = "the stem kernel suits an image of four channels better"
_FOR_WGMMA = "the wgmma kernel is likelier to be the quickest"
_FOR_SHORT = "the keys are few enough for a row of scores to fit in registers"

POINTWISE = _kernel("pointwise", ALWAYS, _AT_MEMORY_SPEED)

# Among candidates of equal priority, the earlier family goes first.
_LIBRARIES = (
    Row(cudnn.FUSED, BUILT_IN, when=cudnn.is_precompiled),
    Row(cudnn.FUSED, COMPILED),
    Row(cudnn.SPLIT, SPLIT, when=cudnn.may_gain_by_splitting),
    Row(cudnn.SPLIT, FALLBACK),
    Row(cublas.FAMILY, BUILT_IN, cublas.REASON, when=cublas.takes_whole_epilogue),
    Row(cublas.FAMILY, SPLIT),
)
_ANY_GPU = (
    _kernel("conv.depthwise", FALLBACK, when=_prefers_cudnn),
    _kernel("conv.depthwise", ALWAYS, _DEPTHWISE),
    _kernel("attention.append", ALWAYS),
    _kernel("rows", ALWAYS, _AT_MEMORY_SPEED),
    _kernel("standalone", ALWAYS, _AT_MEMORY_SPEED),
)
# Plain loops are the last resort of a product that no library takes.
_LAST = (
    _kernel("pointwise", LIKELY, _DEPTHWISE_VOLUME, when=_is_depthwise_volume),
    _kernel("pointwise", FALLBACK, when=_is_product_for_a_library),
    POINTWISE,
    Row(pointwise.SIBLINGS, ALWAYS),
)
_ON_MMA = (
    _kernel("gemm.mma", NEVER, _FOR_STEM, beside="stem"),
    _kernel("gemm.mma", NEVER, _SMALL_PROLOGUE, when=_has_small_prologue),
    _kernel("gemm.mma", LIKELY, _SAVES_A_PASS, when=_has_prologue),
    _kernel("gemm.mma", LIKELY, _EIGHT_BITS, when=_is_untuned_8_bit),
    _kernel("gemm.mma", RIVAL),
    _kernel("gemm.matvec", ALWAYS, share=_half),
    _kernel("attention.mma", RIVAL),
    _kernel("attention.key_spans", ALWAYS),
    _kernel("lstm", RIVAL, share=_half),
)

# Also Turing, Ada and Blackwell, which have `mma.sync` and no wgmma.
AMPERE = (
    Row(cudnn.FUSED, RIVAL, when=_is_small_matmul),
    *_LIBRARIES,
    *_ANY_GPU,
    _kernel("conv.stem", ALWAYS, _EIGHT_BITS, when=_is_8_bit, share=_half),
    _kernel("conv.stem", RIVAL, share=_half),
    _kernel("conv.grouped", LIKELY, _FEW_CHANNELS),
    _kernel("attention.decode", LIKELY, _ONE_QUERY),
    *_ON_MMA,
    *_LAST,
)

HOPPER = (
    *_LIBRARIES,
    *_ANY_GPU,
    _kernel("conv.stem", ALWAYS, _EIGHT_BITS, when=_is_8_bit, share=_half),
    _kernel("conv.stem", LIKELY, _QUICKER, share=_half),
    _kernel("gemm.wgmma", ALWAYS, _EIGHT_BITS, when=_is_8_bit),
    _kernel("gemm.wgmma", ALWAYS, _SKIPS_PADDING, when=_is_packed, share=_most_of_the_rest),
    _kernel("gemm.wgmma", RIVAL, when=_underuses_wgmma, share=_most_of_the_rest),
    _kernel("gemm.wgmma", LIKELY, _QUICKER, share=_most_of_the_rest),
    _kernel("conv.grouped", LIKELY, _FEW_CHANNELS, when=_has_narrow_groups),
    _kernel("conv.grouped", FALLBACK, beside="gemm_wgmma"),
    _kernel("conv.grouped", RIVAL),
    _kernel("gemm.mlp", ALWAYS),
    _kernel("gemm.mma", RIVAL, beside="gemm_wgmma", when=_third_if_tiny, share=_third_if_tiny),
    _kernel("gemm.mma", NEVER, _FOR_WGMMA, beside="gemm_wgmma"),
    _kernel("attention.decode", LIKELY, _ONE_QUERY),
    _kernel("attention.wgmma_short", LIKELY, _QUICKER),
    _kernel("attention.wgmma_long", RIVAL, beside="short_attention", when=_has_mask_for_each_query),
    _kernel("attention.wgmma_long", NEVER, _FOR_SHORT, beside="short_attention"),
    _kernel("attention.wgmma_long", LIKELY, _QUICKER),
    _kernel("attention.mma", FALLBACK, beside="short_attention"),
    _kernel("attention.mma", FALLBACK, beside="long_attention", when=_has_many_queries),
    *_ON_MMA,
    *_LAST,
)


@functools.cache
def table_for(architecture: int) -> dict[Family, list[Row]]:
    """Each family's rows, with the families in their order."""
    rows = HOPPER if architecture == 90 else AMPERE
    table: dict[Family, list[Row]] = {}
    for row in rows:
        table.setdefault(row.family, []).append(row)
    return table
