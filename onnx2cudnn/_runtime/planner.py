"""Gives buffers offsets in one arena, so that those alive together never overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT
from onnx2cudnn._ir.types import (
    round_up,
)


class Lifetime(NamedTuple):
    """A buffer that is alive from step `first` to step `last`, both included."""

    nbytes: int
    first: int
    last: int


def plan_offsets(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """The offsets, and the arena's size. The largest buffers go first, each in the lowest gap."""
    offsets, total = [0] * len(buffers), 0
    taken: dict[int, list[tuple[int, int]]] = {}  # by step: the ranges of the buffers placed so far
    for index in sorted(range(len(buffers)), key=lambda i: -buffers[i].nbytes):
        nbytes, first, last = buffers[index]
        nbytes, start = round_up(nbytes, BUFFER_ALIGNMENT), 0
        steps = [taken.setdefault(step, []) for step in range(first, last + 1)]
        for low, high in sorted(set().union(*steps)):
            if start + nbytes <= low:
                break
            start = max(start, high)
        offsets[index], total = start, max(total, start + nbytes)
        for ranges in steps:
            ranges.append((start, start + nbytes))
    return offsets, total
