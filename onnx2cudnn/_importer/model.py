"""The imported model: a networkx graph of checked ONNX nodes, with no protobuf and no shapes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import networkx as nx
import numpy as np

from onnx2cudnn._importer.dataflow import Boundary, Dataflow
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.interface import Interface, TensorInfo
from onnx2cudnn._ir.need import Need
from onnx2cudnn._ir.types import TensorType

# What a name in a model can stand for: a tensor, a sequence, or an empty optional.
Item: TypeAlias = Value | list[Value] | None
# The type of an item. That of a sequence is the types of its elements.
ItemType: TypeAlias = TensorType | tuple[TensorType, ...] | None
# ONNX's own definition of an op, for the types of its inputs.
Definition: TypeAlias = Callable[[tuple[ItemType, ...]], "Block"]

_LOOPING = frozenset({"Loop", "Scan", "SequenceMap"})
_RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)


def type_of(item: Any) -> ItemType:
    """The type of a tensor, sequence or empty optional, whether it is traced or holds data."""
    if isinstance(item, list):
        return tuple(TensorType(x.dtype, x.shape) for x in item)
    return None if item is None else TensorType(item.dtype, item.shape)


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """One node of the model, with the function that lowers it to primitives.

    An absent input or an unused output has the empty name.
    """

    name: str  # unique in the model
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    lower: Callable[[Any, OnnxNode, list[Item]], Sequence[Item]]
    definition: Definition | None = None  # for an op that is lowered by inlining that function
    shared_name: str | None = None  # its name in the file, where another node took that first
    blocks: tuple[Block, ...] = field(init=False)  # its subgraphs, or a function's body
    reads: tuple[str, ...] = field(init=False)  # its inputs and their captures, each once

    def __post_init__(self) -> None:
        blocks = tuple([x for x in self.attributes.values() if isinstance(x, Block)])
        captured = [name for block in blocks for name in block.captures]
        reads = tuple(dict.fromkeys((*filter(None, self.inputs), *captured)))
        object.__setattr__(self, "blocks", blocks)
        object.__setattr__(self, "reads", self.inputs if reads == self.inputs else reads)

    @cached_property
    def meaning(self) -> Hashable:
        """A key that is equal for nodes which compute the same from the same inputs."""
        text = repr(self.attributes)  # tells -0.0 from 0.0
        return id(self.lower), text, *self.attributes.values(), *map(bool, self.outputs)

    @property
    def is_host_driven(self) -> bool:
        """Whether the host may have to drive this node, as it holds a loop or a random op.

        An inlined block starts over after each host read, and so would draw its numbers again.
        """
        inner = (node for block in self.blocks for node in block.nodes)
        return self.op_type in _LOOPING or any(
            node.is_host_driven or node.is_random for node in inner
        )

    @property
    def may_be_traced(self) -> bool:
        """A `Loop` is tried, since one whose trips are independent becomes a batch."""
        return not self.is_host_driven or self.op_type == "Loop"

    @property
    def is_random(self) -> bool:
        return self.op_type in _RANDOM or (self.op_type == "Dropout" and len(self.inputs) > 2)

    @cached_property
    def generator(self) -> np.random.Generator:
        """Gives a random op its key for each run. A seed fixes the series of keys."""
        seed = self.attributes.get("seed")
        return np.random.default_rng(None if seed is None else int(np.float64(seed).view("u8")))

    def __str__(self) -> str:
        return f"node '{self.name}' ({self.op_type})"


@dataclass(frozen=True, eq=False)
class Block:
    """One ONNX graph: the main one, a branch, or the body of a loop or function.

    `nodes` is a topological order of `graph`. A node's *position* is its index there.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[OnnxNode, ...]
    constants: Mapping[str, Constant]  # initializers, and the results of Constant nodes
    declared_outputs: tuple[TensorInfo, ...] = ()
    declared_inputs: tuple[TensorInfo, ...] = ()
    needs: dict[str, Need] = field(default_factory=dict)  # by tensor; see `mark_needs`
    # The tensors that may lie in a state's KV cache, and the input that each feeds.
    caches: Mapping[str, str] = field(default_factory=dict)
    # The tensor that each Constant node gives, by the node's name. They are not among `nodes`.
    constant_nodes: Mapping[str, str] = field(default_factory=dict)
    is_main: bool = False
    pruned_from: Block | None = None
    # Numbers the places at which a lowering reads data, alike in every trace. See `Tracer`.
    ordinals: dict[tuple[int, ...], int] = field(default_factory=dict)

    @cached_property
    def graph(self) -> Dataflow:
        """The nodes and their tensors, with what subgraphs capture. Constants have no edges.

        It is built when first needed. A model may have thousands of bodies that are only inlined.
        """
        graph, inputs, constants = Dataflow(), set(self.inputs), self.constants
        graph.producers = producers = {y: node for node in self.nodes for y in node.outputs if y}

        def edges_to(reader: object, names: Iterable[str]) -> Iterator[Any]:
            grouped: dict[OnnxNode | None, list[str]] = {}
            for name in names:
                if name in inputs or name not in constants:
                    grouped.setdefault(producers.get(name), []).append(name)
            for node, group in grouped.items():
                tensors = tuple(group)
                shared = node.outputs if node and node.outputs == tensors else tensors
                yield node or Boundary.INPUTS, reader, {"tensors": shared}

        graph.add_nodes_from((Boundary.INPUTS, *self.nodes, Boundary.OUTPUTS))
        graph.add_edges_from(edge for node in self.nodes for edge in edges_to(node, node.reads))
        graph.add_edges_from(edges_to(Boundary.OUTPUTS, dict.fromkeys(self.outputs)))
        return graph

    def producer(self, name: str) -> OnnxNode | None:
        """The node that gives a tensor. None for an input, a constant or a captured one."""
        return self.graph.producers.get(name)

    def readers(self, name: str) -> list[OnnxNode]:
        """The nodes that read a tensor which is not a constant, in order."""
        edges = self.graph.succ[self.producer(name) or Boundary.INPUTS].items()
        return [x for x, edge in edges if isinstance(x, OnnxNode) and name in edge["tensors"]]

    def nodes_behind(
        self, names: Iterable[str], given: frozenset[str] = frozenset()
    ) -> list[OnnxNode]:
        """The nodes that it takes to compute `names`, in order, if the `given` are at hand."""

        def is_needed(reader: object, producer: object) -> bool:
            return not given.issuperset(self.graph.succ[producer][reader]["tensors"])

        backwards: nx.DiGraph[Any] = self.graph.reverse(copy=False)
        if given:
            backwards = nx.subgraph_view(backwards, filter_edge=is_needed)
        ends = [node for name in names if name not in given and (node := self.producer(name))]
        needed = {node for layer in nx.bfs_layers(backwards, ends) for node in layer}
        return [node for node in self.nodes if node in needed]

    @cached_property
    def loops_or_draws(self) -> bool:
        """Whether it holds a loop or a random op, at any depth."""
        return any(node.is_host_driven or node.is_random for node in self.nodes)

    @property
    def whole(self) -> Block:
        """The block that this one was pruned from, or itself."""
        return self.pruned_from or self

    def pruned(self, outputs: Collection[str]) -> Block:
        """A block with only these outputs, and the nodes that they need."""
        return replace(
            self,
            outputs=tuple(name for name in self.outputs if name in outputs),
            declared_outputs=tuple(y for y in self.declared_outputs if y.name in outputs),
            nodes=tuple(self.nodes_behind(outputs)),
            pruned_from=self,
        )

    @cached_property
    def last_read(self) -> dict[str, int]:
        """Liveness: the position of each tensor's last reader, or past the end for an output."""
        positions = {vertex: position for position, vertex in enumerate(self.graph, -1)}
        edges = (each for _, readers in self.graph.adjacency() for each in readers.items())
        return {name: positions[reader] for reader, edge in edges for name in edge["tensors"]}

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The tensors that it reads from the graphs around it."""
        own = {*self.inputs, *self.constants, *(y for node in self.nodes for y in node.outputs)}
        read = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return tuple({name: None for name in read if name not in own})


@dataclass(frozen=True)
class Metadata:
    """What a model's file says about itself. `properties` are its `metadata_props`."""

    producer_name: str
    producer_version: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    properties: Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Model(Interface):
    main: Block
    metadata: Metadata
    pool: ConstantPool = field(repr=False)
