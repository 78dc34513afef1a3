"""Bounds on what a model may ask for, checked before the time or memory is spent."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2cudnn._ir.dims import Dim
from onnx2cudnn._util.errors import UnsupportedError

MOST_NODES = 200_000  # of ONNX, with every function call expanded
DEEPEST_NESTING = 32
MOST_PRIMITIVES = 500_000  # in one segment
MOST_AXES = 32
# These three count elements.
LARGEST_TENSOR = 1 << 40
LARGEST_CONSTANT = 1 << 31  # computed from other constants
LARGEST_TABLE = 1 << 28  # computed from sizes alone, such as Range's result or Resize's positions


def check_count(count: int, most: int, things: str) -> None:
    if count > most:
        raise UnsupportedError(f"it needs {count:,} {things}, and the limit is {most:,}")


def check_tensor(shape: Sequence[int]) -> None:
    """An empty tensor counts as if its empty axes had one element. No symbolic axis is empty."""
    for size in shape:
        if type(size) is Dim and size < 1:
            size.pinned("a tensor is empty")
    check_count(len(shape), MOST_AXES, "axes in a tensor")
    check_count(math.prod(filter(None, shape)), LARGEST_TENSOR, "elements in a tensor")


def check_constant(*shape: int) -> None:
    check_count(math.prod(shape), LARGEST_CONSTANT, "elements in a constant")


def check_table(*shape: int) -> None:
    check_count(math.prod(filter(None, shape)), LARGEST_TABLE, "elements in a table")


def check_primitives(count: int) -> None:
    check_count(count, MOST_PRIMITIVES, "primitive operations")
