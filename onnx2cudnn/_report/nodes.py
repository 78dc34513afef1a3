"""What each of a model's own nodes turns into.

Compiling keeps only the names of nodes, so the report traces each segment again and watches. It
does so with a constant pool of its own and with symbols that are sealed, and so changes no program.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx2cudnn._importer.model import Block, Item, OnnxNode
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.graph import Lineage, Value
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._report.graph import ModelGraph, ModelNode
from onnx2cudnn._runtime.programs.variants import Variant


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


def follow(variant: Variant, nodes: ModelGraph) -> Traced:
    """Traces a segment again, and notes in `nodes` what becomes of each of its nodes."""
    # The answers are to what the compiled trace asked, which differs where sizes are symbols.
    template, segment = variant.template, variant.segment
    block, position, live, answers, _ = template.entry if template else variant.entry
    nodes.enter(block)
    for name, signature in variant.entry.live if block is nodes.main and not position else ():
        tensor = signature if isinstance(signature, TensorType | CacheType) else None
        nodes.feed(name, tensor and TensorType(tensor.dtype, tensor.shape))
    watcher = _Watcher(variant, nodes)
    end = segment.end + 1 if segment.questions else segment.end
    watcher.trace(block, range(position, end), dict(live), answers)
    for node in watcher.unfinished:
        node.fate = "unreached"
    if not segment.questions and end < len(block.nodes) and block.nodes[end].is_host_driven:
        driven = nodes.of(block.nodes[end])
        driven.fate, driven.results = "host", dict.fromkeys(filter(None, block.nodes[end].outputs))
    return Traced(watcher.named, watcher.question)


class _Watcher(Tracer):
    """A tracer that records the primitives and results of each node."""

    def __init__(self, variant: Variant, nodes: ModelGraph) -> None:
        super().__init__(nodes.pool, variant.template.scope if variant.template else None)
        self._sizes, self._model_nodes = variant.sizes, nodes
        self.named: dict[str, ModelNode] = {}
        self.question: Question | None = None
        self.unfinished: list[ModelNode] = []  # a question discards all of its outermost node
        self._path: list[OnnxNode] = []

    def lower_node(self, node: OnnxNode, callers: Lineage) -> None:
        watched = self.named[node.name] = self._model_nodes.of(node)
        self.unfinished.append(watched)
        self._path.append(node)
        super().lower_node(node, callers)
        self._path.pop()
        if not self._path:
            self.unfinished.clear()
        results = {name: self.scope.get(name) for name in node.outputs if name}
        watched.results = {name: self._type_of(item) for name, item in results.items()}
        if node.blocks or node.definition:
            watched.fate = "inlined"
        elif all(isinstance(x, Value) and not self.is_data(x) for x in results.values()):
            watched.fate = "constant"
        else:
            watched.fate = "computed" if watched.primitives else "view"

    def _type_of(self, item: Item) -> TensorType | None:
        if not isinstance(item, Value):
            return None
        return TensorType(item.dtype, self._sizes.shape(item.shape) if self._sizes else item.shape)

    def inline(self, block: Block, arguments: Sequence[Item]) -> tuple[Item, ...]:
        self._model_nodes.enter(block, caller=self._path[-1])
        return super().inline(block, arguments)

    def emit_all(self, op: ops.Op, *inputs: Value) -> Sequence[Value]:
        results = super().emit_all(op, *inputs)
        if self._path and results[0].node and not isinstance(op, ops.View):
            self._model_nodes.of(self._path[-1]).primitives.add(op.name)
        return results

    def known_symbolically(self, *values: Value) -> list[Array]:
        """Keeps the question unless it is answered."""
        data = [x for x in values if self.is_data(x)]
        inputs = [name for name in self._path[-1].inputs if self.scope.get(name) in data]
        self.question = Question([*self._path], [*dict.fromkeys(inputs)])
        arrays = super().known_symbolically(*values)
        self.question = None
        return arrays
