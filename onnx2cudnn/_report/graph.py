"""The whole model as one networkx graph, with the nodes of its subgraphs and functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import networkx as nx

from onnx2cudnn._importer.model import Block, OnnxNode
from onnx2cudnn._importer.state.spec import KEEP
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.types import TensorType
from onnx2cudnn._report.phrases import Record

# What became of a node. An `inlined` one is a branch or a call, for which its body's nodes stand.
Fate: TypeAlias = Literal["input", "constant", "view", "computed", "inlined", "host", "unreached"]


@dataclass(eq=False)
class ModelNode:
    """An ONNX node, an input or an initializer. `primitives` names the ops that it lowers to."""

    index: int  # in the order that the run meets them
    name: str
    op_type: str
    fate: Fate = "unreached"
    results: dict[str, TensorType | None] = field(default_factory=dict)
    primitives: set[str] = field(default_factory=set)


class _Tensor(NamedTuple):
    """A tensor's producer, and what that calls it."""

    producer: ModelNode
    name: str


class ModelGraph:
    """Joins the graphs of a model's blocks into one, and holds what a run made of each node."""

    def __init__(self, main: Block) -> None:
        self.main = main
        self.pool = ConstantPool()  # for tracing again
        # The blocks that the run came to, each with the node that inlined it.
        self.entered: dict[Block, OnnxNode | None] = {}
        self._fed: dict[str, _Tensor] = {}
        self._nodes: dict[Hashable, ModelNode] = {}

    def of(self, node: OnnxNode) -> ModelNode:
        return self._vertex(node, node.name, node.op_type)

    def feed(self, name: str, type: TensorType | None) -> None:
        """Notes an input of the run."""
        node = self._vertex((name, "input"), name, "input")
        node.fate, node.results, self._fed[name] = "input", {name: type}, _Tensor(node, name)

    def enter(self, block: Block, caller: OnnxNode | None = None) -> None:
        """Notes that the run came to `block`."""
        if block not in self.entered:
            self.entered[block] = caller
            for node, name in self.constants(block):
                if constant := block.constants.get(name):
                    node.fate, node.results = "constant", {name: constant.type}

    def every(self) -> list[ModelNode]:
        """All nodes by `index`, with those that the run did not come to."""
        return sorted(self._graph, key=lambda node: node.index)

    def producers(self, node: OnnxNode, names: Collection[str]) -> list[ModelNode]:
        """The nodes that give these operands of `node`."""
        edges = self._graph.pred[self.of(node)].items()
        return [x for x, edge in edges if any(name in names for name in edge["read_as"])]

    def output_type(self, name: str) -> TensorType | None:
        """The type of one of the model's outputs, if the run shows it."""
        if node := self.main.producer(name):
            return self.of(node).results.get(name)
        if fed := self._fed.get(name):
            return fed.producer.results[name]
        return constant.type if (constant := self.main.constants.get(name)) else None

    def sources(self, node: ModelNode) -> list[ModelNode]:
        """The nodes whose results reached `node` in the run. For an inlined one, its body's."""
        if node.fate == "unreached":
            return []
        edges = self._graph.pred[node].items()
        if node.fate == "inlined":
            return [x for x, edge in edges if edge["is_direct"] and x.fate != "unreached"]
        return [x for x, edge in edges if edge["read_as"]]

    @cached_property
    def in_file(self) -> dict[ModelNode, str | None]:
        """The nodes that the model's file has, each with its parent's name."""
        found = ((x, data) for x, data in self._graph.nodes.items() if data.get("in_file"))
        return {x: data["parent"] for x, data in found if x.op_type != KEEP}

    def tensors(self) -> Iterator[tuple[ModelNode, str, list[ModelNode]]]:
        """Each tensor's producer, its name, and the nodes that it leads to in the model."""
        for node in self.every():
            readers: dict[str, list[ModelNode]] = {name: [] for name in node.results}
            for reader, edge in self._graph.succ[node].items():
                for name in edge["tensors"]:
                    readers.setdefault(name, []).append(reader)
            yield from ((node, name, found) for name, found in readers.items())

    def to_networkx(self, partitions: Sequence[Record]) -> nx.DiGraph[str]:
        """A new graph of the nodes in the model's file, by name, and the partitions of each."""
        own = self.in_file
        graph: nx.DiGraph[str] = nx.DiGraph()
        for node, parent in own.items():
            graph.add_node(node.name, op_type=node.op_type, partitions=[], parent=parent)
        for source, target, edge in self._graph.edges(data=True):
            if source in own and target in own:
                graph.add_edge(source.name, target.name, tensors=[*map(str, edge["tensors"])])
        for partition in partitions:
            for name in partition["nodes"]:
                # The nodes of the function that ONNX defines an op as count for that op.
                while name and name not in graph:
                    name = name.rpartition("/")[0]
                if name and partition["id"] not in (ids := graph.nodes[name]["partitions"])[-1:]:
                    ids.append(partition["id"])
        return graph

    @cached_property
    def _graph(self) -> nx.DiGraph[ModelNode]:
        """Built once the whole run has been followed."""
        joiner = _Joiner(self)
        joiner.add(self.main, self._fed, parent=None, in_file=True)
        for block in self.entered:  # those that the host made up, to drive a node
            if any(self.of(node) not in joiner.graph for node in block.nodes):
                joiner.add(block, {}, parent=None, in_file=False)
        joiner.graph.add_nodes_from(self._nodes.values())
        return joiner.graph

    def constants(self, block: Block) -> list[_Tensor]:
        """A block's initializers and Constant nodes."""
        key, named = id(block.constants), block.constant_nodes  # copies of a block share these
        from_nodes = set(named.values())
        each = [(x, "initializer", x) for x in block.constants if x not in from_nodes]
        each += [(name, "Constant", tensor) for name, tensor in named.items()]
        return [_Tensor(self._vertex((key, op, name), name, op), x) for name, op, x in each]

    def _vertex(self, key: Hashable, name: str, op_type: str) -> ModelNode:
        if key not in self._nodes:
            self._nodes[key] = ModelNode(len(self._nodes), str(name), str(op_type))
        return self._nodes[key]


class _Joiner:
    """Builds one graph from nested blocks. A body's results lead to the node that holds it.

    A vertex has its `parent`'s name, and `in_file` if it is a node of the model's file. An edge has
    `tensors` as the producer names them, and `read_as` as the reader does. It `is_direct` unless it
    only brings operands for a body, whose nodes have edges of their own.
    """

    def __init__(self, model: ModelGraph) -> None:
        self.graph: nx.DiGraph[ModelNode] = nx.DiGraph()
        self._model = model
        self._results: dict[Block, list[_Tensor]] = {}
        self._expansions: dict[OnnxNode, list[Block]] = defaultdict(list)
        for block, caller in model.entered.items():
            if caller and caller.definition:
                self._expansions[caller].append(block)

    def add(
        self, block: Block, given: Mapping[str, _Tensor], parent: str | None, in_file: bool
    ) -> list[_Tensor]:
        """Adds a block whose inputs and captures are `given`, and returns its outputs."""
        constants = self._model.constants(block)
        outer = {x.name: x for x in constants} | dict(given)

        def find(name: str) -> _Tensor | None:
            node = block.producer(name)
            return _Tensor(self._model.of(node), name) if node else outer.get(name)

        for vertex, _ in constants:
            is_node = in_file and vertex.op_type == "Constant"
            self.graph.add_node(vertex, in_file=is_node, parent=parent)
        for node in block.nodes:
            self.graph.add_node(vertex := self._model.of(node), in_file=in_file, parent=parent)
            for name in node.reads:
                if tensor := find(name):
                    is_condition = node.op_type == "If" and name in node.inputs
                    self._connect(tensor, vertex, [name], is_direct=is_condition)
            for body in (*node.blocks, *self._expansions.get(node, ())):
                if body not in self._results:  # a function may use a subgraph of its caller's
                    passed = {x: y for x, name in _passed(node, body).items() if (y := find(name))}
                    is_own = in_file and body in node.blocks
                    self._results[body] = self.add(body, passed, node.name, is_own)
                for tensor in self._results[body]:
                    self._connect(tensor, vertex, [], is_direct=True)
        return [*filter(None, map(find, block.outputs))]

    def _connect(self, x: _Tensor, reader: ModelNode, read_as: list[str], is_direct: bool) -> None:
        if not self.graph.has_edge(x.producer, reader):
            self.graph.add_edge(x.producer, reader, tensors={}, read_as=[], is_direct=False)
        edge = self.graph.succ[x.producer][reader]
        edge["tensors"][x.name] = None
        edge["read_as"] += read_as
        edge["is_direct"] |= is_direct


def _passed(node: OnnxNode, body: Block) -> dict[str, str]:
    """The outer tensor that each name in `body` stands for. A loop's inputs change as it runs."""
    is_call = body is node.attributes.get("body") or body not in node.blocks
    is_loop = node.op_type in ("Loop", "Scan", "SequenceMap")
    arguments = zip(body.inputs, node.inputs if is_call and not is_loop else (), strict=False)
    return {name: name for name in body.captures} | dict(arguments)
