"""Packing a batch's tokens, so that its padding lies behind them all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from onnx2cudnn._ir.ops.base import Op
from onnx2cudnn._ir.types import INT32, Array, TensorType

T = TypeVar("T")


class Planes(NamedTuple, Generic[T]):
    """The tables of a `TokenOrder`, each `[batch, length]`.

    A *slot* is a place in the packed tensor, which has the shape of the padded one.
    """

    token: T  # for each slot, its token's number in the flattened batch
    row: T  # the same token's row
    position: T  # and its position there
    slot: T  # for each token, its slot; or, if it is dropped, a number beyond the last
    compacted: T  # for each row, the positions that are kept, and then the others


@dataclass(frozen=True)
class TokenOrder(Op):
    """Sorts the tokens that `[batch, length]` flags keep into the first slots, in their order.

    Its one result is flat, so that all of it lives as long as any part is needed:

        | kept tokens | unused | each row's first slot and length | the `Planes` |
    """

    SEQUENCES_AT = 4

    kind = "token_order"
    is_folded = False

    @classmethod
    def plane_at(cls, number: int, batch: int, length: int) -> int:
        return cls.SEQUENCES_AT + batch * (2 + number * length)

    def infer(self, kept: TensorType) -> TensorType:
        return TensorType(INT32, (self.plane_at(len(Planes._fields), *kept.shape),))

    def evaluate(self, kept: Array) -> Array:
        def kept_first(flags: Array) -> Array:
            return np.concatenate([np.flatnonzero(flags), np.flatnonzero(~flags)[::-1]])

        lengths, token = kept.sum(1), kept_first(kept)
        planes = Planes(
            token,
            *np.divmod(token, kept.shape[1]),
            np.where(kept.ravel(), kept.cumsum() - 1, kept.size),
            np.concatenate([*map(kept_first, kept)]),
        )
        sequences = np.stack([lengths.cumsum() - lengths, lengths], 1).ravel()
        return np.concatenate([[lengths.sum()] * self.SEQUENCES_AT, sequences, *planes])
