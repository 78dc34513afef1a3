"""Searches for a few nodes that, kept in float32, bring a model within tolerance."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.products import tensor_core_operands
from onnx2cudnn._ir.types import FLOAT16, FLOAT32, LARGEST_FLOAT16, NARROW_FLOATS
from onnx2cudnn._plan.program import Program
from onnx2cudnn._verify.shadow import Reading

# Each trial builds and runs the model, so there is a limit to those spent on shortening a set.
_MOST_PRUNING_TRIALS = 24


def suspects(readings: Sequence[Reading], names: Collection[str]) -> list[str]:
    """The nodes, of `names`, that make some value narrow. The likeliest to matter come first.

    Those are the ones whose value is out of range, and then those around which the error grew most.
    Rounding is alike everywhere, and does harm where a later step magnifies it.
    """
    blame: dict[Value, float] = defaultdict(float)
    for reading in readings:
        y = reading.value
        if y.layout.dtype == FLOAT16 and reading.peak > LARGEST_FLOAT16:
            blame[y] = math.inf
        elif reading.inherited < reading.error < math.inf:
            for x in (y, *(part for read in reading.step.partition.inputs for part in read.parts)):
                blame[x] += math.sqrt(reading.error**2 - reading.inherited**2)

    readers = _tensor_core_readers({reading.program for reading in readings})
    ranked: dict[str, None] = {}
    for reading in sorted(readings, key=lambda r: -blame[r.value]):
        y, anchor = reading.value, reading.step.partition.anchor
        assert y.node
        narrowing = [anchor] if anchor and tensor_core_operands(anchor) else [y.node]
        for node in (*narrowing, *readers[y]):
            if _is_narrowed(node.output) or _is_narrowed(y):
                ranked.update(dict.fromkeys(_handles(node, names)))
    return list(ranked)


def _is_narrowed(y: Value) -> bool:
    return y.dtype == FLOAT32 and y.layout.dtype in NARROW_FLOATS


def _tensor_core_readers(programs: Collection[Program]) -> dict[Value, list[Node]]:
    """These round their operands, however the operands are stored."""
    readers = defaultdict(list)
    for step in (step for program in programs for step in program.steps):
        if anchor := step.partition.anchor:
            for x in (part for read in tensor_core_operands(anchor) for part in read.parts):
                readers[x].append(anchor)
    return readers


def _handles(node: Node, names: Collection[str]) -> list[str]:
    """Any one origin keeps a node wide. Attention falls apart when kept, and so needs all."""
    origins = [name for name in node.origins if name in names]
    return origins if isinstance(node.op, ops.Attention) else origins[:1]


def shortest_remedy(
    ranked: Sequence[str], passes: Callable[[frozenset[str]], bool]
) -> list[str] | None:
    """Names that `passes` has accepted together: a prefix of `ranked`, less what is not needed."""
    accepts = functools.cache(passes)
    for length in _doubling(len(ranked)):
        if accepts(frozenset(kept := list(ranked[:length]))):
            break
    else:
        return None
    # Tries to drop halves, then quarters and so on, starting with the least likely.
    limit, width = accepts.cache_info().misses + _MOST_PRUNING_TRIALS, len(kept)
    while width > 1:
        width = (min(width, len(kept)) + 1) // 2
        for start in reversed(range(0, len(kept), width)):
            rest = kept[:start] + kept[start + width :]
            if rest and accepts.cache_info().misses < limit and accepts(frozenset(rest)):
                kept = rest
    return kept


def _doubling(most: int) -> Iterator[int]:
    length = 0
    while length < most:
        yield (length := min(2 * length or 1, most))
