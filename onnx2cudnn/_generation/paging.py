"""Wraps a decoder's graph, so that its past comes from pools and its new keys go back to them.

The model itself is unchanged. Before it, each row's tokens are gathered through a block table, and
padded as its attention expects. After it, only the new ones are written, in place, and each row's
next token is chosen.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from onnx2cudnn._generation.head import last_logits
from onnx2cudnn._generation.pages import PAGE
from onnx2cudnn._generation.sampling import Sampler, choose
from onnx2cudnn._importer.model import Block, OnnxNode
from onnx2cudnn._importer.state.spec import CacheSpec, Lengths
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.dims import equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn._ir.types import BOOL, INT32, INT64, Array, DType, Shape, TensorType
from onnx2cudnn._util.errors import UnsupportedError

# The wrapped graph's inputs. No name in a model's file starts as they do.
TOKENS = "\0tokens"  # [batch, new]. A negative one is still on the device, in NEWEST
SEEN = "\0seen"  # [batch]: how many tokens each row has before those
TABLE = "\0block table"  # [batch, pages], with room for the longest past
WINDOW_TABLE = "\0window's block table"  # the same for windowed layers, if there are any
LONGEST = "\0longest"  # only its shape is read: [the most that any row has seen]
READ_SLOTS, WRITE_SLOTS = "\0read slots", "\0write slots"  # [batch], in pools that are not paged
NEW_SLOTS = {table: f"{table}'s new slots" for table in (TABLE, WINDOW_TABLE)}  # [batch, new]
CHOSEN = "\0chosen"  # its result, [batch, 1]
_FED_TOKENS, _LOGITS = "\0fed tokens", "\0logits"

# Where shorter pasts are padded. With None, all rows of a batch have seen as many tokens.
Side: TypeAlias = Literal["left", "right", None]


class Pool(NamedTuple):
    """Holds a carried input for all requests: a slot for each token, or for each whole state."""

    past: str
    present: str
    axes: Shape  # of the input: its batch, and its tokens if it has any
    row: TensorType  # what a slot holds
    storage: DType
    window: int = 0  # the most tokens before its own that any token reads, if there is a limit

    @property
    def name(self) -> str:
        return f"\0{self.past}"

    @property
    def is_paged(self) -> bool:
        return len(self.axes) == 2

    @property
    def table(self) -> str | None:
        return (WINDOW_TABLE if self.window else TABLE) if self.is_paged else None

    @property
    def order(self) -> Shape:
        """The input's axes, as the pool has them."""
        rank = len(self.axes) + len(self.row.shape)
        return *self.axes, *(axis for axis in range(rank) if axis not in self.axes)

    def type(self, slots: int) -> CacheType:
        return CacheType(self.row.dtype, (slots, *self.row.shape), self.storage, 0)


# Each request's last choice, so that its next step can be queued before the host has seen that.
NEWEST = Pool("\0newest", CHOSEN, (0,), TensorType(INT64, (1,)), INT64)


class ModelInputs:
    """The inputs that a decoder may have, by name, for a batch whose pasts are padded."""

    NAMES = frozenset(
        """attention_mask cache_position input_ids logits_to_keep num_logits_to_keep position_ids
        use_cache_branch""".split()
    )

    def __init__(self, b: Tracer, tokens: Value, seen: Value, longest: int, side: Side) -> None:
        self._b, self._tokens, self._longest = b, tokens, longest
        seen, count = b.unsqueeze(seen, 1), tokens.shape[1]
        self._positions = b.add(seen, b.positions(tokens.shape, 1))
        self._padding = b.sub(longest, seen) if side == "left" else b.constant(0, INT64)
        self._ends = b.add(seen, count)

    def _mask(self) -> Value:
        b, columns = self._b, self._longest + self._tokens.shape[1]
        places = b.sub(b.positions((1, columns), 1), self._padding)
        return b.apply("and", b.apply("less_equal", 0, places), b.apply("less", places, self._ends))

    def input(self, info: TensorInfo) -> Value:
        b, count, shape = self._b, self._tokens.shape[1], info.shape or ()
        match info.name:
            case "input_ids":
                x = self._tokens
            case "attention_mask":
                x = self._mask()
            case "position_ids":  # a multimodal model has several, which are the same for text
                x = b.expand(self._positions, (*cast(Shape, shape[:-2]), *self._tokens.shape))
            case "cache_position":
                x = b.add(b.positions((count,), 0), self._longest)
            case "use_cache_branch":
                x = b.full((1,) * len(shape), bool(self._longest > 0), BOOL)
            case _:
                x = b.full((1,) * len(shape), 1, INT64)
        return b.cast(x, x.dtype if info.dtype is None else info.dtype)


def _inputs(
    b: Tracer, tokens: Value, seen: Value, longest: Value, *, fed: Sequence[TensorInfo], side: Side
) -> Sequence[Value]:
    return [*map(ModelInputs(b, tokens, seen, longest.size, side).input, fed)]


def _tokens(b: Tracer, given: Value, newest: Value) -> Sequence[Value]:
    if given.shape[1] > 1:
        return [given]
    return [b.where(b.apply("less", given, 0), b.apply("max", newest, 0), given)]


def _past_slots(
    b: Tracer, seen: Value, longest: Value, table: Value, *, side: Side
) -> Sequence[Value]:
    """[batch, longest], with slot 0 for padding."""
    (batch, pages), count, seen = table.shape, longest.size, b.unsqueeze(seen, 1)
    if count < 1:
        return [b.empty(TensorType(INT32, (batch, 0)))]
    within = b.positions((1, 1, PAGE), 2, INT32)
    places = b.add(b.mul(b.positions((1, pages, 1), 1, INT32), PAGE), within)
    is_token = b.apply("less", places, b.cast(b.unsqueeze(seen, 2), INT32))
    is_stored = b.apply("and", is_token, b.apply("less", 0, table := b.unsqueeze(table, 2)))
    slots = b.where(is_stored, b.add(b.mul(table, PAGE), within), 0)
    slots = b.reshape(slots, (batch, pages * PAGE))
    if side != "left":
        return [b.narrow(slots, 1, 0, count)]
    # Padding has negative places, which count from the end of the row, where there is no token.
    places = b.sub(b.positions((1, count), 1), b.sub(count, seen))
    return [b.emit(ops.GatherElements(1), slots, places)]


def _read(b: Tracer, cache: Value, slots: Value, *, pool: Pool) -> Sequence[Value]:
    rows = b.emit(ops.Gather(0), cache, slots)
    return [b.transpose(rows, map(pool.order.index, range(rows.rank)))]


def starts_of(slots: Array) -> Array:
    """As an append takes them: each less its own place among the new rows."""
    return (slots - np.arange(slots.size).reshape(slots.shape)).astype(INT32)


def _write(
    b: Tracer, cache: Value, slots: Value, present: Value, longest: Value, *, pool: Pool, side: Side
) -> Sequence[Value]:
    """The `slots` are as `starts_of` gives them."""
    new = present
    if pool.is_paged:
        new = _new_rows(b, present, pool.axes[1], longest.size, slots.shape[1], side)
    new = b.reshape(b.transpose(new, pool.order), (slots.size, *pool.row.shape))
    starts = b.reshape(slots, (slots.size,))
    written = b.emit(ops.Append(0, cache.shape[0], in_place=True), cache, new, starts)
    return [b.emit(ops.Keep(0), written, cache)]


def _new_rows(b: Tracer, present: Value, axis: int, longest: int, count: int, side: Side) -> Value:
    if not equal(present.shape[axis], longest + count):
        raise UnsupportedError("a Generator needs each cache to keep all its tokens")
    if longest < 1:
        return present
    op, inputs = present.op, present.node.inputs if present.node else ()
    if isinstance(op, ops.Cast):
        return b.cast(_new_rows(b, present.source, axis, longest, count, side), present.dtype)
    if side == ("left" if isinstance(op, ops.Append) else "right"):
        raise UnsupportedError("a Generator cannot tell where this cache's new tokens are")
    if isinstance(op, ops.Append | ops.Concat) and op.axis == axis:
        if equal(inputs[1].shape[axis], count):
            return inputs[1]
    return b.narrow(present, axis, longest, count)


def _node(
    lower: Callable[..., Sequence[Value]],
    inputs: Sequence[str],
    outputs: Sequence[str],
    **given: Any,
) -> OnnxNode:
    def lowering(b: Tracer, _: OnnxNode, items: list[Any]) -> Sequence[Value]:
        return lower(b, *items, **given)

    name = "generation of " + outputs[-1].removeprefix("\0")
    return OnnxNode(name, "Paging", tuple(inputs), tuple(outputs), {}, lowering)


def paged(
    main: Block,
    fed: Sequence[TensorInfo],
    pools: Sequence[Pool],
    logits: str,
    side: Side,
    sampler: Sampler,
) -> CacheSpec:
    tables = (TABLE, WINDOW_TABLE) if any(pool.window for pool in pools) else (TABLE,)
    past_slots = {table: f"{table}'s past slots" for table in tables}
    first = [_node(_past_slots, (SEEN, LONGEST, x), [past_slots[x]], side=side) for x in tables]
    following: dict[OnnxNode | None, list[OnnxNode]] = defaultdict(list)
    results = {pool.name: f"\0{pool.present}" for pool in pools}
    for pool in pools:
        read = past_slots[pool.table] if pool.table else READ_SLOTS
        write = NEW_SLOTS[pool.table] if pool.table else WRITE_SLOTS
        first.append(_node(_read, (pool.name, read), [pool.past], pool=pool))
        operands = pool.name, write, pool.present, LONGEST
        written = _node(_write, operands, [results[pool.name]], pool=pool, side=side)
        following[main.producer(pool.present)].append(written)
    nodes = (
        *first,
        _node(_tokens, (TOKENS, NEWEST.past), [_FED_TOKENS]),
        _node(_inputs, (_FED_TOKENS, SEEN, LONGEST), [x.name for x in fed], fed=fed, side=side),
        *(each for node in main.nodes for each in (node, *following[node])),
        _node(last_logits, (logits, TOKENS), [_LOGITS]),
        _node(choose, (_LOGITS, *sampler.inputs), [CHOSEN], ranked=sampler.ranked),
        *following[None],
    )
    caches: Mapping[str, str] = {x: name for name, y in results.items() for x in (name, y)}
    slots = READ_SLOTS, WRITE_SLOTS, *(NEW_SLOTS[table] for table in tables)
    block = dataclasses.replace(
        main,
        inputs=(TOKENS, SEEN, LONGEST, *tables, *slots, *sampler.inputs, *results),
        outputs=(CHOSEN, *results.values()),
        nodes=nodes,
        caches=caches,
        is_main=False,
        pruned_from=main.whole,
    )
    return CacheSpec(block, results, [CHOSEN], Lengths(past=[(LONGEST, 0)]))
