"""What the passes and the partitioner may ask of the backends that will run their result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.types import DType, Shape


class AttentionKernels(Protocol):
    zeroes_spoilt_rows: bool  # whose raw mask holds NaN or +inf, as it does those that it hides

    def why_no_attention(
        self, dtype: DType, queries: int, widths: Sequence[int]
    ) -> Declined | None:
        """Why fused attention cannot take heads of these widths, stored as `dtype`."""

    def takes_raw_mask(self, keys: int, varies_by_query: bool) -> bool:
        """Whether attention with such a mask is left to kernels that need no preparation of it."""

    def needs_structure(self, keys: int) -> bool:
        """Whether attention over so many keys goes to cuDNN with its causality and lengths."""


class Capabilities(AttentionKernels, Protocol):
    """Its answers depend on the GPU and on the options, which a pass therefore need not know."""

    stem_channels: int  # that stem kernels take, though they are fewer bytes than tensor cores load
    longest_grouped_filter: int  # in taps along one axis, for which there are quick kernels
    most_matvec_rows: int  # up to which a product reads packed weights without unpacking them

    def has_stem_kernel(self, window: ops.Window) -> bool:
        """Whether a convolution of `stem_channels` input channels is quick with this window."""

    def why_not_8_bit(
        self, op: ops.Op, x: DType, w: DType, weights: Shape, has_zero_point: bool
    ) -> Declined | None:
        """Why a convolution or matrix product cannot multiply codes of the types `x` and `w`."""

    def reads_true_sizes(self, node: Node) -> bool:
        """Whether a convolution or attention runs on a kernel that takes its sizes at run time.

        Any other runs on a static plan, whose operands must be padded to their bucket.
        """

    def packs(self, tokens: int) -> bool:
        """Whether a batch of so many tokens gains by having its padding moved behind them."""

    def skips_hidden_keys(self, op: ops.Attention, keys: int) -> bool:
        """Whether attention over so many keys gains by knowing the structure of its mask."""
