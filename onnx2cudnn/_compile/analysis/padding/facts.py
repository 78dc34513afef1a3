"""What the padding analysis knows of each value."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from onnx2cudnn._compile.analysis.independence.evaluation import Formula
from onnx2cudnn._ir.types import Array

# A score this far below another has no weight. Fusing attention takes that for granted too.
HIDING = -1e4


class Fill(NamedTuple):
    """What a tensor holds wherever one of its axes is past the true length."""

    number: float
    zeroed: frozenset[str] = frozenset()  # the inputs that must be padded with zeros for that
    is_exact: bool = True  # or else it is a mask's `number` plus some moderate bias


class Padded(NamedTuple):
    """At its true positions, the value is what it would be with no padding."""

    fills: Mapping[int, Fill] = MappingProxyType({})  # by axis, where they are known
    is_position: bool = False  # each element is its own index along the padded axis
    may_be_nan: bool = False  # or huge, in the padding, though it is moderate elsewhere
    is_zero: bool = False  # as the one row's number is


class Precondition(NamedTuple):
    """A test of a mask or an index, which the host computes from a request, and of its length."""

    formula: Formula
    test: Callable[[Array, int], bool]


class PaddingShows(Exception):
    """No rule shows that the padding stays out of a result."""
