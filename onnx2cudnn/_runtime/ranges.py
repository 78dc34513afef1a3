"""Ranges of input shapes, and the buckets that they touch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

from onnx2cudnn._ir.dims import Interval, Sizes, rung_of
from onnx2cudnn._ir.types import Shape
from onnx2cudnn._program.domain import MOST_BUCKETS, DimRef, Domain
from onnx2cudnn._util.errors import InputError

Ranges = Mapping[str, tuple[Interval, ...]]
Shapes = Mapping[str, Shape]


def greatest(ranges: Ranges) -> dict[str, Shape]:
    return {name: tuple(high for _, high in axes) for name, axes in ranges.items()}


def varies(ranges: Ranges) -> bool:
    return any(low != high for axes in ranges.values() for low, high in axes)


def bucket_corners(template: Domain, ranges: Ranges) -> Iterator[tuple[Shapes, Shapes]]:
    """The greatest and least shapes of each bucket. The largest is first, and sizes the arena."""
    scope = template.scope
    spans = [(size, size) for size in scope.hints.values]
    for (name, axis), symbol in template.symbols.items():
        if symbol not in scope.solved:
            spans[symbol] = ranges[str(name)][axis]
    ladders = [list(rungs(*span)) for span in spans]
    check_bucket_count(math.prod(map(len, ladders)))

    def shapes_at(values: tuple[int, ...]) -> Shapes:
        sizes = Sizes(scope, values)

        def size_of(dim: DimRef) -> int:
            if dim not in template.symbols:
                return template.fixed[dim]
            return sizes.of(scope.resolved(scope.symbols[template.symbols[dim]]))

        return {
            name: tuple(size_of(DimRef(name, axis)) for axis in range(len(axes)))
            for name, axes in ranges.items()
        }

    for bucket in itertools.product(*ladders):
        least, most = zip(*bucket, strict=True)
        yield shapes_at(most), shapes_at(least)


def check_bucket_count(count: int) -> None:
    if count > MOST_BUCKETS:
        raise InputError(
            f"these ranges span {count:,} buckets, and the limit is {MOST_BUCKETS:,}; narrow them"
        )


def rungs(low: int, high: int, rung_of: Callable[[int], Interval] = rung_of) -> Iterator[Interval]:
    """The buckets of one size that `low..high` touches, largest first. 0 is a bucket of its own."""
    while high >= low:
        start = max(rung_of(high)[0], low) if high else 0
        yield start, high
        high = start - 1
