"""Finds, before a program runs, which rows of a KV cache it is going to write in place.

`GroupQueryAttention` writes each sample's new rows where its length says, which is data. So the
host evaluates the few ops that lead from the program's inputs to those positions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from onnx2cudnn._ir.caches import Cache, grows_in_place
from onnx2cudnn._ir.constants import Constant, Weight
from onnx2cudnn._ir.dims import Sizes
from onnx2cudnn._ir.graph import Graph, Value
from onnx2cudnn._ir.ops import Op
from onnx2cudnn._ir.segment import Incoming, Segment
from onnx2cudnn._ir.types import Array, DType, Shape, compute_dtype, widened


class CacheWrite(NamedTuple):
    """In each of the caches `names`, a sample gets the rows from its start up to its end."""

    names: frozenset[str]
    starts: list[int]
    ends: list[int]


@dataclass(frozen=True)
class WriteFinder:
    """Finds the writes of one graph, apart from those that simply append at a cache's end.

    It is a small program of its own, whose values are numbered: operands, constants, and results.
    """

    operands: Mapping[int, Shape]  # by position among the inputs that are not caches
    constants: Sequence[Array]
    steps: Sequence[tuple[Op, Sequence[int], DType]]
    # The caches that are written alike: their names, starts, batch and count of new rows.
    groups: Sequence[tuple[frozenset[str], int, int, int]]

    @staticmethod
    def of(graph: Graph, segment: Segment) -> WriteFinder:
        sources = dict(zip(graph.inputs, segment.sources, strict=True))
        groups: dict[tuple[Value, int, int], set[str]] = defaultdict(set)
        for node in graph.nodes:
            if grows_in_place(node.output) and len(node.inputs) == 3:
                past, new, starts = node.inputs
                if not (axis := cast(Cache, past).cache_type.axis):
                    continue  # a pool of slots, whose writes need no undoing
                count = new.shape[axis]
                groups[starts, past.shape[0], count].add(cast(Incoming, sources[past]).name)
        results = [starts for starts, _, _ in groups]
        nodes = Graph((), results).nodes
        read = dict.fromkeys((*results, *(x for node in nodes for x in node.inputs)))
        stored = {x: x.constant if isinstance(x, Weight) else x for x in read}
        constants = {x: widened(c.array) for x, c in stored.items() if type(c) is Constant}
        fed = (x for x in graph.inputs if not isinstance(x, Cache))
        operands = {position: x for position, x in enumerate(fed) if x in read}
        values = *operands.values(), *constants, *(node.output for node in nodes)
        number = {x: n for n, x in enumerate(values)}
        return WriteFinder(
            {position: x.shape for position, x in operands.items()},
            [*constants.values()],
            [(node.op, [number[x] for x in node.inputs], node.output.dtype) for node in nodes],
            [(frozenset(names), number[x], batch, n) for (x, batch, n), names in groups.items()],
        )

    def writes(self, operands: Sequence[Array], sizes: Sizes | None) -> list[CacheWrite]:
        """Evaluates the positions. A length out of range raises here, before any is written."""
        size_of = sizes.of if sizes else int
        values = [*map(widened, operands), *self.constants]
        for op, inputs, dtype in self.steps:
            result = (op.with_sizes(size_of) if op.sizes else op).evaluate(
                *[values[x] for x in inputs]
            )
            values.append(np.asarray(result, compute_dtype(dtype)))
        found = []
        for names, value, batch, count in self.groups:
            starts, added = values[value].ravel().tolist(), size_of(count)
            starts *= size_of(batch) // len(starts)
            found.append(CacheWrite(names, starts, [start + added for start in starts]))
        return found
