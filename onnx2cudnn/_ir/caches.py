"""Tensors that a state holds on the device, in the form that their readers want."""

from __future__ import annotations

from typing import NamedTuple

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import DType, Shape, TensorType, with_axis


def outermost(axis: int, rank: int) -> Shape:
    """In this order, a cache that grows along `axis` leaves its earlier rows where they are."""
    return (axis, *(other for other in range(rank) if other != axis))


class CacheType(NamedTuple):
    """It is stored as `storage`, with `axis` outermost."""

    dtype: DType
    shape: Shape
    storage: DType
    axis: int

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    @property
    def row_bytes(self) -> int:
        return TensorType(self.storage, with_axis(self.shape, self.axis, 1)).nbytes


class Cache(Value):
    """A graph's input that lies in a state's memory, and not in the arena."""

    __slots__ = ("cache_type",)

    def __init__(self, type: CacheType) -> None:
        super().__init__(TensorType(type.dtype, type.shape))
        self.cache_type = type
        self.layout = Layout.dense(type.storage, type.shape, outermost(type.axis, self.rank))


def is_cache(x: Value) -> bool:
    """Whether a state holds `x`, or will after this run."""
    return isinstance(x, Cache) or isinstance(x.op, ops.Keep) or grows_in_place(x)


def grows_in_place(x: Value) -> bool:
    return isinstance(x.op, ops.Append) and x.op.in_place
