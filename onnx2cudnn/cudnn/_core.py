"""The tensors and operations of a graph, and their description to cuDNN."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx2cudnn._ir.types import FLOAT32, FLOAT64, Array, DType, Shape
from onnx2cudnn._util.errors import InputError
from onnx2cudnn.cudnn._enums import Attr, Kind
from onnx2cudnn.cudnn._library import Descriptor
from onnx2cudnn.cudnn._tensor import Role, Tensor, matrix_axes, packed_strides


class Nested(NamedTuple):
    """The settings of a descriptor inside an operation's."""

    kind: Kind
    settings: Mapping[Attr, Any]


class Operation(NamedTuple):
    name: str
    kind: Kind
    settings: Mapping[Attr, Any]
    results: tuple[Tensor, ...]

    @property
    def operands(self) -> list[Tensor]:
        return [
            x for x in self.settings.values() if isinstance(x, Tensor) and x not in self.results
        ]


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise InputError(problem)


def arithmetic_type(x: Tensor) -> DType:
    return FLOAT64 if x.dtype == FLOAT64 else FLOAT32


class GraphCore:
    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._operations: list[Operation] = []
        self._outputs: list[Tensor] = []
        # An input, and the convolution's result that is added onto it.
        self._accumulated: tuple[Tensor, Tensor] | None = None
        # Graphs that run afterwards, each with the tensors of this one that its own stand for.
        self._sequels: list[tuple[GraphCore, dict[Tensor, Tensor]]] = []
        self._normalised_from: int | None = None  # a layer norm's first axis

    def __str__(self) -> str:
        lines = [repr(x) for x in self._tensors if x._role == "input"]
        for op in self._operations:
            operands = ", ".join(repr(x) if x._role == "scalar" else x._name for x in op.operands)
            lines.append(f"{', '.join(map(repr, op.results))} = {op.name}({operands})")
        return "\n".join(lines)

    def _new(self, shape: Shape, dtype: DType, strides: Shape, role: Role) -> Tensor:
        # UIDs follow from the graph's structure alone, so that a stored plan still finds them.
        self._tensors.append(Tensor(self, len(self._tensors) + 1, shape, dtype, strides, role))
        return self._tensors[-1]

    def _alias(self, tensor: Tensor, shape: Shape, strides: Shape) -> Tensor:
        """The memory of `tensor` under another shape. A graph may use only one of the two."""
        alias = Tensor(tensor._graph, tensor._uid, shape, tensor.dtype, strides, tensor._role)
        alias._name = tensor._name
        return alias

    def _result(self, shape: Shape, like: Tensor, row_major: bool = False) -> Tensor:
        order = range(len(shape)) if row_major else like._order
        return self._new(shape, arithmetic_type(like), packed_strides(shape, order), "virtual")

    def _scalar(self, number: float, like: Tensor) -> Tensor:
        ones = (1,) * len(like.shape)
        tensor = self._new(ones, arithmetic_type(like), ones, "scalar")
        tensor._number = np.array(number, tensor.dtype)
        return tensor

    def _add(
        self, name: str, kind: Kind, y: Tensor, settings: Mapping[Attr, Any], *more: Tensor
    ) -> Tensor:
        operation = Operation(name, kind, settings, (y, *more))
        for x in operation.operands:
            expect(x._graph is self, f"{x} belongs to another graph")
            expect(
                len(x.shape) == len(y.shape),
                f"{name} needs operands of one rank, unlike {x}; add axes of size 1",
            )
        self._operations.append(operation)
        return y

    @property
    def _is_pointwise(self) -> bool:
        return all(op.kind == Kind.OPERATION_POINTWISE for op in self._operations)

    def _used(self) -> list[Tensor]:
        return [x for op in self._operations for x in (*op.operands, *op.results)]

    def _scalars(self) -> dict[int, Array]:
        return {x._uid: x._number for x in self._tensors if x._number is not None}

    def _by_uid(self, given: Mapping[Tensor, int]) -> dict[int, int]:
        """Without the tensors that no operation uses."""
        used = {x._uid for x in self._used()}
        return {x._uid: each for x, each in given.items() if x._uid in used}

    def _merged_axes(self) -> list[list[int]] | None:
        """The axes to merge into each of those that cuDNN sees, where it is strict about ranks."""
        y = self._operations[-1].results[0]
        if self._normalised_from is not None:
            axes = list(range(len(y.shape)))
            return [axes[: self._normalised_from], axes[self._normalised_from :], [], []]
        if not self._is_pointwise:
            return None
        if any(x._is_stored and not x._is_packed(y._order) for x in self._used()):
            return None
        runs = matrix_axes(y.shape, y._order, [x.shape for x in self._used()])
        return [[]] * (3 - len(runs)) + runs

    def _describe(self) -> list[Descriptor]:
        described: dict[int, Descriptor] = {}
        merged = self._merged_axes()

        def resolve(setting: Any) -> Any:
            if isinstance(setting, Tensor):
                if setting._uid not in described:
                    described[setting._uid] = setting._describe(merged)
                return described[setting._uid]
            return Descriptor(*setting) if isinstance(setting, Nested) else setting

        return [
            Descriptor(op.kind, {name: resolve(setting) for name, setting in op.settings.items()})
            for op in self._operations
        ]
