"""One program of a run, in the terms of the model: its nodes and the names of its tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.segment import Draw, Incoming
from onnx2cudnn._ir.types import Shape, TensorType
from onnx2cudnn._report.graph import ModelGraph, ModelNode
from onnx2cudnn._report.nodes import follow
from onnx2cudnn._report.phrases import some
from onnx2cudnn._runtime.programs.variants import Variant

_DWARFING, _LARGE_BYTES = 8, 16 << 20


class Stretch:
    """Its steps are the report's partitions from `first_id` on."""

    def __init__(self, variant: Variant, nodes: ModelGraph, first_id: int) -> None:
        assert variant.program
        self.variant, self.program, self.first_id = variant, variant.program, first_id
        self.named, self.question = follow(variant, nodes)
        self._model = nodes
        for node in Graph(self.program.inputs, self.program.outputs).nodes:
            for joined in self.origins(node) if isinstance(node.op, ops.Join) else ():
                if joined.primitives == {"concat"}:
                    joined.fate = "view"

    def shape(self, x: Value) -> Shape:
        return self.variant.sizes.shape(x.shape) if self.variant.sizes else x.shape

    @cached_property
    def giant(self) -> Value | None:
        """The arena's largest tensor, if it is large, and far more so than any of another size."""
        lives = self.program.memory.lifetimes
        sizes = {life.nbytes: x for x, life in lives.items() if isinstance(x, Value)}
        *_, second, first = 0, 0, *sorted(sizes)
        return sizes[first] if first >= max(_DWARFING * second, _LARGE_BYTES) and second else None

    def origins(self, node: Node) -> list[ModelNode]:
        """In the model's order, and without the branches and functions that they lie in."""
        found = [self.named[name] for name in node.origins if name in self.named]
        return sorted([x for x in found if x.fate != "inlined"] or found, key=lambda x: x.index)

    def origin(self, node: Node) -> ModelNode | None:
        """The one that a user knows it by: a Conv, rather than the Pad that was folded into it."""
        origins = self.origins(node)
        primitive = "softmax" if isinstance(node.op, ops.Attention) else node.op.name
        return next((x for x in origins if primitive in x.primitives), next(iter(origins), None))

    def first_user(self, y: Value) -> ModelNode | None:
        """The nearest node of the model that `y` is computed for."""
        while reads := self.reads_of(y):
            reader, _ = reads[0]
            if origin := self.origin(reader):
                return origin
            y = reader.output
        return None

    def reads_of(self, y: Value) -> Sequence[tuple[Node, Value]]:
        """Each node that reads `y`, and the view of it that the node reads."""
        return self._reads.get(y, ())

    def roles_of(self, y: Value) -> set[str]:
        """Why the program gives `y` out: as an `output`, for the `host`, or for `later`."""
        segment, block = self.variant.segment, self.variant.entry.block
        positions = [i for i, output in enumerate(self.program.outputs) if y in output.parts]
        roles = {"host" for place in segment.questions.values() if place in positions}
        for name, place in segment.live.items():
            if any(each in positions for each in (place if isinstance(place, list) else [place])):
                roles.add(
                    "output" if block is self._model.main and name in block.outputs else "later"
                )
        return roles

    def name_of(self, y: Value) -> str:
        """As the model names a stored value or, where it does not, whose that value is."""
        if y in self._names_at_ends or y not in self._originals:
            return self._names_at_ends.get(y) or self._inner_name(y)
        original = self._originals[y]
        is_stored = original in self.program.memory.lifetimes or not original.node
        return f"copy of {self.name_of(original)}" if is_stored else self.name_of(original)

    def _inner_name(self, y: Value) -> str:
        if not y.node:
            return "a weight" if isinstance(y, Weight) else "sizes"
        if not (origins := self.origins(y.node)):
            return f"temporary {y.node.op.name}"
        last = origins[-1]
        if any(last.name in reader.origins for reader, _ in self.reads_of(y)) or not last.results:
            return f"temporary of {last.name}"
        # Merged nodes, such as attention's three projections, share one buffer.
        inner = {source for node in origins for source in self._model.sources(node)}
        merged = [x for x in origins if x.op_type == last.op_type and x not in inner] or [last]
        type = TensorType(y.dtype, self.shape(y))
        return some([_result_like(type, node) for node in merged if node.results], 1)

    def _nodes(self) -> Iterator[Node]:
        return (node for step in self.program.steps for node in step.partition.nodes)

    @cached_property
    def _reads(self) -> dict[Value, list[tuple[Node, Value]]]:
        reads = defaultdict(list)
        for node in self._nodes():
            for x in node.inputs:
                for stored in {x.root, *x.parts}:
                    reads[stored].append((node, x))
        return reads

    @cached_property
    def _originals(self) -> dict[Value, Value]:
        """What each copy is a copy of, through any others."""
        originals: dict[Value, Value] = {}
        for node in self._nodes():
            if isinstance(node.op, ops.Copy):
                source = node.inputs[0].root
                originals[node.output] = originals.get(source, source)
        return originals

    @cached_property
    def _names_at_ends(self) -> dict[Value, str]:
        segment, program = self.variant.segment, self.program
        places = segment.live.items()
        names = {program.outputs[at].root: str(name) for name, at in places if type(at) is int}
        for x, source in zip(program.inputs, segment.sources, strict=True):
            if isinstance(source, Incoming):
                names[x] = f"{source.name}{'' if source.element is None else [source.element]}"
            else:
                names[x] = "random key" if isinstance(source, Draw) else "sizes"
        return names


def _result_like(type: TensorType, node: ModelNode) -> str:
    alike = (name for name, own in node.results.items() if own == type)
    return str(next(alike, next(iter(node.results))))
