"""Runs made-up batches of each bucket, so that no request waits for a program or its CUDA graph."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from onnx2cudnn._generation.runner import Runner
from onnx2cudnn._generation.scheduler import Batch, Limits, Request, Row, slots_for
from onnx2cudnn._ir.dims import coarse_rung_of
from onnx2cudnn._runtime.executable import MOST_EAGER_RUNS
from onnx2cudnn._runtime.ranges import rungs


def warm_up(runner: Runner, limits: Limits, largest: Request) -> None:
    """All are built before any gets its graph, since a growing arena would undo the graphs."""
    dummy = dataclasses.replace(largest, tokens=[0] * largest.final_length)
    batches = [
        Batch([Row(dummy, past, 0, slots_for(limits.running) - 1)] * rows, length)
        for rows, length, past in _corners(limits, largest)
    ]
    runner.compile_for(batches)
    for batch in batches:
        runner.run(batch)
    for batch, _ in itertools.product(batches, range(MOST_EAGER_RUNS + 1)):
        runner.run(batch)


def _corners(limits: Limits, largest: Request) -> Iterator[tuple[int, int, int]]:
    """The least rows, new tokens and past of each bucket.

    Several prompts of one length that all have a past are left out. They would be most of the
    buckets, and are seldom met.
    """

    def starts(low: int, high: int) -> list[int]:
        return [start for start, _ in rungs(low, high)]

    def pasts(longest: int) -> list[int]:
        return [start for start, _ in rungs(1, longest, coarse_rung_of)]

    batches, prompt = starts(1, limits.rows), largest.prompt_length
    for length in starts(1, min(prompt, limits.chunk_tokens)):
        yield from ((rows, length, 0) for rows in batches if rows * length <= limits.chunk_tokens)
        yield from ((1, length, past) for past in pasts(prompt - length) if length > 1)
    yield from itertools.product(batches, [1], pasts(largest.final_length - 2))
