"""A model as loaded: checked, free of protobuf, and not yet tied to input shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import DType

# What a name in a model can stand for: a tensor, a sequence, or an empty optional.
Item: TypeAlias = Value | list[Value] | None


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model.

    A dimension is a size, a name, or None. `shape` is None where the model leaves the rank open.
    For a sequence, `dtype` and `shape` describe its elements.
    """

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

    @cached_property
    def blocks(self) -> list[Block]:
        return [value for value in self.attributes.values() if isinstance(value, Block)]

    @cached_property
    def reads(self) -> tuple[str, ...]:
        captured = (name for block in self.blocks for name in block.captures)
        return tuple(dict.fromkeys((*filter(None, self.inputs), *captured)))

    @cached_property
    def stepwise(self) -> bool:
        """Whether the host must drive this node, as it holds a loop."""
        inner = (node.stepwise for block in self.blocks for node in block.nodes)
        return self.op_type in ("Loop", "Scan") or any(inner)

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


@dataclass(frozen=True, eq=False)
class Model:
    """`defaulted` lists the inputs that have an initializer, and so need not be fed."""

    inputs: tuple[TensorInfo, ...]
    defaulted: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    main: Block
    pool: ConstantPool = field(repr=False)
