"""What each of a model's own nodes turns into.

Compiling keeps only the names of nodes, so the report traces each segment again and watches. It
does so with a constant pool of its own and with symbols that are sealed, and so changes no program.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from onnx2cudnn._importer.model import Block, Item, OnnxNode
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.graph import Lineage, Value
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._runtime.programs.variants import Variant

# An `inlined` node is a branch or a function, for which the nodes of its body stand.
Fate: TypeAlias = Literal["input", "constant", "view", "computed", "inlined", "host", "unreached"]


@dataclass(eq=False)
class ModelNode:
    """An ONNX node, an input or an initializer. `primitives` names the ops that it lowers to."""

    index: int
    name: str
    op_type: str
    fate: Fate = "unreached"
    results: dict[str, TensorType | None] = field(default_factory=dict)
    sources: list[ModelNode] = field(default_factory=list)
    primitives: set[str] = field(default_factory=set)


class Question(NamedTuple):
    """The node that needs numbers, after those that it lies within, and the inputs that it asks of.

    There are no `inputs` where it computes the numbers itself.
    """

    path: Sequence[OnnxNode]
    inputs: Sequence[str] = ()


class Traced(NamedTuple):
    """The nodes of one segment by name, and what it ends with."""

    named: Mapping[str, ModelNode]
    question: Question | None


class ModelNodes:
    """The nodes of a run, in the order that it meets them."""

    def __init__(self, main: Block) -> None:
        self.main = main
        self.entered: set[Block] = set()
        self.writers: ChainMap[str, ModelNode] = ChainMap()  # by the name of a tensor in scope
        self._nodes: dict[Hashable, ModelNode] = {}
        self._pool = ConstantPool()

    def follow(self, variant: Variant) -> Traced:
        # The answers are to what the compiled trace asked, which differs where sizes are symbols.
        template, segment = variant.template, variant.segment
        block, position, live, answers, _ = template.entry if template else variant.entry
        self.enter(block)
        for name, signature in variant.entry.live if block is self.main and not position else ():
            fed = self.writers[name] = self._made((name, "input"), name, "input")
            fed.fate = "input"
            fed.results = {name: signature if isinstance(signature, TensorType) else None}
        watcher = _Watcher(self._pool, variant, self)
        end = segment.end + 1 if segment.questions else segment.end
        watcher.trace(block, range(position, end), dict(live), answers)
        for node in watcher.unfinished:
            node.fate = "unreached"
        if not segment.questions and end < len(block.nodes) and block.nodes[end].is_host_driven:
            self._hand_to_host(block.nodes[end])
        return Traced(watcher.named, watcher.question)

    def enter(self, block: Block) -> None:
        self.entered.add(block)
        for name, constant in block.constants.items():
            op_type = "Constant" if name in block.constant_nodes else "initializer"
            node = self._made((block, name), block.constant_nodes.get(name, name), op_type)
            node.fate, node.results = "constant", {name: constant.type}
            self.writers[name] = node

    def of(self, node: OnnxNode) -> ModelNode:
        return self._made(node, node.name, node.op_type)

    def writers_of(self, names: Sequence[str]) -> list[ModelNode]:
        return [*dict.fromkeys(self.writers[name] for name in names if name in self.writers)]

    def every(self) -> list[ModelNode]:
        """With those that the run did not come to."""
        blocks = [self.main]
        for block in blocks:  # which grows meanwhile
            for node in block.nodes:
                self.of(node)
                blocks += node.blocks
            for tensor, name in block.constant_nodes.items():
                self._made((block, tensor), name, "Constant")
        return list(self._nodes.values())

    def _made(self, key: Hashable, name: str, op_type: str) -> ModelNode:
        if key not in self._nodes:
            self._nodes[key] = ModelNode(len(self._nodes), str(name), str(op_type))
        return self._nodes[key]

    def _hand_to_host(self, node: OnnxNode) -> None:
        driven = self.of(node)
        driven.fate, driven.sources = "host", self.writers_of(node.inputs)
        driven.results = dict.fromkeys(filter(None, node.outputs))
        self.writers.update(dict.fromkeys(driven.results, driven))


class _Watcher(Tracer):
    def __init__(self, pool: ConstantPool, variant: Variant, nodes: ModelNodes) -> None:
        super().__init__(pool, variant.template.scope if variant.template else None)
        self._sizes, self._model_nodes = variant.sizes, nodes
        self.named: dict[str, ModelNode] = {}
        self.question: Question | None = None
        self.unfinished: list[ModelNode] = []  # a question discards all of its outermost node
        self._path: list[OnnxNode] = []

    def lower_node(self, node: OnnxNode, callers: Lineage) -> None:
        nodes = self._model_nodes
        watched = self.named[node.name] = nodes.of(node)
        watched.sources = nodes.writers_of(node.inputs)
        self.unfinished.append(watched)
        self._path.append(node)
        super().lower_node(node, callers)
        self._path.pop()
        if not self._path:
            self.unfinished.clear()
        results = {name: self.scope.get(name) for name in node.outputs if name}
        watched.results = {name: self._type_of(item) for name, item in results.items()}
        nodes.writers.update(dict.fromkeys(results, watched))
        if node.blocks or node.definition:
            watched.fate = "inlined"
        elif all(isinstance(x, Value) and not self._is_fed(x) for x in results.values()):
            watched.fate = "constant"
        else:
            watched.fate = "computed" if watched.primitives else "view"

    def _type_of(self, item: Item) -> TensorType | None:
        if not isinstance(item, Value):
            return None
        return TensorType(item.dtype, self._sizes.shape(item.shape) if self._sizes else item.shape)

    def inline(self, block: Block, arguments: Sequence[Item]) -> tuple[Item, ...]:
        nodes, caller = self._model_nodes, self._path[-1]
        outer, passed = nodes.writers, zip(block.inputs, caller.inputs, strict=False)
        nodes.writers = outer.new_child({inner: outer[x] for inner, x in passed if x in outer})
        nodes.enter(block)
        try:
            results = super().inline(block, arguments)
            inlined = nodes.of(caller)
            # A function's arguments are read by its body, and a branch's condition by the node.
            condition = inlined.sources if caller.op_type == "If" else []
            inlined.sources = condition + nodes.writers_of(block.outputs)
            return results
        finally:
            nodes.writers = outer

    def emit_all(self, op: ops.Op, *inputs: Value) -> Sequence[Value]:
        results = super().emit_all(op, *inputs)
        if self._path and results[0].node and not isinstance(op, ops.View):
            self._model_nodes.of(self._path[-1]).primitives.add(op.name)
        return results

    def known_symbolically(self, *values: Value) -> list[Array]:
        """Keeps the question unless it is answered."""
        data = [x for x in values if self._is_fed(x)]
        inputs = [name for name in self._path[-1].inputs if self.scope.get(name) in data]
        self.question = Question([*self._path], [*dict.fromkeys(inputs)])
        arrays = super().known_symbolically(*values)
        self.question = None
        return arrays
