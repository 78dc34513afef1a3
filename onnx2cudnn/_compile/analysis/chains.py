"""Walks from a value along a graph's edges, for the passes that match a chain of ops.

The caller gives the step: which value, if any, comes after each one. A rule that runs for every
node also gives a `limit` on the number of steps, which keeps compiling linear in the graph's size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Graph, Node, Value


def chain(
    start: Value, step: Callable[[Value], Value | None], limit: float = math.inf
) -> list[Value]:
    """`start`, `step(start)` and so on, up to the value for which `step` gives None."""
    values = [start]
    while len(values) <= limit and (following := step(values[-1])):
        values.append(following)
    return values


def chains(
    start: Value, step: Callable[[Value], Sequence[Value]], limit: int
) -> Iterator[list[Value]]:
    """For a `step` that may branch: a chain to each value that it reaches, depth first.

    A value is visited again only by a shorter chain, which may then reach further.
    """
    pending = [[start]]
    shortest: dict[Value, int] = {}
    while pending:
        values = pending.pop()
        if len(values) < shortest.get(end := values[-1], math.inf):
            shortest[end] = len(values)
            yield values
            if len(values) <= limit:
                pending += [[*values, x] for x in reversed(step(end))]


def reachable(start: Value, step: Callable[[Value], Sequence[Value]], limit: int) -> list[Value]:
    """The last value of each of those `chains`. The first is `start`."""
    return [values[-1] for values in chains(start, step, limit)]


def pointwise_operands(y: Value) -> list[Value]:
    """A step back through a pointwise op, to the operands that it does not broadcast."""
    if not (y.node and isinstance(y.op, ops.Elementwise)):
        return []
    return [x for x in y.node.inputs if x.shape == y.shape]


def sole_reader(graph: Graph, x: Value) -> Node | None:
    """The only node that reads `x`, unless `x` is also an output of the graph."""
    readers = graph.readers.get(x, ())
    return readers[0] if len(readers) == 1 and x not in graph.outputs else None
