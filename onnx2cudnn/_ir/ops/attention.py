"""Fused attention, and the structure of its mask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from onnx2cudnn._ir.ops.base import Op, common_dtype
from onnx2cudnn._ir.ops.rows import softmax
from onnx2cudnn._ir.types import INT32, Array, TensorType, broadcast, widened

T = TypeVar("T")

_ELEMENTS_AT_ONCE = 1 << 22  # of a mask that the host scans


@dataclass(frozen=True)
class Expression:
    """Pointwise ops on operands that broadcast, which a kernel computes wherever it needs them.

    The terms are the operands, and then each step's result. The last term is the value.
    """

    arity: int = 1
    steps: tuple[tuple[Op, tuple[int, ...]], ...] = ()  # an op, and the terms that it takes

    def evaluate(self, operands: Sequence[Array]) -> Array:
        terms = list(operands)
        for op, taken in self.steps:
            terms.append(widened(np.asarray(op.evaluate(*(terms[i] for i in taken)))))
        return terms[-1]

    def __str__(self) -> str:
        steps = (f"{op.name}({', '.join(f'${i}' for i in taken)})" for op, taken in self.steps)
        return f"{{{'; '.join(f'${i} = {step}' for i, step in enumerate(steps, self.arity))}}}"


STORED = Expression()


class AttentionOperands(NamedTuple, Generic[T]):
    q: T
    k: T
    v: T
    mask: Sequence[T]  # the operands of its expression, if there is a mask
    spans: T | None
    sinks: T | None


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(scale * q @ k.T + mask) @ v` on `[batch, heads, length, width]`.

    Consecutive query heads may share a key and value head. `operands` tells its inputs apart.

    Attributes:
        causal: Query `i` sees only the keys up to `i`.
        window: Unless it is 0, a causal query sees only so many keys, its own included.
        empty_rows: What a query gives when it sees no key. With None, what the arithmetic gives.
        cap: Unless it is 0, a scaled score `s` becomes `cap * tanh(s / cap)` before it is masked.
        mask: Computes the mask, if any, which is float32 and broadcasts to the scores.
        raw_mask: The mask is the graph's own. Otherwise it is prepared for cuDNN, and has `HIDDEN`
            in place of -inf.
        has_spans: The mask's `KeySpans` are an input.
        has_lengths: Two inputs count each row's queries, and its keys up to the last that has any
            weight. They change no result, and let cuDNN stop early. It does not check them: any
            other number sends it over billions of keys.
        has_sinks: An input gives each query one more score, whose value is zero.
        packed: Queries, keys, values and results hold their tokens in the slots of a `TokenOrder`.
            The last input has each row's first slot and length. Masks count positions from there.
    """

    HIDDEN = -(2.0**120)

    kind = "attention"
    scale: float
    causal: bool = False
    empty_rows: Literal["zero"] | None = None
    cap: float = 0
    mask: Expression = STORED
    raw_mask: bool = False
    has_spans: bool = False
    has_sinks: bool = False
    packed: bool = False
    window: int = 0
    has_lengths: bool = False

    @property
    def suits_cudnn(self) -> bool:
        return not (self.cap or self.has_sinks or self.raw_mask or self.packed)

    def lengths(self, inputs: Sequence[T]) -> Sequence[T]:
        """Those of the queries and of the keys, or none."""
        return inputs[-2:] if self.has_lengths else ()

    def operands(self, inputs: Sequence[T]) -> AttentionOperands[T]:
        q, k, v, *mask = inputs[:-1] if self.packed else inputs
        mask = mask[:-2] if self.has_lengths else mask
        sinks = mask.pop() if self.has_sinks else None
        spans = mask.pop() if self.has_spans else None
        return AttentionOperands(q, k, v, mask, spans, sinks)

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *_: TensorType) -> TensorType:
        return TensorType(common_dtype(q, k, v), (*q.shape[:3], v.shape[3]))

    def evaluate(self, *inputs: Array) -> Any:
        operands = self.operands(inputs)
        if given := self.lengths(inputs):
            for counts, x in zip(given, operands[:2], strict=True):
                assert ((counts > 0) & (counts <= x.shape[2])).all(), "a length is out of range"
            return self._attend(*operands, np.arange(operands.k.shape[2]) < given[1])
        if not self.packed:
            return self._attend(*operands)
        starts, lengths = inputs[-1].reshape(-1, 2, 1).swapaxes(0, 1)
        batch, _, length, _ = operands.q.shape
        exists = np.arange(length) < lengths
        slots = np.divmod((starts + np.arange(length))[exists], length)

        def moved(x: Array, source: Any, target: Any) -> Array:
            y = np.zeros_like(x)
            y.swapaxes(1, 2)[target] = x.swapaxes(1, 2)[source]
            return y

        q, k, v = (moved(x, slots, exists) for x in operands[:3])
        y = self._attend(q, k, v, *operands[3:], exists.reshape(batch, 1, 1, length))
        return moved(y, exists, slots)

    def _attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        terms: Sequence[Array],
        spans: Array | None,
        sinks: Array | None,
        exists: Array | bool = True,
    ) -> Any:
        k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        scores, keys = q @ k.swapaxes(2, 3) * self.scale, k.shape[2]
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        mask = self.mask.evaluate(terms) if terms else np.zeros((1,) * 4, scores.dtype)
        if spans is None:
            scores = scores + mask
        else:
            plain, seen = (KeySpans.covers(spans[..., i : i + 2], keys) for i in (0, 2))
            scores = np.where(seen, np.where(plain, scores, scores + mask), -np.inf)
        scores = np.where(exists, scores, -np.inf)
        if self.causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=np.bool_), scores, -np.inf)
        if self.window:
            too_early = np.tri(q.shape[2], keys, -self.window, np.bool_)
            scores = np.where(too_early, -np.inf, scores)
        if sinks is not None:
            scores = np.concatenate([scores, np.broadcast_to(sinks, (*scores.shape[:3], 1))], 3)
        weights = softmax(scores, (3,))[..., :keys]
        if self.empty_rows:
            hidden = mask == (-np.inf if self.raw_mask else self.HIDDEN)
            weights = np.where(
                (hidden | np.logical_not(exists)).all(3, keepdims=True), np.float32(0), weights
            )
        return weights @ v


@dataclass(frozen=True)
class KeySpans(Op):
    """Two runs of keys for each row of attention's mask, whose operands it takes.

    The first is where the mask is zero, or is empty if that is not one run. The second holds every
    key that has any weight. Each is a pair: how far it reaches from the first key, and back from
    the last. So any large numbers, such as autotuning's noise, stand for all the keys.

    Where a row has one number throughout, other than zero, its empty first run is `(0, LEVEL)`.
    """

    LEVEL = 1
    WEIGHTLESS = -(2.0**90)  # beside any entry that is higher

    kind = "key_spans"
    mask: Expression = STORED

    @staticmethod
    def covers(run: Array, keys: int) -> Array:
        key = np.arange(keys)
        return (key < run[..., :1]) & (keys - run[..., 1:] <= key)

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(INT32, (*broadcast(*(x.shape for x in operands))[:3], 4))

    def evaluate(self, *operands: Array) -> Array:
        whole = np.broadcast_arrays(*operands)
        rows = max(_ELEMENTS_AT_ONCE // whole[0][:, :, 0].size, 1)
        starts = range(0, whole[0].shape[2], rows)
        parts = (self.mask.evaluate([x[:, :, at : at + rows] for x in whole]) for at in starts)
        return np.concatenate([*map(self._of_rows, parts)], 2)

    def _of_rows(self, mask: Array) -> Array:
        def hull(flags: Array) -> Array:
            from_ends = np.stack([flags[..., ::-1].argmax(3), flags.argmax(3)], 3)
            return np.where(flags.any(3, keepdims=True), mask.shape[3] - from_ends, 0)

        zero, weighty = mask == 0, ~(mask <= self.WEIGHTLESS)
        is_one_run = (self.covers(hull(zero), mask.shape[3]) == zero).all(3, keepdims=True)
        all_count = ~weighty.any(3, keepdims=True) & (mask != -np.inf).any(3, keepdims=True)
        is_level = ((mask == mask[..., :1]) & ~zero).all(3, keepdims=True)
        plain = np.where(is_level, (0, self.LEVEL), hull(zero & is_one_run))
        return np.concatenate([plain, hull(weighty | all_count)], 3)
