"""Wraps a decoder's graph, so that its past comes from pools and its new keys go back to them.

The model itself is unchanged. Before it, each row's tokens are gathered through a block table, and
padded as its attention expects. After it, only the new ones are written, in place.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from onnx2cudnn._generation.head import last_logits
from onnx2cudnn._generation.pages import PAGE
from onnx2cudnn._importer.model import Block, OnnxNode
from onnx2cudnn._importer.state.spec import CacheSpec, Lengths
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.dims import equal
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn._ir.types import BOOL, INT32, INT64, DType, Shape, TensorType, require
from onnx2cudnn._util.errors import UnsupportedError

# The wrapped graph's inputs. No name in a model's file starts as they do.
TOKENS = "\0tokens"  # [batch, new]
SEEN = "\0seen"  # [batch]: how many tokens each row has before those
TABLE = "\0block table"  # [batch, table_width(longest + new)]
WINDOW_TABLE = "\0window's block table"  # the same for windowed layers, if there are any
LONGEST = "\0longest"  # only its shape is read: [the most that any row has seen]
READ_SLOTS, WRITE_SLOTS = "\0read slots", "\0write slots"  # [batch], of recurrent states
LOGITS = "\0logits"  # [batch, vocab_size], of each row's last token

# Where shorter pasts are padded. With None, all rows of a batch have seen as many tokens.
Side: TypeAlias = Literal["left", "right", None]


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


class ModelInputs:
    """The inputs that a decoder may have, by name, for a batch whose pasts are padded."""

    NAMES = frozenset(
        """attention_mask cache_position input_ids logits_to_keep num_logits_to_keep position_ids
        use_cache_branch""".split()
    )

    def __init__(self, b: Tracer, tokens: Value, seen: Value, longest: int, side: Side) -> None:
        self._b, self._tokens, self._longest = b, tokens, longest
        seen, count = b.unsqueeze(seen, 1), tokens.shape[1]
        self.positions = b.add(seen, b.positions(tokens.shape, 1))
        self._padding = b.sub(longest, seen) if side == "left" else b.constant(0, INT64)
        self._seen, self._ends = seen, b.add(seen, count)

    def places(self, columns: int, limit: Value) -> tuple[Value, Value]:
        """Which token each column is, and whether that is one of those below `limit`."""
        b = self._b
        places = b.sub(b.positions((1, columns), 1), self._padding)
        bounds = b.apply("less_equal", 0, places), b.apply("less", places, limit)
        return places, b.apply("and", *bounds)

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


def _inputs(
    b: Tracer, tokens: Value, seen: Value, longest: Value, *, fed: Sequence[TensorInfo], side: Side
) -> Sequence[Value]:
    return [*map(ModelInputs(b, tokens, seen, longest.size, side).input, fed)]


def _slots(
    b: Tracer, tokens: Value, seen: Value, longest: Value, table: Value, *, side: Side
) -> Sequence[Value]:
    """Those of the past tokens, and of the new ones."""
    require(equal(table.shape[1], table_width(longest.size + tokens.shape[1])), "a wrong table")
    step = ModelInputs(b, tokens, seen, longest.size, side)

    def slots(places: Value) -> Value:
        pages = b.emit(ops.GatherElements(1), table, b.div(places, PAGE))
        return b.add(b.mul(pages, PAGE), b.cast(b.apply("mod", places, PAGE), INT32))

    past = b.empty(TensorType(INT32, (tokens.shape[0], 0)))
    if longest.size > 0:
        places, is_token = step.past_places()
        past = b.where(is_token, slots(b.where(is_token, places, 0)), 0)
    return past, slots(step.positions)


def _read(b: Tracer, cache: Value, slots: Value, *, pool: Pool) -> Sequence[Value]:
    rows = b.emit(ops.Gather(0), cache, slots)
    return [b.transpose(rows, map(pool.order.index, range(rows.rank)))]


def _write(
    b: Tracer, cache: Value, slots: Value, present: Value, longest: Value, *, pool: Pool, side: Side
) -> Sequence[Value]:
    new = present
    if pool.is_paged:
        new = _new_rows(b, present, pool.axes[1], longest.size, slots.shape[1], side)
    new = b.reshape(b.transpose(new, pool.order), (slots.size, *pool.row.shape))
    starts = b.sub(b.reshape(slots, (slots.size,)), b.positions((slots.size,), 0, slots.dtype))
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
    main: Block, fed: Sequence[TensorInfo], pools: Sequence[Pool], logits: str, side: Side
) -> CacheSpec:
    given = TOKENS, SEEN, LONGEST
    tables = (TABLE, WINDOW_TABLE) if any(pool.window for pool in pools) else (TABLE,)
    slots = {table: (f"{table}'s past slots", f"{table}'s new slots") for table in tables}
    first = [_node(_slots, (*given, table), slots[table], side=side) for table in tables]
    first.append(_node(_inputs, given, [x.name for x in fed], fed=fed, side=side))
    following: dict[OnnxNode | None, list[OnnxNode]] = defaultdict(list)
    results = {pool.name: f"\0{pool.present}" for pool in pools}
    for pool in pools:
        read, write = slots[pool.table] if pool.table else (READ_SLOTS, WRITE_SLOTS)
        first.append(_node(_read, (pool.name, read), [pool.past], pool=pool))
        operands = pool.name, write, pool.present, LONGEST
        written = _node(_write, operands, [results[pool.name]], pool=pool, side=side)
        following[main.producer(pool.present)].append(written)
    nodes = [each for node in main.nodes for each in (node, *following[node])]
    last = _node(last_logits, (logits, TOKENS), [LOGITS])
    caches: Mapping[str, str] = {x: name for name, y in results.items() for x in (name, y)}
    block = dataclasses.replace(
        main,
        inputs=(*given, *tables, READ_SLOTS, WRITE_SLOTS, *results),
        outputs=(LOGITS, *results.values()),
        nodes=(*first, *nodes, *following[None], last),
        caches=caches,
        is_main=False,
        pruned_from=main.whole,
    )
    return CacheSpec(block, results, [LOGITS], Lengths(past=[(LONGEST, 0)]))
