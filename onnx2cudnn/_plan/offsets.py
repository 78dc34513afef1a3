"""Gives buffers offsets in one arena, so that those alive together never overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT
from onnx2cudnn._ir.types import round_up

# Planning takes time in proportion to the steps that buffers live for, which this bounds.
_LONG = 256


class Lifetime(NamedTuple):
    """A buffer that is alive from step `first` to step `last`, both included."""

    nbytes: int
    first: int
    last: int


def plan_offsets(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """The offsets, and the arena's size. Where most lives are long, those share no memory."""
    if sum(last - first for _, first, last in buffers) <= _LONG * len(buffers):
        return _largest_first(buffers)
    shared, total = _largest_first([x for x in buffers if x.last - x.first <= _LONG])
    offsets, planned = [], iter(shared)
    for nbytes, first, last in buffers:
        if last - first <= _LONG:
            offsets.append(next(planned))
        else:
            offsets.append(total)
            total += round_up(nbytes, BUFFER_ALIGNMENT)
    return offsets, total


def _largest_first(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Puts each buffer in the lowest gap that holds it."""
    offsets, total = [0] * len(buffers), 0
    # By step: the ranges of the buffers placed so far that are alive, and that begin there.
    alive: dict[int, list[tuple[int, int]]] = {}
    born: dict[int, list[tuple[int, int]]] = {}
    for index in sorted(range(len(buffers)), key=lambda i: -buffers[i].nbytes):
        nbytes, first, last = buffers[index]
        nbytes, start = round_up(nbytes, BUFFER_ALIGNMENT), 0
        later = (taken for step in range(first + 1, last + 1) for taken in born.get(step, ()))
        for low, high in sorted([*alive.get(first, ()), *later]):
            if start + nbytes <= low:
                break
            start = max(start, high)
        offsets[index], total, taken = start, max(total, start + nbytes), (start, start + nbytes)
        born.setdefault(first, []).append(taken)
        for step in range(first, last + 1):
            alive.setdefault(step, []).append(taken)
    return offsets, total
