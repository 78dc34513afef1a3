"""The shapes that a compiled segment serves."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import LARGEST_SYMBOL, Box, Scope, Sizes
from onnx2cudnn._ir.segment import Signature
from onnx2cudnn._ir.types import INT32, INT64, TensorType

MOST_BUCKETS = 1024  # of one domain
_LONGEST_SHAPE = 8  # a constant of integers that is no longer may be a shape


class DimRef(NamedTuple):
    """Identifies one dimension that may become symbolic: a tensor's axis, or a shape's element.

    `owner` is a live value's name, or the ordinal of an answer: a tensor that the host has read.
    """

    owner: str | int
    place: int

    @property
    def is_answer(self) -> bool:
        return isinstance(self.owner, int)

    def __str__(self) -> str:
        return f"{f'read{self.owner}' if self.is_answer else self.owner}[{self.place}]"


DimValues: TypeAlias = Mapping[DimRef, int]


def dims_of(item: Signature) -> Sequence[int] | None:
    if isinstance(item, TensorType | CacheType):
        return item.shape
    if isinstance(item, Constant) and item.dtype in (INT64, INT32) and item.size <= _LONGEST_SHAPE:
        return item.array.ravel().tolist()
    return None


def form_and_dims(
    items: Iterable[tuple[str | int, Signature]],
) -> tuple[tuple[Hashable, ...], DimValues]:
    """Splits signatures into the dimensions that could be symbols, and their form: all the rest."""
    form: list[Hashable] = []
    dims = {}
    for owner, item in items:
        if (own := dims_of(item)) is None:
            form.append((owner, item))
        else:
            rest = item.type if isinstance(item, Constant) else (item[0], len(own), *item[2:])  # type: ignore[index]
            form.append((owner, rest))
            form.append(0 in own)  # an empty result pins sizes that others need not
            dims.update({DimRef(owner, index): n for index, n in enumerate(own)})
    return tuple(form), dims


@dataclass(frozen=True, eq=False)
class Domain:
    """The sizes that a segment with symbols has been compiled for, in signatures of one form."""

    live: tuple[tuple[str, Signature], ...]  # with the symbols
    scope: Scope
    symbols: Mapping[DimRef, int]  # the symbol that each of these dimensions is
    fixed: DimValues  # and the value of all others
    used_symbols: Sequence[int]  # those that its programs depend on

    def key_of(self, bucket: Box) -> Hashable:
        return tuple(bucket.ranges[symbol] for symbol in self.used_symbols)

    def fit(self, dims: DimValues) -> Sizes | None:
        """The values of its symbols. None if these sizes break a guard."""
        if not self.fixed.items() <= dims.items():
            return None
        values: dict[int, int] = {}
        for dim, symbol in self.symbols.items():
            size = dims[dim]
            if values.setdefault(symbol, size) != size or not 1 <= size <= LARGEST_SYMBOL:
                return None
        sizes = Sizes(self.scope, [values[symbol] for symbol in range(len(values))])
        return sizes if sizes.meet_guards() else None
