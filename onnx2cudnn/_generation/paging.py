"""Wraps a decoder's graph, so that its past comes from pools and its new keys go back to them.

The model itself is unchanged. Before it, each row's tokens are gathered through a block table, and
padded as its attention expects. After it, only the new ones are written, in place.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from onnx2cudnn._generation.pages import PAGE
from onnx2cudnn._importer.model import Block, OnnxNode, TensorInfo
from onnx2cudnn._importer.state.spec import CacheSpec, Lengths
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.dims import equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import BOOL, INT32, INT64, DType, Shape, TensorType, require
from onnx2cudnn._util.errors import UnsupportedError

# The wrapped graph's inputs. No name in a model's file starts as they do.
TOKENS = "\0tokens"  # [batch, new]
SEEN = "\0seen"  # [batch]: how many tokens each row has before those
TABLE = "\0block table"  # [batch, table_width(longest + new)]
LONGEST = "\0longest"  # only its shape is read: [the most that any row has seen]
READ_SLOTS, WRITE_SLOTS = "\0read slots", "\0write slots"  # [batch], of recurrent states
LOGITS = "\0logits"  # [batch, words], of each row's last token
_PAST_SLOTS, _NEW_SLOTS = "\0past slots", "\0new slots"

_DEEPEST_HEAD = 16  # ops, from the last product to the logits


def table_width(tokens: int) -> int:
    """Never 1, which would be compiled apart."""
    return tokens // PAGE + 2


class Pool(NamedTuple):
    """Holds a carried input for all requests: a slot for each token, or for each whole state."""

    past: str
    present: str
    axes: Shape  # of the input: its batch, and its tokens if it has any
    row: TensorType  # what a slot holds
    storage: DType

    @property
    def name(self) -> str:
        return f"\0{self.past}"

    @property
    def is_paged(self) -> bool:
        return len(self.axes) == 2

    @property
    def order(self) -> Shape:
        """The input's axes, as the pool has them."""
        rank = len(self.axes) + len(self.row.shape)
        return *self.axes, *(axis for axis in range(rank) if axis not in self.axes)

    def type(self, slots: int) -> CacheType:
        return CacheType(self.row.dtype, (slots, *self.row.shape), self.storage, 0)


class Step:
    """The inputs that a decoder may have, by name, for a batch whose pasts are padded."""

    NAMES = frozenset(
        """attention_mask cache_position input_ids logits_to_keep num_logits_to_keep position_ids
        use_cache_branch""".split()
    )

    def __init__(
        self, b: Tracer, tokens: Value, seen: Value, longest: int, pads_left: bool
    ) -> None:
        self._b, self._tokens, self._longest = b, tokens, longest
        seen, count = b.unsqueeze(seen, 1), tokens.shape[1]
        self.positions = b.add(seen, b.positions(tokens.shape, 1))
        self._padding = b.sub(longest, seen) if pads_left else b.constant(0, INT64)
        self._seen, self._ends = seen, b.add(seen, count)

    def places(self, columns: int, limit: Value) -> tuple[Value, Value]:
        """Which token each column is, and whether that is one of those below `limit`."""
        b = self._b
        places = b.sub(b.positions((1, columns), 1), self._padding)
        return places, b.apply(
            "and", b.apply("less_equal", 0, places), b.apply("less", places, limit)
        )

    def past_places(self) -> tuple[Value, Value]:
        return self.places(self._longest, self._seen)

    def input(self, info: TensorInfo) -> Value:
        b, count, shape = self._b, self._tokens.shape[1], info.shape or ()
        match info.name:
            case "input_ids":
                x = self._tokens
            case "attention_mask":
                _, x = self.places(self._longest + count, self._ends)
            case "position_ids":  # a multimodal model has several, which are the same for text
                x = b.expand(self.positions, (*cast(Shape, shape[:-2]), *self.positions.shape))
            case "cache_position":
                x = b.add(b.positions((count,), 0), self._longest)
            case "use_cache_branch":
                x = b.full((1,) * len(shape), bool(self._longest > 0), BOOL)
            case _:
                x = b.full((1,) * len(shape), 1, INT64)
        return b.cast(x, x.dtype if info.dtype is None else info.dtype)


def _begin(
    b: Tracer,
    tokens: Value,
    seen: Value,
    table: Value,
    longest: Value,
    *,
    fed: Sequence[TensorInfo],
    pads_left: bool,
) -> Sequence[Value]:
    require(equal(table.shape[1], table_width(longest.size + tokens.shape[1])), "a wrong table")
    step = Step(b, tokens, seen, longest.size, pads_left)

    def slots(places: Value) -> Value:
        pages = b.emit(ops.GatherElements(1), table, b.div(places, PAGE))
        return b.add(b.mul(pages, PAGE), b.cast(b.apply("mod", places, PAGE), INT32))

    past = b.empty(TensorType(INT32, (tokens.shape[0], 0)))
    if longest.size > 0:
        places, is_token = step.past_places()
        past = b.where(is_token, slots(b.where(is_token, places, 0)), 0)
    return past, slots(step.positions), *map(step.input, fed)


def _read(b: Tracer, cache: Value, slots: Value, *, pool: Pool) -> Sequence[Value]:
    rows = b.emit(ops.Gather(0), cache, slots)
    return [b.transpose(rows, map(pool.order.index, range(rows.rank)))]


def _write(
    b: Tracer, cache: Value, slots: Value, present: Value, longest: Value, *, pool: Pool
) -> Sequence[Value]:
    new = (
        _new_rows(b, present, pool.axes[1], longest.size, slots.shape[1])
        if pool.is_paged
        else present
    )
    new = b.reshape(b.transpose(new, pool.order), (slots.size, *pool.row.shape))
    starts = b.sub(b.reshape(slots, (slots.size,)), b.positions((slots.size,), 0, slots.dtype))
    written = b.emit(ops.Append(0, cache.shape[0], in_place=True), cache, new, starts)
    return [b.emit(ops.Keep(0), written, cache)]


def _new_rows(b: Tracer, present: Value, axis: int, longest: int, count: int) -> Value:
    if not equal(present.shape[axis], longest + count):
        raise UnsupportedError("a Generator needs each cache to keep all its tokens")
    if present.node and isinstance(present.op, ops.Cast):
        return b.cast(_new_rows(b, present.source, axis, longest, count), present.dtype)
    if present.node and isinstance(present.op, ops.Append | ops.Concat) and longest > 0:
        if present.op.axis == axis and equal((new := present.node.inputs[1]).shape[axis], count):
            return new
    return b.narrow(present, axis, longest, count)


def _last_logits(b: Tracer, logits: Value, tokens: Value) -> Sequence[Value]:
    """Takes the last token as early as it can, so that the head computes no other."""
    batch, count = tokens.shape

    def last(x: Value, depth: int) -> Value:
        if math.prod(x.shape[:-1]) == 1:  # a bias, or a scalar
            return b.reshape(x, x.shape[-1:])
        op, inputs = x.op, x.node.inputs if x.node and depth else ()
        rows = [y for y in inputs if math.prod(y.shape[:-1]) != 1]
        if (
            inputs
            and isinstance(op, ops.Elementwise)
            and all(y.shape[:-1] == x.shape[:-1] for y in rows)
        ):
            return b.emit(op, *(last(y, depth - 1) for y in inputs))
        if inputs and isinstance(op, ops.MatMul) and inputs[1].rank == 2:
            return b.matmul(last(inputs[0], 0), inputs[1])
        if inputs and isinstance(op, ops.Reshape) and x.source.shape[-1:] == x.shape[-1:]:
            return last(x.source, depth - 1)
        if inputs and isinstance(op, ops.Slice) and x.source.shape[:-1] == x.shape[:-1]:
            if set(op.steps) == {1}:
                return b.narrow(last(x.source, depth - 1), 1, op.starts[-1], x.shape[-1])
        return b.select(b.reshape(x, (batch, count, x.shape[-1])), 1, count - 1)

    has_every_token = logits.rank == 3 and logits.shape[1] > 1
    y = last(logits, _DEEPEST_HEAD) if has_every_token else logits
    return [b.reshape(y, (batch, logits.shape[-1]))]


def _node(
    lower: Callable[..., Sequence[Value]],
    inputs: Sequence[str],
    outputs: Sequence[str],
    **given: Any,
) -> OnnxNode:
    name, bound = f"generation of {outputs[-1].lstrip(chr(0))}", functools.partial(lower, **given)
    return OnnxNode(
        name, "Paging", (*inputs,), (*outputs,), {}, lambda b, _, items: bound(b, *items)
    )


def paged(
    main: Block, fed: Sequence[TensorInfo], pools: Sequence[Pool], logits: str, pads_left: bool
) -> CacheSpec:
    given = TOKENS, SEEN, TABLE, LONGEST
    made = _PAST_SLOTS, _NEW_SLOTS, *(x.name for x in fed)
    first, following = [_node(_begin, given, made, fed=fed, pads_left=pads_left)], defaultdict(list)
    results = {pool.name: f"\0{pool.present}" for pool in pools}
    for pool in pools:
        read, write = (_PAST_SLOTS, _NEW_SLOTS) if pool.is_paged else (READ_SLOTS, WRITE_SLOTS)
        first.append(_node(_read, (pool.name, read), [pool.past], pool=pool))
        operands = pool.name, write, pool.present, LONGEST
        written = _node(_write, operands, [results[pool.name]], pool=pool)
        following[main.producer(pool.present)].append(written)
    nodes = [each for node in main.nodes for each in (node, *following[node])]
    last = _node(_last_logits, (logits, TOKENS), [LOGITS])
    caches: Mapping[str, str] = {x: name for name, y in results.items() for x in (name, y)}
    block = dataclasses.replace(
        main,
        inputs=(*given, READ_SLOTS, WRITE_SLOTS, *results),
        outputs=(LOGITS, *results.values()),
        nodes=(*first, *nodes, *following[None], last),
        caches=caches,
        is_main=False,
        pruned_from=main.whole,
    )
    return CacheSpec(block, results, [LOGITS], Lengths(past=[(LONGEST, 0)]))
