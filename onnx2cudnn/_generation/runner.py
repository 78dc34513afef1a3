"""Runs batches on a session's device, over the pools that it holds there."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from onnx2cudnn._api.session import Session
from onnx2cudnn._backends.effort import GENERIC
from onnx2cudnn._generation import paging
from onnx2cudnn._generation.decoder import Decoder
from onnx2cudnn._generation.feeds import feeds, varying
from onnx2cudnn._generation.pages import PAGE
from onnx2cudnn._generation.sampling import Sampler
from onnx2cudnn._generation.scheduler import Batch, Limits, slots_for
from onnx2cudnn._importer.state.spec import CacheSpec
from onnx2cudnn._ir.dims import coarse_rung_of, rung_of
from onnx2cudnn._ir.types import Array
from onnx2cudnn._runtime.decode.step import DecodeStep, find_decode_step
from onnx2cudnn._runtime.executor import Executor, entry_of
from onnx2cudnn._runtime.kv_cache.journal import Journal
from onnx2cudnn._runtime.kv_cache.store import KVCacheEntry
from onnx2cudnn._util.errors import Error

R = TypeVar("R")


class Runner:
    """A run writes only slots that no earlier one reads, so those that fail can be repeated."""

    def __init__(self, session: Session, decoder: Decoder, limits: Limits) -> None:
        self._session, self._context = session, session._context
        self._decoder, self._window = decoder, limits.window
        slots = {
            paging.TABLE: (limits.pages + 1) * PAGE,
            paging.WINDOW_TABLE: (limits.window_pages + 1) * PAGE,
            None: slots_for(limits.running),
        }
        self._sizes, pools = tuple(slots.values()), (*decoder.pools, paging.NEWEST)
        self._pools = {x.name: KVCacheEntry(x.type(slots[x.table])) for x in pools}
        self._steps: dict[Hashable, DecodeStep | None] = {}  # by sampler and bucket
        session._lock.call(self._open)

    def _open(self) -> None:
        self._store = self._context.new_store()
        self._journal = Journal(self._store, {}, {})  # which stays empty
        try:
            for name, x in self._pools.items():
                self._context.with_room(self._store.address, name, x.type.length * x.type.row_bytes)
        except BaseException:
            self._store.close()
            raise

    def in_turn(self, work: Callable[[], R]) -> R:
        """Only `work` may `launch`. No other thread can then meet a fault of its batches."""

        def finished() -> R:
            result = work()
            self._session._exchange.finish()
            return result

        return self._session._lock.call(finished)

    @property
    def is_wanted(self) -> bool:
        return self._session._lock.is_wanted

    def launch(self, batch: Batch) -> Callable[[], list[int]]:
        """Queues a batch. The function waits for each row's choice of token."""
        chosen = self._context.with_room(self._chosen, *feeds(batch, self._window))
        arrived = self._context.device.to_host_later(chosen)
        return lambda: arrived().ravel().tolist()

    def run(self, batch: Batch) -> list[int]:
        return self.in_turn(lambda: self.launch(batch)())

    def compile_for(self, batches: Sequence[Batch]) -> None:
        """They must all have one sampler."""

        def compile_all() -> None:
            fed = [feeds(batch, self._window) for batch in batches]
            block, symbolic = self._spec(fed[0][0]).block, varying(fed[0][1])
            entries = [entry_of(block, self._live(inputs)) for _, inputs in fed]
            self._context.with_room(self._context.engine.choose_ahead, entries, symbolic, GENERIC)

        self._session._lock.call_between_runs(compile_all)

    def _live(self, inputs: dict[str, Array]) -> dict[str, Any]:
        if not self._pools:
            raise Error("the generator is closed; open a new one")
        return {**inputs, **self._pools}

    def _chosen(self, sampler: Sampler, inputs: dict[str, Array]) -> Any:
        context, longest = self._context, inputs[paging.LONGEST].size
        past = coarse_rung_of(longest) if longest else 0
        key = sampler, past, *map(rung_of, inputs[paging.TOKENS].shape)
        if step := self._steps.get(key):
            if found := step.run(self._store, self._journal, inputs, self._pools, to_host=False):
                return found[0][paging.CHOSEN]
        executor, spec = Executor(context, self._store), self._spec(sampler)
        context.engine.before_run()
        chosen, *_ = executor.run(spec.block, self._live(inputs), symbolic=varying(inputs))
        self._steps[key] = find_decode_step(context, executor.last, spec, inputs)
        return chosen

    def _spec(self, sampler: Sampler) -> CacheSpec:
        self._context.engine.state_specs.add(spec := self._decoder.spec_for(self._sizes, sampler))
        return spec

    def close(self) -> None:
        self._session._lock.call_if_open(self._close)
        self._steps.clear()

    def _close(self) -> None:
        self._steps.clear()
        self._pools.clear()
        self._store.close()
