"""Runs a block one segment at a time, with branches, loops and reads of sizes on the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from onnx2cudnn._compile.pipeline import Entry
from onnx2cudnn._importer.model import Block
from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.dims import Sizes
from onnx2cudnn._ir.segment import (
    Answers,
    CachePlace,
    Draw,
    Incoming,
    Place,
    Symbolic,
)
from onnx2cudnn._ir.tables import Table
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._runtime import control_flow
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.devices.base import Datum, Tensor
from onnx2cudnn._runtime.kv_cache.store import KVCacheEntry, KVCacheStore
from onnx2cudnn._runtime.programs.variants import Variant
from onnx2cudnn._runtime.signatures import signatures_of
from onnx2cudnn._util.errors import ModelError


def entry_of(
    block: Block, live: Mapping[str, Datum], position: int = 0, answers: Answers = ()
) -> Entry:
    """The key by which a segment is compiled: where it starts, and the types of what is live."""
    return Entry(block, position, signatures_of(live), answers)


class Executor:
    """The general path, which takes any model and any inputs.

    A subclass that watches or changes a run overrides any public method but `run`.
    """

    last: Variant  # that of the latest segment

    def __init__(self, context: Context, store: KVCacheStore | None = None) -> None:
        self.context, self._store = context, store

    def run(
        self, block: Block, live: dict[str, Datum], to_host: bool = False, symbolic: Symbolic = ()
    ) -> list[Datum]:
        """Runs a block on its inputs and captures, of whose sizes the `symbolic` ones will vary."""
        try:
            return self._segments(block, live, to_host, symbolic)
        finally:
            if block.whole is self.context.engine.model.main:
                self.context.forget_invariants()

    def _segments(
        self, block: Block, live: dict[str, Datum], to_host: bool, symbolic: Symbolic
    ) -> list[Datum]:
        position, answers = 0, cast(Answers, ())
        pool = self.context.engine.model.pool
        while True:
            entry = entry_of(block, live, position, answers)
            variant = self.last = self.context.with_room(self.variant, entry, symbolic)
            segment, found = variant.segment, _Places(live, variant.sizes, pool)
            position, symbolic = segment.end, segment.symbolic
            finished = position == len(block.nodes)
            if segment.computes:
                inputs = [*map(found.source, segment.sources)]
                found.results = self.context.with_room(
                    self.execute, variant, inputs, to_host and finished
                )
            live = {name: found.datum(place) for name, place in segment.live.items()}
            if finished:
                return [live.get(name, block.constants.get(name)) for name in block.outputs]
            if segment.questions:
                asked = (
                    (n, found.tensor(place))
                    for n, place in (*segment.answers, *segment.questions.items())
                )
                answers = tuple((ordinal, pool.intern(self.read(x))) for ordinal, x in asked)
            elif not block.nodes[position].is_host_driven:
                answers = ()
            else:
                node = block.nodes[position]
                scope = {name: live.get(name, block.constants.get(name)) for name in node.reads}
                live |= zip(
                    node.outputs, control_flow.run_stepwise(self, node, scope), strict=False
                )
                position, answers = position + 1, ()

    def variant(self, entry: Entry, symbolic: Symbolic) -> Variant:
        return self.context.engine.variant(entry, symbolic)

    def execute(
        self, variant: Variant, inputs: Sequence[Tensor], to_host: bool
    ) -> Sequence[Tensor]:
        binding, program = self.context.binding(variant, self._store), variant.linked
        if not self._store:
            return binding.run(inputs, to_host, variant.extent)
        fed: list[Any] = list(inputs)
        for position, _, _ in reversed(program.caches):
            source = cast(Incoming, variant.segment.sources[position])
            self._store.take_in(source.name, fed.pop(position))
        if program.appended:
            self.before_writing(variant, fed)
        kept = sum(type(place) is CachePlace for place in variant.segment.live.values())
        to_host = to_host and kept == len(program.appended)
        results: list[Any] = list(binding.run(fed, to_host, variant.extent))
        for position, (dtype, shape) in program.appended.items():
            grown = variant.sizes.shape(shape) if variant.sizes else shape
            results.insert(position, TensorType(dtype, grown))
        return results

    def before_writing(self, variant: Variant, inputs: Sequence[Tensor]) -> None:
        """Called before a program writes to KV caches in place. `inputs` leave those out."""

    def read(self, datum: Datum) -> Array:
        """Numbers that a shape, a branch or a loop's length depends on."""
        if datum is None or isinstance(datum, list):
            raise ModelError("a sequence or an empty optional stands where a tensor is needed")
        return datum.array if isinstance(datum, Constant) else self.context.device.to_host(datum)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return self.context.with_room(self.context.device.stack, tensors)

    def may_repeat(self) -> bool:
        return True


class _Places:
    """Resolves a segment's places to data: its inputs, and given `results`, its live values."""

    def __init__(self, live: Mapping[str, Datum], sizes: Sizes | None, pool: ConstantPool) -> None:
        self._live, self._sizes, self._pool = live, sizes, pool
        self.results: Sequence[Tensor] = ()

    def source(self, place: Incoming | Draw | Table) -> Tensor:
        if isinstance(place, Incoming):
            found: Any = self._live[place.name]
            return cast(Tensor, found if place.element is None else found[place.element])
        if isinstance(place, Draw):
            return place.key()
        assert self._sizes
        return place.at(self._sizes)

    def tensor(self, place: Place) -> Tensor | Constant:
        assert not isinstance(place, CachePlace)
        if isinstance(place, int):
            return self.results[place]
        if isinstance(place, Constant):
            return place
        if isinstance(place, Table) and place.is_listing:  # the next segment may need its numbers
            return self._pool.intern(cast(Array, self.source(place)))
        return self.source(place)

    def datum(self, place: Place | list[Place] | None) -> Datum:
        if isinstance(place, list):
            return [*map(self.tensor, place)]
        if isinstance(place, CachePlace):
            result = self.results[place.position]
            type = CacheType(place.dtype, result.shape, result.dtype, place.axis)
            # A KV cache that grew in place has no result but its new type.
            return cast(
                Datum, KVCacheEntry(type, None if isinstance(result, TensorType) else result)
            )
        return None if place is None else self.tensor(place)
