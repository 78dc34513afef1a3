"""What a model takes and gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from onnx2cudnn._ir.types import DType


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model.

    A dimension is a size, a name, or None. `shape` is None where the model leaves the rank open.
    For a sequence, `dtype` and `shape` describe its elements. An output of the kind "maps" is a
    list with a dict for each row, from `labels` to that row's numbers.
    """

    __module__ = "onnx2cudnn"

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    kind: Literal["tensor", "sequence", "maps"] = "tensor"
    optional: bool = False
    labels: tuple[int | str, ...] = field(default=(), repr=False)


@dataclass(frozen=True, eq=False)
class Interface:
    """`defaulted` are the inputs that have an initializer, and need not be fed."""

    inputs: tuple[TensorInfo, ...]
    defaulted: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    finite_outputs: frozenset[str]  # those in which no op makes an infinity on purpose

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(y.name for y in self.outputs)

    @cached_property
    def maps(self) -> tuple[TensorInfo, ...]:
        return tuple(y for y in self.outputs if y.kind == "maps")
