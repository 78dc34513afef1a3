"""Finds, before a program runs, which rows of a KV cache it is going to write in place.

`GroupQueryAttention` writes each sample's new rows where its length says, which is data. So the
host evaluates the few ops that lead from the program's inputs to those positions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from onnx2cudnn._importer.tracing.segment import Incoming, Segment
from onnx2cudnn._ir.caches import Cache, grows_in_place
from onnx2cudnn._ir.constants import Constant, Weight
from onnx2cudnn._ir.dims import Sizes
from onnx2cudnn._ir.graph import Graph, Value
from onnx2cudnn._ir.types import Array, compute_dtype, widened


class CacheWrite(NamedTuple):
    """In each of the caches `names`, a sample gets the rows from its start up to its end."""

    names: frozenset[str]
    starts: list[int]
    ends: list[int]


class WriteFinder:
    """Finds the writes of one graph, apart from those that simply append at a cache's end.

    `operands` are the inputs that it needs, by position among those that are not caches.
    """

    def __init__(self, graph: Graph, segment: Segment) -> None:
        sources = dict(zip(graph.inputs, segment.sources, strict=True))
        groups: dict[tuple[Value, int, int], set[str]] = defaultdict(set)
        for node in graph.nodes:
            if grows_in_place(node.output) and len(node.inputs) == 3:
                past, new, starts = node.inputs
                if not (axis := cast(Cache, past).cache_type.axis):
                    continue  # a pool of slots, whose writes need no undoing
                count = new.shape[axis]
                groups[starts, past.shape[0], count].add(cast(Incoming, sources[past]).name)
        self._groups = {key: frozenset(names) for key, names in groups.items()}
        self.finds_any = bool(groups)
        results = [starts for starts, _, _ in groups]
        self._nodes = Graph((), results).nodes
        read = {*results, *(x for node in self._nodes for x in node.inputs)}
        stored = {x: x.constant if isinstance(x, Weight) else x for x in read}
        self._constants = {x: widened(c.array) for x, c in stored.items() if type(c) is Constant}
        fed = (x for x in graph.inputs if not isinstance(x, Cache))
        self.operands = {position: x for position, x in enumerate(fed) if x in read}

    def writes(self, operands: Sequence[Array], sizes: Sizes | None) -> list[CacheWrite]:
        """Evaluates the positions. A length out of range raises here, before any is written."""
        size_of = sizes.of if sizes else int
        known = self._constants | dict(
            zip(self.operands.values(), map(widened, operands), strict=True)
        )
        for node in self._nodes:
            op = node.op.with_sizes(size_of) if node.op.sizes else node.op
            result = op.evaluate(*[known[x] for x in node.inputs])
            known[node.output] = np.asarray(result, compute_dtype(node.output.dtype))
        found = []
        for (value, batch, count), names in self._groups.items():
            starts, added = known[value].ravel().tolist(), size_of(count)
            starts *= size_of(batch) // len(starts)
            found.append(CacheWrite(names, starts, [start + added for start in starts]))
        return found
