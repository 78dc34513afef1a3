"""A model as loaded: checked, free of protobuf, and not yet tied to input shapes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.need import Need
from onnx2cudnn._ir.types import DType, TensorType

# What a name in a model can stand for: a tensor, a sequence, or an empty optional.
Item: TypeAlias = Value | list[Value] | None
# The type of an item. That of a sequence is the types of its elements.
ItemType: TypeAlias = TensorType | tuple[TensorType, ...] | None
# ONNX's own definition of an op, for the types of its inputs.
Definition: TypeAlias = Callable[[tuple[ItemType, ...]], "Block"]

_LOOPING = frozenset({"Loop", "Scan", "SequenceMap", "LinearAttention"})
_RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)


def type_of(item: Any) -> ItemType:
    """Takes items as they are traced, and as they are run."""
    if isinstance(item, list):
        return tuple(TensorType(x.dtype, x.shape) for x in item)
    return None if item is None else TensorType(item.dtype, item.shape)


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model.

    A dimension is a size, a name, or None. `shape` is None where the model leaves the rank open.
    For a sequence, `dtype` and `shape` describe its elements.
    """

    __module__ = "onnx2cudnn"

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    kind: Literal["tensor", "sequence"] = "tensor"
    optional: bool = False


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """An absent input or an unused output has the empty name."""

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    lower: Callable[[Any, OnnxNode, list[Item]], Sequence[Item]]
    definition: Definition | None = None  # where `lower` expands it

    @cached_property
    def blocks(self) -> list[Block]:
        return [value for value in self.attributes.values() if isinstance(value, Block)]

    @cached_property
    def reads(self) -> tuple[str, ...]:
        captured = (name for block in self.blocks for name in block.captures)
        return tuple(dict.fromkeys((*filter(None, self.inputs), *captured)))

    @cached_property
    def meaning(self) -> Hashable:
        """Equal for nodes that compute the same from the same inputs."""
        text = repr(self.attributes)  # tells -0.0 from 0.0
        return id(self.lower), text, *self.attributes.values(), *map(bool, self.outputs)

    @cached_property
    def is_host_driven(self) -> bool:
        """Whether the host must drive this node, as it holds a loop or a random op.

        An inlined block starts over after each question to the host, and so would draw again.
        """
        inner = (node for block in self.blocks for node in block.nodes)
        return self.op_type in _LOOPING or any(node.is_host_driven or node._draws for node in inner)

    @property
    def _draws(self) -> bool:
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
    """The main graph, a branch, or the body of a loop or function."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[OnnxNode, ...]
    constants: Mapping[str, Constant]
    declared_outputs: tuple[TensorInfo, ...] = ()
    declared_inputs: tuple[TensorInfo, ...] = ()
    needs: dict[str, Need] = field(default_factory=dict)  # by name; see `mark_needs`
    # The names that may stand for a state's cache as it is stored, and the input that each feeds.
    caches: Mapping[str, str] = field(default_factory=dict)
    # For the report: the name of the Constant node behind each of `constants` that has one.
    constant_nodes: Mapping[str, str] = field(default_factory=dict)
    pruned_from: Block | None = None
    # The number of each question that its nodes have asked, which is the same in every trace.
    ordinals: dict[tuple[int, ...], int] = field(default_factory=dict)

    @property
    def whole(self) -> Block:
        return self.pruned_from or self

    def pruned(self, outputs: Collection[str]) -> Block:
        """With only these outputs, and the nodes that they need."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
                nodes.append(node)
        return replace(
            self,
            outputs=tuple(name for name in self.outputs if name in outputs),
            declared_outputs=tuple(y for y in self.declared_outputs if y.name in outputs),
            nodes=tuple(reversed(nodes)),
            pruned_from=self,
        )

    @cached_property
    def last_read(self) -> dict[str, int]:
        """The position of the last node that reads each name; past the end for an output."""
        reads = {name: i for i, node in enumerate(self.nodes) for name in node.reads}
        return reads | dict.fromkeys(self.outputs, len(self.nodes))

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The names that it reads from the graphs around it."""
        own = {*self.inputs, *self.constants, *(n for node in self.nodes for n in node.outputs)}
        return tuple(name for name in self.last_read if name not in own)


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
class Model:
    """`defaulted` lists the inputs that have an initializer, and so need not be fed."""

    inputs: tuple[TensorInfo, ...]
    defaulted: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    main: Block
    metadata: Metadata
    pool: ConstantPool = field(repr=False)
