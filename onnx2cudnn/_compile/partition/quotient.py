"""The DAG of partitions, in which a family finds the groups that it runs as one launch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import networkx as nx

from onnx2cudnn._compile.partition.dataflow import Dataflow
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir.graph import Node, Value


class Match(NamedTuple):
    """Partitions to fuse, with any `views` between them.

    The group's nodes keep the graph's order, unless `order` gives another.
    """

    members: Sequence[Partition]
    views: Sequence[Node] = ()
    order: Sequence[Node] = ()


class Fusion(NamedTuple):
    """A kind of group. Each match is fused, if that is legal, before `match` yields the next.

    A group that `is_optional` is only proposed: each program decides whether to use it.
    """

    kind: str  # as the report shows it
    match: Callable[[PartitionGraph], Iterable[Match]]
    is_optional: bool = False


class PartitionGraph:
    """The quotient of a dataflow graph by its partitions. Fusing keeps it acyclic."""

    def __init__(self, dataflow: Dataflow, partitions: Sequence[Partition]) -> None:
        self.dataflow = dataflow
        self._owner = {node: each for each in partitions for node in each.nodes}
        # A topological order, as tuples so that there is always room between two of them.
        self._order: dict[Partition, tuple[int, ...]] = {
            each: (dataflow.position[each.nodes[-1]],) for each in partitions
        }
        self._fusions = itertools.count(1)
        self._returned = {y.root for y in dataflow.outputs}

    @cached_property
    def dag(self) -> nx.DiGraph[Partition]:
        """An edge runs from the writer of a value to each of its readers."""
        dag: nx.DiGraph[Partition] = nx.DiGraph()
        dag.add_nodes_from(self._order)
        dag.add_edges_from(
            (self._owner[part.node], reader)
            for reader in self._order
            for x in reader.inputs
            for part in x.parts
            if part.node and self._owner[part.node] is not reader
        )
        return dag

    @property
    def partitions(self) -> list[Partition]:
        """Each after those whose results it reads."""
        return sorted(self._order, key=self._order.__getitem__)

    def owner(self, node: Node) -> Partition:
        return self._owner[node]

    def writer(self, x: Value) -> Partition | None:
        """The partition that stores `x`, or what `x` is a view of."""
        return self._owner.get(x.root.node) if x.root.node else None

    def readers(self, y: Value) -> list[Node]:
        """The nodes that read a partition's result, directly or through views."""
        return list(self.dataflow.past_views(self.dataflow.readers(y)))

    def must_be_stored(self, y: Value) -> bool:
        """Whether it is an output of the graph, or a piece of a concatenation."""
        return y in self._returned or y.home is not None

    def is_private(self, node: Node) -> bool:
        """Whether it is a partition by itself, whose result only one node needs."""
        y, is_alone = node.output, self.owner(node).nodes == (node,)
        return is_alone and len(self.readers(y)) == 1 and not self.must_be_stored(y)

    def fuse(self, match: Match, kind: str) -> Partition | None:
        """Makes one partition of the members, unless a path between them leads outside."""
        members = sorted(match.members, key=self._order.__getitem__)
        end = self._order[members[-1]]
        if (overtaken := self._descendants_before(members, end)) is None:
            return None
        inside = {*match.views, *(node for member in members for node in member.nodes)}
        nodes = tuple(match.order or sorted(inside, key=self.dataflow.position.__getitem__))
        outputs = tuple(
            y
            for member in match.members
            for y in member.outputs
            if self.must_be_stored(y) or not inside.issuperset(self.readers(y))
        )
        group = dataclasses.replace(members[-1], nodes=nodes, outputs=outputs, group=kind)

        dag, gone = self.dag, set(members)
        edges = [(x, group) for member in members for x in dag.pred[member] if x not in gone]
        edges += [(group, x) for member in members for x in dag.succ[member] if x not in gone]
        dag.remove_nodes_from(members)
        dag.add_node(group)
        dag.add_edges_from(edges)
        for member in members:
            del self._order[member]
        self._order[group], just_after = end, (*end, -next(self._fusions))
        self._order |= {each: (*just_after, *self._order[each]) for each in overtaken}
        self._owner |= dict.fromkeys(nodes, group)
        return group

    def _descendants_before(
        self, members: Sequence[Partition], end: tuple[int, ...]
    ) -> set[Partition] | None:
        """The others that depend on a member and come before `end`. None if one feeds a member.

        No path back to a member passes `end`, so the search stays as local as the match.
        """
        found: set[Partition] = set()
        pending = list(members)
        while pending:
            for reader in self.dag.succ[writer := pending.pop()]:
                if reader in members:
                    if writer in found:
                        return None
                elif self._order[reader] < end and reader not in found:
                    found.add(reader)
                    pending.append(reader)
        return found
