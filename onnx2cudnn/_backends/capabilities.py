"""Answers the compiler's questions from the families of one GPU, and the limits that each has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from onnx2cudnn._backends.effort import GENERIC
from onnx2cudnn._backends.family import Matcher, Request
from onnx2cudnn._backends.kernels import pointwise
from onnx2cudnn._backends.kernels.attention import append, key_spans, mma, wgmma_long
from onnx2cudnn._backends.kernels.codegen.mma import why_not_on_mma
from onnx2cudnn._backends.kernels.conv import depthwise, grouped, stem
from onnx2cudnn._backends.kernels.gemm import eight_bit, matvec, wgmma
from onnx2cudnn._backends.kernels.gemm.matvec.matching import MOST_PACKED_ROWS
from onnx2cudnn._backends.kernels.gemm.problem import has_narrow_groups
from onnx2cudnn._backends.ranking import table_for
from onnx2cudnn._compile.analysis.precision import narrow_dtype
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Fusion, Match, PartitionGraph
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, Weight
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.dims import Dim
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.layout import Layout, channels_last
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import FLOAT32, NARROW_FLOATS, DType, Shape

_FEWEST_PACKED = 1024  # tokens, below which all of a product's tiles run at once anyway
# A KV cache's appends, packed and gathered weights, and gathers.
_BEYOND_CUDNN = append.FAMILY, matvec.FAMILY, pointwise.FAMILY


class RankedBackends:
    """The `Capabilities` that the passes are given, and the partitioner's `fusions`."""

    stem_channels = stem.CHANNELS
    longest_grouped_filter = 31  # cuDNN's limit
    most_matvec_rows = MOST_PACKED_ROWS
    zeroes_spoilt_rows = False

    def __init__(self, target: Target, options: Options) -> None:
        self._target, self._families = target, table_for(target.architecture)
        self._options = options
        self._on_cudnn, self._exact = options.prefer == "cudnn", options.precision == "fp32"
        self.fusions = [*self._fusions()]

    def _fusions(self) -> Iterator[Fusion]:
        for family in sorted(self._families, key=lambda family: family.turn):
            if not (family.group and family.match):
                continue
            # A proposal is dropped later, unless cuDNN takes it where that is preferred.
            is_proposal = family.only_proposes or not family.sized
            if is_proposal or family in _BEYOND_CUDNN or not self._on_cudnn:
                yield Fusion(family.group, partial(self._matches, family.match), is_proposal)

    def _matches(self, match: Matcher, graph: PartitionGraph) -> Iterable[Match]:
        return match(graph, self._options, self._target)

    def has_stem_kernel(self, window: ops.Window) -> bool:
        # cuDNN has such kernels too, but unfolding the image is as quick, or quicker.
        return sum(size > 1 for size in window.size) == 2 and not self._on_cudnn

    def why_no_attention(
        self, dtype: DType, queries: int, widths: Sequence[int]
    ) -> Declined | None:
        # In float32 the decode kernel uses no tensor cores, and is exact.
        is_exact = queries == 1 and dtype == FLOAT32 and not self._on_cudnn
        in_tf32 = not (dtype in NARROW_FLOATS or is_exact)
        if in_tf32 and (dtype != FLOAT32 or self._exact):
            return Declined("that exists only in TF32 and 16 bits; use precision 'tf32' or 'fp16'")
        if in_tf32 and self._on_cudnn:
            return Declined("that exists on cuDNN only in 16 bits; use precision 'fp16' or 'bf16'")
        if not is_exact and (declined := why_not_on_mma(dtype, self._target)):
            return declined
        return mma.why_not_these_heads(widths, in_tf32)

    def why_not_8_bit(
        self, op: ops.Op, x: DType, w: DType, weights: Shape, has_zero_point: bool
    ) -> Declined | None:
        declined = eight_bit.why_not_these_codes(x, w, has_zero_point, self._exact)
        if declined := declined or why_not_on_mma(x, self._target):
            return declined
        return (
            None if stem.takes_codes(op, w, weights) else eight_bit.why_not_this_shape(op, weights)
        )

    def reads_true_sizes(self, node: Node) -> bool:
        if isinstance(node.op, ops.Attention):
            return not (self._on_cudnn and node.op.suits_cudnn)
        if self._on_cudnn:
            return False
        return not depthwise.why_not_this_shape(node) or self._suits_a_sized_gemm(node)

    def _suits_a_sized_gemm(self, node: Node) -> bool:
        """Whether a quick kernel takes a convolution, however it comes to be stored."""
        if wgmma.FAMILY not in self._families or not isinstance(node.inputs[1], Constant):
            return False
        stored = {node.output.dtype}
        if node.output.dtype == FLOAT32 and (narrow := narrow_dtype(self._options)):
            stored.add(narrow)

        def is_taken(request: Request) -> bool:
            if grouped.supports(request) is None or stem.supports(request) is None:
                return True
            return wgmma.supports(request) is None and not has_narrow_groups(request.partition)

        setting = self._target, self._options, GENERIC
        return all(is_taken(Request(_bare(node, dtype), *setting)) for dtype in stored)

    def takes_raw_mask(self, keys: int, varies_by_query: bool) -> bool:
        # Without wgmma, cuDNN is a close rival wherever the mask is small enough to store.
        is_large = varies_by_query and key_spans.repays_the_search(keys)
        return not self._on_cudnn and (is_large or wgmma_long.FAMILY in self._families)

    def needs_structure(self, keys: int) -> bool:
        return self._on_cudnn and key_spans.repays_the_search(keys)

    def packs(self, tokens: int) -> bool:
        stops_early = wgmma.FAMILY in self._families and not self._on_cudnn
        return stops_early and tokens >= _FEWEST_PACKED

    def skips_hidden_keys(self, op: ops.Attention, keys: int) -> bool:
        return not (self._on_cudnn and op.suits_cudnn) and key_spans.repays_the_search(keys)


def _bare(node: Node, dtype: DType) -> Partition:
    """A convolution with symbolic sizes and no epilogue, as the layout pass would store it."""
    (old, w), order = node.inputs, channels_last(node.output.rank)
    assert isinstance(w, Constant)
    x, weight = Value(old.type), Weight(w, Layout.dense(dtype, w.shape, order))
    new = Node(node.op, [x, weight])
    for each in (x, new.output):
        each.layout = Layout.dense(dtype, each.shape, order)
    scope = next(size.scope for size in x.shape if isinstance(size, Dim))
    return Partition((new,), new.outputs, "", scope.hints.bucket)
