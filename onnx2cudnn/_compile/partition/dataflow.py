"""A graph of primitives as a networkx graph."""

from __future__ import annotations

from collections.abc import Iterator

import networkx as nx

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Graph, Node, Value


class Dataflow:
    """`dag` has a vertex for each node, and an edge to each reader that lists the `values` read.

    `position` numbers the nodes in a topological order, which successors are listed in too.
    """

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.outputs = graph.nodes, frozenset(graph.outputs)
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.dag: nx.DiGraph[Node] = nx.DiGraph()
        self.dag.add_nodes_from(graph.nodes)
        edges: dict[tuple[Node, Node], list[Value]] = {}
        for reader in graph.nodes:
            for x in reader.inputs:
                if x.node:
                    edges.setdefault((x.node, reader), []).append(x)
        self.dag.add_edges_from((*ends, {"values": values}) for ends, values in edges.items())

    def readers(self, y: Value) -> list[Node]:
        """The distinct nodes that read a node's result."""
        assert y.node
        if len(y.node.outputs) == 1:
            return list(self.dag.successors(y.node))
        return [reader for reader, edge in self.dag.succ[y.node].items() if y in edge["values"]]

    def past_views(self, readers: list[Node]) -> Iterator[Node]:
        """A view runs nothing, so its own readers count in its place."""
        pending = list(readers)
        while pending:
            if isinstance((node := pending.pop()).op, ops.View):
                pending += self.dag.successors(node)
            else:
                yield node
