"""Takes what a state carries through one run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx2cudnn._compile.importer.carrying import Carrying
from onnx2cudnn._compile.importer.tracer import Symbolic
from onnx2cudnn._compile.pipeline import Entry
from onnx2cudnn._errors import InputError
from onnx2cudnn._ir.types import BOOL, Array, DType, Shape
from onnx2cudnn._runtime.cache_store import Held
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.continuation import Continuation, can_continue
from onnx2cudnn._runtime.control import Walker
from onnx2cudnn._runtime.loops import Datum
from onnx2cudnn._runtime.variants import Variant


class Advance(NamedTuple):
    """What a run gives. Nothing has changed until the carrier `commit`s it."""

    outputs: dict[str, Any]
    carried: dict[str, Any]
    continuation: Continuation | None


class _NotingWalker(Walker):
    last: Variant

    def variant(self, entry: Entry, symbolic: Symbolic) -> Variant:
        self.last = super().variant(entry, symbolic)
        return self.last


class Carrier:
    def __init__(self, context: Context, carrying: Carrying, capacity: int | None) -> None:
        self._context, self.carrying, self.capacity = context, carrying, capacity
        self.store = context.open_store()
        self.held: dict[str, Any] = {}
        self._continuation: Continuation | None = None

    def settled(self, fed: Mapping[str, Any]) -> dict[str, Any]:
        """With each flag as a constant, so that a merged decoder's branch needs no segment."""
        intern = self._context.engine.model.pool.intern
        return {
            name: intern(x) if self.carrying.block.caches and _is_flag(x) else x
            for name, x in fed.items()
        }

    def resume(self, fed: Mapping[str, Datum], to_host: bool) -> Advance | None:
        """The short way, if the last run has shown one that these inputs can take."""
        if not (continuation := self._continuation):
            return None
        found = continuation.run(self._context, self.store, self.settled(fed), self.held, to_host)
        if not found:
            return None
        self._check_capacity(found[1], continuation.examples)
        return Advance(*found, continuation)

    def live(self, fed: Mapping[str, Datum]) -> dict[str, Datum]:
        """All of the model's inputs, in its order."""
        model, carrying = self._context.engine.model, self.carrying
        known = {**self.held, **self.settled(fed)}
        known |= {name: self._start(name, fed) for name in carrying.axes if name not in known}
        return {x.name: known[x.name] for x in (*model.inputs, *model.defaulted) if x.name in known}

    def walk(self, fed: Mapping[str, Datum], to_host: bool) -> Advance:
        engine, carrying, live = self._context.engine, self.carrying, self.live(fed)
        walker = _NotingWalker(self._context, self.store)
        engine.before_run()
        outputs, carried = self.results(walker, live, to_host)
        engine.after_run()
        self._check_capacity(carried, carrying.axes)
        stored = all(type(x) is Held and x.content is None for x in carried.values())
        if not (stored and can_continue(walker.last, carrying)):
            return Advance(outputs, carried, None)
        return Advance(outputs, carried, Continuation(walker.last, carrying, self.settled(fed)))

    def results(
        self, walker: Walker, live: dict[str, Datum], to_host: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The outputs that are given back, and by their inputs' names those that are carried."""
        carrying, block = self.carrying, self.carrying.block
        computed = walker.run(block, live, to_host and bool(block.caches))
        results: dict[str, Any] = dict(zip(block.outputs, computed, strict=True))
        carried = {name: live.get(name) for name in (*carrying.axes, *carrying.constant)}
        # A merged decoder gives an empty tensor for a cache that it has left as it was.
        carried |= {x: results[y] for x, y in carrying.results.items() if 0 not in results[y].shape}
        return {name: results[name] for name in carrying.given}, carried

    def commit(self, advance: Advance) -> None:
        _, self.held, self._continuation = advance

    def reset(self) -> None:
        self.held, self._continuation = {}, None

    def close(self) -> None:
        self.reset()
        self._context.close_store(self.store)

    def _check_capacity(self, carried: Mapping[str, Any], names: Collection[str]) -> None:
        for name in filter(self.carrying.growing.__contains__, names) if self.capacity else ():
            sizes = dict(enumerate(carried[name].shape))
            length = max(sizes.get(axis, 0) for axis in self.carrying.axes[name].growing)
            if self.capacity and length > self.capacity:
                raise InputError(
                    f"{name!r} would grow to {length}, past the state's capacity of "
                    f"{self.capacity}; reset the state, or give it more"
                )

    def _start(self, name: str, fed: Mapping[str, Any]) -> Array:
        axes = self.carrying.axes[name]
        if axes.info.shape is None or axes.info.dtype is None:
            raise InputError(f"the model does not tell the first shape of {name!r}; feed it once")
        shape = [size if isinstance(size, int) else 0 for size in axes.info.shape]
        for axis, (source, its_axis) in axes.shared.items():
            shape[axis] = np.shape(fed[source])[its_axis]
        return zeros(axes.info.dtype, tuple(shape))


def zeros(dtype: DType, shape: Shape) -> Array:
    """They take no memory, since a merged decoder's first run is given a cache that it ignores."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _is_flag(x: Any) -> bool:
    return type(x) is np.ndarray and x.dtype == BOOL and x.size == 1
