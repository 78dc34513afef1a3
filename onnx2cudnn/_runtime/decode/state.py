"""Runs a model on what a state carries, such as KV caches. Each run is a transaction."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._importer.state.spec import CacheSpec, StateSpec
from onnx2cudnn._ir.types import BOOL, Array, DType, Shape
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.decode.step import DecodeStep, find_decode_step
from onnx2cudnn._runtime.devices.base import Datum, Tensor
from onnx2cudnn._runtime.exchange import Exchange, tensors_in
from onnx2cudnn._runtime.executor import Executor
from onnx2cudnn._runtime.kv_cache.journal import Journal, Lengths
from onnx2cudnn._runtime.kv_cache.store import KVCacheEntry, KVCacheStore
from onnx2cudnn._runtime.programs.variants import Variant
from onnx2cudnn._util.errors import InputError

_ZERO = bytes(8)


class Checkpoint(NamedTuple):
    """All that a state is between two runs: what it carries, and how to undo any writes to that."""

    carried: Mapping[str, Any]
    journal: Journal
    step: DecodeStep | None = None  # the fast path, if the last run has shown one
    # The inputs of the last run, fed and carried. They keep no memory on the device alive.
    last: Sequence[Mapping[str, Any]] = ()


class StateResult(NamedTuple):
    """What a run gives. It takes effect once `checkpoint` has become the runner's."""

    outputs: dict[str, Any]
    checkpoint: Checkpoint


class _JournallingExecutor(Executor):
    """Tells the journal of each write to a KV cache, before it is made."""

    def __init__(self, context: Context, store: KVCacheStore, journal: Journal) -> None:
        super().__init__(context, store)
        self._journal = journal

    def before_writing(self, variant: Variant, inputs: Sequence[Tensor]) -> None:
        finder = self.context.engine.write_finder(variant)
        operands = [self.read(inputs[position]) for position in finder.operands]
        self._journal.record(finder.writes(operands, variant.sizes))


class StateRunner:
    """Holds a state's KV caches and other carried tensors, and runs the model on them.

    A run is committed by one assignment, to `checkpoint`. One that ends in any other way needs no
    handler: whatever comes next first rolls it back.
    """

    def __init__(self, context: Context, spec: StateSpec, capacity: int | None) -> None:
        self._context, self.spec, self.capacity = context, spec, capacity
        declared = [x.dtype for x in spec.block.declared_inputs]
        self._may_take_flags = spec.block.caches and any(x is None or x == BOOL for x in declared)
        self.store = context.open_store()
        self.checkpoint = self._checkpoint({}, {})

    def _with_constant_flags(self, fed: Mapping[str, Any]) -> Mapping[str, Any]:
        """Makes flags such as `use_cache_branch` constants, so that their `If` folds away."""
        if not self._may_take_flags:
            return fed
        intern = self._context.engine.model.pool.intern
        return {name: intern(x) if _is_flag(x) else x for name, x in fed.items()}

    def replay(
        self, fed: Mapping[str, Datum], asked: CacheSpec, to_host: bool
    ) -> StateResult | None:
        """The fast path. None unless the last run has left a decode step that suits `fed`."""
        before, journal, step, _ = self.checkpoint
        if not step or step.spec is not asked:
            return None
        journal.roll_back()
        if not (
            found := step.run(self.store, journal, self._with_constant_flags(fed), before, to_host)
        ):
            return None
        outputs, carried = found
        self._check_capacity(carried, step.representatives)
        last = _light(fed), before
        return StateResult(outputs, self._checkpoint(carried, journal.new_lengths(), step, last))

    def last_inputs(self) -> dict[str, Any]:
        """As the last run had them, with zeros for what was on the device."""
        model, known = self._context.engine.model, ChainMap(*map(dict, self.checkpoint.last))
        given = self._with_constant_flags(known)
        return {x.name: given[x.name] for x in (*model.inputs, *model.defaulted) if x.name in given}

    def all_inputs(self, fed: Mapping[str, Datum]) -> dict[str, Datum]:
        """All of the model's inputs, in its order."""
        model, spec = self._context.engine.model, self.spec
        known = {**self.checkpoint.carried, **self._with_constant_flags(fed)}
        known |= {name: self._initial(name, fed) for name in spec.axes if name not in known}
        return {x.name: known[x.name] for x in (*model.inputs, *model.defaulted) if x.name in known}

    def execute(
        self, fed: Mapping[str, Datum], asked: CacheSpec, exchange: Exchange, on_device: bool
    ) -> StateResult:
        """The general path, as for a prefill. `asked` is its spec, perhaps with fewer outputs."""
        context, spec, inputs = self._context, self.spec, self.all_inputs(fed)
        journal = self.checkpoint.journal
        journal.roll_back()
        executor = _JournallingExecutor(context, self.store, journal)
        context.engine.before_run()
        outputs, carried = self.results(executor, inputs, not on_device, asked)
        context.engine.after_run()
        for name in spec.axes.keys() - fed.keys() - self.checkpoint.carried.keys():
            spec.axes[name].check_start(*(cast(Array, x[name]).shape for x in (inputs, carried)))
        self._check_capacity(carried, spec.axes)
        step = None
        stored = all(type(x) is KVCacheEntry and x.content is None for x in carried.values())
        if stored:
            step = find_decode_step(context, executor.last, asked, self._with_constant_flags(fed))
        # The caller gets no tensor that a state holds, and a state holds none of the caller's.
        shared = set(map(id, tensors_in(fed.values())))
        carried |= {
            name: exchange.hand_over(x, True, shared)
            for name, x in carried.items()
            if not isinstance(x, KVCacheEntry)
        }
        shared.update(map(id, inputs.values()))
        outputs = {name: exchange.hand_over(y, on_device, shared) for name, y in outputs.items()}
        last = [_light(inputs)]
        return StateResult(outputs, self._checkpoint(carried, journal.new_lengths(), step, last))

    def results(
        self,
        executor: Executor,
        inputs: dict[str, Datum],
        to_host: bool = False,
        asked: CacheSpec | None = None,
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The outputs that are given back, and by their inputs' names those that are carried."""
        spec, asked = self.spec, asked or self.spec
        block = asked.block
        computed = executor.run(block, inputs, to_host and bool(block.caches))
        results: dict[str, Any] = dict(zip(block.outputs, computed, strict=True))
        carried = {name: inputs.get(name) for name in (*spec.axes, *spec.constant)}
        for name, result in spec.results.items():
            axes, y = spec.axes.get(name), results[result]
            if not (axes and axes.is_placeholder(y.shape)):
                carried[name] = y
        return {name: results[name] for name in asked.given}, carried

    def copy(self) -> StateRunner:
        """An independent state with the same content. Tensors that nothing writes are shared."""
        before, journal, _, last = self.checkpoint
        with_room = self._context.with_room
        with_room(journal.roll_back)
        copies = {
            name: with_room(self.store.take_out, name, x) if isinstance(x, KVCacheEntry) else x
            for name, x in before.items()
        }
        twin = StateRunner(self._context, self.spec, self.capacity)
        twin.checkpoint = twin._checkpoint(copies, journal.lengths, last=last)
        return twin

    def reset(self) -> None:
        self.checkpoint = self._checkpoint({}, {})

    def close(self) -> None:
        self.reset()
        self._context.close_store(self.store)

    def _checkpoint(
        self,
        carried: Mapping[str, Any],
        lengths: Lengths,
        step: DecodeStep | None = None,
        last: Sequence[Mapping[str, Any]] = (),
    ) -> Checkpoint:
        return Checkpoint(carried, Journal(self.store, carried, lengths), step, last)

    def _check_capacity(self, carried: Mapping[str, Any], names: Collection[str]) -> None:
        if not self.capacity:
            return
        for name in filter(self.spec.growing.__contains__, names):
            shape = carried[name].shape
            for axis in self.spec.axes[name].growing:
                if axis < len(shape) and shape[axis] > self.capacity:
                    raise InputError(
                        f"{name!r} would grow to {shape[axis]}, past the state's capacity of "
                        f"{self.capacity}; reset the state, or give it more"
                    )

    def _initial(self, name: str, fed: Mapping[str, Any]) -> Array:
        """What a carried input is before the first run."""
        if initializer := self.spec.block.constants.get(name):
            return initializer.array
        return zeros(*self.spec.axes[name].first_type(fed))


def zeros(dtype: DType, shape: Shape) -> Array:
    """Zeros that take no memory, since a merged decoder's prefill ignores the cache it is given."""
    return np.ndarray(shape, dtype, _ZERO, strides=(0,) * len(shape))


def _light(inputs: Mapping[str, Any]) -> dict[str, Any]:
    light = dict(inputs)
    for name, x in inputs.items():
        if type(x) is DeviceArray:
            light[name] = zeros(x.dtype, x.shape)
        elif type(x) is KVCacheEntry:
            light[name] = KVCacheEntry(x.type)
    return light


def _is_flag(x: Any) -> bool:
    return type(x) is np.ndarray and x.dtype == BOOL and x.size == 1
