"""Values, nodes and the graph that they form."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.dims import SizeCache, is_symbolic
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.need import OUTPUT
from onnx2cudnn._ir.ops import Join, Op, View
from onnx2cudnn._ir.types import TensorType
from onnx2cudnn._util.errors import ModelError


class Value:
    """A tensor: a node's result, a graph input or a constant. Compared by identity."""

    __slots__ = (
        "__weakref__",
        "_viewed",
        "dtype",
        "home",
        "layout",
        "node",
        "op",
        "rank",
        "shape",
        "size",
        "type",
    )

    layout: Layout  # set by the layout pass

    def __init__(self, type: TensorType, node: Node | None = None) -> None:
        self.type = type
        self.dtype, self.shape = type
        self.rank, self.size = len(self.shape), math.prod(self.shape)
        self.node = node
        self.op: Op | None = node.op if node else None
        self._viewed: Value | None = self.source.root if isinstance(self.op, View) else None
        self.home: Value | None = None  # the join in whose buffer it is stored

    @property
    def source(self) -> Value:
        """The first input of the node that gives this value."""
        assert self.node
        return self.node.inputs[0]

    @property
    def root(self) -> Value:
        """The value whose memory this one is a view of, or itself."""
        return self._viewed or self

    @property
    def buffer(self) -> Value:
        """The value that owns its memory. Its layout's offset counts from there."""
        return self.root.home or self.root

    @property
    def parts(self) -> list[Value]:
        """The stored values that hold its elements: its root, or the pieces of that join."""
        root = self.root
        if root.node and isinstance(root.op, Join):
            return [part for piece in root.node.inputs for part in piece.parts]
        return [root]

    @property
    def is_symbolic(self) -> bool:
        """Whether its shape or its layout is."""
        return is_symbolic((*self.shape, *self.layout.strides, self.layout.offset))

    def axis(self, axis: int) -> int:
        """Resolves an axis that may count from the end."""
        if not -self.rank <= axis < self.rank:
            raise ModelError(f"axis {axis} is out of range for {self.type}")
        return axis % self.rank

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else type(self).__name__.lower()} {self.type}>"


class Progression(Value):
    """An input of evenly spaced integers, such as positions, whose length is symbolic."""

    __slots__ = ("start", "step")

    def __init__(self, type: TensorType, start: int, step: int) -> None:
        super().__init__(type)
        self.start, self.step = start, step


# A model repeats its layers, and each pass makes their nodes again.
_results = SizeCache(Op.results)

# The names of ONNX nodes, and why a pattern that they were part of was not fused. Two lineages join
# by nesting, which takes no time however long they are.
Lineage: TypeAlias = "tuple[str | Declined | Lineage, ...]"


def names_in(lineage: Lineage) -> tuple[str, ...]:
    """Each name once, in order."""
    if len(lineage) == 1 and isinstance(lineage[0], str):
        return (lineage[0],)
    return tuple(dict.fromkeys(part for part in _flattened(lineage) if isinstance(part, str)))


def _flattened(lineage: Lineage) -> Iterator[str | Declined]:
    pending: list[str | Declined | Lineage] = [lineage]
    seen: set[int] = set()
    while pending:
        if not isinstance(part := pending.pop(), tuple):
            yield part
        elif id(part) not in seen:
            seen.add(id(part))
            pending += reversed(part)


class Kept(NamedTuple):
    """Why a product runs in float32, and whether it must keep clear of TF32 too."""

    why: str
    exact: bool = False

    def __str__(self) -> str:
        return f"kept {'exact' if self.exact else 'in float32'}: {self.why}"


class Node:
    """One use of a primitive."""

    __slots__ = ("inputs", "kept", "lineage", "op", "output", "outputs")

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Value],
        lineage: Lineage = (),
        types: Sequence[TensorType] | None = None,
    ) -> None:
        """The results' `types` are inferred unless they are given."""
        self.op = op
        self.inputs = tuple(inputs)
        self.lineage = lineage
        self.kept: Kept | None = None  # set by the layout pass
        if not types:
            results = _results.of(op.sizes, *[x.shape for x in inputs])
            types = results(op, *[x.type for x in inputs])
        self.outputs = tuple([Value(t, self) for t in types])
        self.output = self.outputs[0]

    @property
    def origins(self) -> tuple[str, ...]:
        """The ONNX nodes that it stands for."""
        return names_in(self.lineage)

    @property
    def declined(self) -> Declined | None:
        """Why a pass left it out of a larger op, if one said."""
        return next((part for part in _flattened(self.lineage) if isinstance(part, Declined)), None)

    def operand_beside(self, value: Value) -> Value:
        """The other operand of a binary op. A unary op has only `value`."""
        return self.inputs[-1] if self.inputs[0] is value else self.inputs[0]

    def __repr__(self) -> str:
        return f"{self.op}{self.inputs}"


class Graph:
    """The nodes that `outputs` depend on, each after its inputs. No other node is kept."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        # What becomes of each output. The tracer knows of readers in later segments.
        self.output_needs = (OUTPUT,) * len(self.outputs)
        self.nodes = _depth_first(self.outputs)

    @cached_property
    def readers(self) -> dict[Value, list[Node]]:
        """The distinct nodes that read each value. A value that none reads is absent."""
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                nodes = readers.setdefault(value, [])
                if not nodes or nodes[-1] is not node:
                    nodes.append(node)
        return readers


def _depth_first(outputs: Sequence[Value]) -> list[Node]:
    """Finishing one branch before the next keeps few values alive at once."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    stack = [(value.node, False) for value in reversed(outputs) if value.node]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(x.node, False) for x in reversed(node.inputs) if x.node]
    return ordered
