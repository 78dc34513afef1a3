"""Takes what a state carries through one run, as a transaction."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from onnx2cudnn._compile.pipeline import Entry
from onnx2cudnn._importer.state.spec import StateSpec
from onnx2cudnn._importer.tracing.segment import Symbolic
from onnx2cudnn._ir.types import BOOL, Array, DType, Shape
from onnx2cudnn._runtime.cache_store import CacheStore, Held
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.continuation import Continuation, can_continue
from onnx2cudnn._runtime.control import Walker
from onnx2cudnn._runtime.devices.base import Tensor
from onnx2cudnn._runtime.exchange import Exchange, tensors_in
from onnx2cudnn._runtime.journal import Journal, Lengths
from onnx2cudnn._runtime.loops import Datum
from onnx2cudnn._runtime.variants import Variant
from onnx2cudnn._util.errors import InputError


class Checkpoint(NamedTuple):
    """All that a state is between two runs: what it carries, and how to undo any writes to that."""

    held: Mapping[str, Any]
    journal: Journal
    continuation: Continuation | None = None


class Advance(NamedTuple):
    """What a run gives. It takes effect once `checkpoint` has become the carrier's."""

    outputs: dict[str, Any]
    checkpoint: Checkpoint


class _JournalledWalker(Walker):
    last: Variant

    def __init__(self, context: Context, store: CacheStore, journal: Journal) -> None:
        super().__init__(context, store)
        self._journal = journal

    def variant(self, entry: Entry, symbolic: Symbolic) -> Variant:
        self.last = super().variant(entry, symbolic)
        return self.last

    def before_writing(self, variant: Variant, inputs: Sequence[Tensor]) -> None:
        finder = self.context.write_finder(variant)
        operands = [self.read(inputs[position]) for position in finder.operands]
        self._journal.record(finder.writes(operands, variant.sizes))


class StateRunner:
    """A run is committed by one assignment, to `checkpoint`.

    One that ends in any other way needs no handler: whatever comes next first rolls it back.
    """

    def __init__(self, context: Context, carrying: StateSpec, capacity: int | None) -> None:
        self._context, self.carrying, self.capacity = context, carrying, capacity
        declared = [x.dtype for x in carrying.block.declared_inputs]
        self._may_take_flags = carrying.block.caches and any(
            x is None or x == BOOL for x in declared
        )
        self.store = context.open_store()
        self.checkpoint = self._checkpoint({}, {})

    def settled(self, fed: Mapping[str, Any]) -> Mapping[str, Any]:
        """With each flag as a constant, so that a merged decoder's branch needs no segment."""
        if not self._may_take_flags:
            return fed
        intern = self._context.engine.model.pool.intern
        return {name: intern(x) if _is_flag(x) else x for name, x in fed.items()}

    def resume(self, fed: Mapping[str, Datum], to_host: bool) -> Advance | None:
        """The short way, if the last run has shown one that these inputs can take."""
        held, journal, continuation = self.checkpoint
        if not continuation:
            return None
        journal.roll_back()
        if not (found := continuation.run(self.store, journal, self.settled(fed), held, to_host)):
            return None
        outputs, carried = found
        self._check_capacity(carried, continuation.examples)
        return Advance(outputs, self._checkpoint(carried, journal.new_lengths(), continuation))

    def live(self, fed: Mapping[str, Datum]) -> dict[str, Datum]:
        """All of the model's inputs, in its order."""
        model, carrying = self._context.engine.model, self.carrying
        known = {**self.checkpoint.held, **self.settled(fed)}
        known |= {name: self._start(name, fed) for name in carrying.axes if name not in known}
        return {x.name: known[x.name] for x in (*model.inputs, *model.defaulted) if x.name in known}

    def walk(self, fed: Mapping[str, Datum], exchange: Exchange, on_device: bool) -> Advance:
        """The long way, which takes any inputs."""
        context, carrying, live = self._context, self.carrying, self.live(fed)
        journal = self.checkpoint.journal
        journal.roll_back()
        walker = _JournalledWalker(context, self.store, journal)
        context.engine.before_run()
        outputs, carried = self.results(walker, live, not on_device)
        context.engine.after_run()
        for name in carrying.axes.keys() - fed.keys() - self.checkpoint.held.keys():
            carrying.axes[name].check_start(*(cast(Array, x[name]).shape for x in (live, carried)))
        self._check_capacity(carried, carrying.axes)
        continuation = None
        stored = all(type(x) is Held and x.content is None for x in carried.values())
        if stored and can_continue(walker.last, carrying):
            continuation = Continuation(context, walker.last, carrying, self.settled(fed))
        # The caller gets no tensor that a state holds, and a state holds none of the caller's.
        shared = set(map(id, tensors_in(fed.values())))
        carried |= {
            name: exchange.hand_over(x, True, shared)
            for name, x in carried.items()
            if not isinstance(x, Held)
        }
        shared.update(map(id, live.values()))
        outputs = {name: exchange.hand_over(y, on_device, shared) for name, y in outputs.items()}
        return Advance(outputs, self._checkpoint(carried, journal.new_lengths(), continuation))

    def results(
        self, walker: Walker, live: dict[str, Datum], to_host: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The outputs that are given back, and by their inputs' names those that are carried."""
        carrying, block = self.carrying, self.carrying.block
        computed = walker.run(block, live, to_host and bool(block.caches))
        results: dict[str, Any] = dict(zip(block.outputs, computed, strict=True))
        carried = {name: live.get(name) for name in (*carrying.axes, *carrying.constant)}
        for name, result in carrying.results.items():
            axes, y = carrying.axes.get(name), results[result]
            if not (axes and axes.is_placeholder(y.shape)):
                carried[name] = y
        return {name: results[name] for name in carrying.given}, carried

    def copy(self) -> StateRunner:
        """One that goes on from here by itself. Tensors that nothing writes are shared."""
        held, journal, _ = self.checkpoint
        journal.roll_back()
        copies = {
            name: self.store.take_out(name, x) if isinstance(x, Held) else x
            for name, x in held.items()
        }
        twin = StateRunner(self._context, self.carrying, self.capacity)
        twin.checkpoint = twin._checkpoint(copies, journal.lengths)
        return twin

    def reset(self) -> None:
        self.checkpoint = self._checkpoint({}, {})

    def close(self) -> None:
        self.reset()
        self._context.close_store(self.store)

    def _checkpoint(
        self, held: Mapping[str, Any], lengths: Lengths, continuation: Continuation | None = None
    ) -> Checkpoint:
        return Checkpoint(held, Journal(self.store, held, lengths), continuation)

    def _check_capacity(self, carried: Mapping[str, Any], names: Collection[str]) -> None:
        if not self.capacity:
            return
        for name in filter(self.carrying.growing.__contains__, names):
            shape = carried[name].shape
            for axis in self.carrying.axes[name].growing:
                if axis < len(shape) and shape[axis] > self.capacity:
                    raise InputError(
                        f"{name!r} would grow to {shape[axis]}, past the state's capacity of "
                        f"{self.capacity}; reset the state, or give it more"
                    )

    def _start(self, name: str, fed: Mapping[str, Any]) -> Array:
        if initializer := self.carrying.block.constants.get(name):
            return initializer.array
        return zeros(*self.carrying.axes[name].first_type(fed))


def zeros(dtype: DType, shape: Shape) -> Array:
    """They take no memory, since a merged decoder's first run is given a cache that it ignores."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _is_flag(x: Any) -> bool:
    return type(x) is np.ndarray and x.dtype == BOOL and x.size == 1
