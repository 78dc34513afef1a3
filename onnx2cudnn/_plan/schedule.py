"""The DAG of a program's steps, and the order that they run in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import TypeAlias

import networkx as nx

from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._plan.choice import Step


class End(Enum):
    """The two ends of the DAG. One writes the program's inputs, and the other reads its outputs."""

    INPUTS = "inputs"
    OUTPUTS = "outputs"


Vertex: TypeAlias = Step | End


@dataclass(frozen=True, eq=False)
class Schedule:
    """The steps as a networkx DAG, and in the order that they run.

    An edge runs from the writer of some stored values to a reader, and lists them as `values`.

    The pieces of a join are listed as the value whose buffer they share.
    """

    dag: nx.DiGraph[Vertex]
    steps: Sequence[Step]

    @cached_property
    def position(self) -> dict[Vertex, int]:
        """Each step's place in the order. Inputs arrive at 0, and outputs leave after the last."""
        positions: dict[Vertex, int] = {step: index for index, step in enumerate(self.steps)}
        return positions | {End.INPUTS: 0, End.OUTPUTS: len(self.steps)}

    def last_reads(self, writer: Vertex) -> dict[Value, int]:
        """The position of the last reader of each value that `writer` stores and any reads."""
        last: dict[Value, int] = {}
        for reader, edge in self.dag.succ[writer].items():
            for value in edge["values"]:
                last[value] = max(last.get(value, 0), self.position[reader])
        return last


def schedule(inputs: Sequence[Value], steps: Sequence[Step], outputs: Sequence[Value]) -> Schedule:
    """Sorts the steps topologically.

    Of the steps that are ready, the one that comes first in `steps` runs first.

    They come depth first, and finishing one branch before the next keeps few values alive.
    """
    writers: dict[Value, Vertex] = dict.fromkeys(inputs, End.INPUTS)
    writers |= {y: step for step in steps for y in step.partition.outputs}
    reads: dict[Vertex, Sequence[Value]] = {End.INPUTS: ()}
    reads |= {step: step.partition.inputs for step in steps}
    reads[End.OUTPUTS] = outputs

    edges: dict[tuple[Vertex, Vertex], list[Value]] = {}
    for reader, values in reads.items():
        for part in (part for x in values for part in x.parts if not isinstance(part, Weight)):
            edges.setdefault((writers[part], reader), []).append(part.buffer)
    dag: nx.DiGraph[Vertex] = nx.DiGraph()
    dag.add_nodes_from(reads)
    dag.add_edges_from((*ends, {"values": values}) for ends, values in edges.items())

    priority = {vertex: index for index, vertex in enumerate(reads)}
    order = nx.lexicographical_topological_sort(dag, key=priority.__getitem__)
    return Schedule(dag, [vertex for vertex in order if isinstance(vertex, Step)])
