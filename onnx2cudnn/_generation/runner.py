"""Runs batches on a session's device, over the pools that it holds there."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from onnx2cudnn._api.session import Session
from onnx2cudnn._generation import paging
from onnx2cudnn._generation.decoder import Decoder
from onnx2cudnn._generation.pages import PAGE, first_in_window
from onnx2cudnn._generation.sampling import sampler
from onnx2cudnn._generation.scheduler import Batch, Limits
from onnx2cudnn._ir.segment import Symbolic
from onnx2cudnn._ir.types import UINT8, Array
from onnx2cudnn._runtime.decode.state import zeros
from onnx2cudnn._runtime.decode.step import DecodeStep, find_decode_step
from onnx2cudnn._runtime.devices.base import Tensor
from onnx2cudnn._runtime.executor import Executor
from onnx2cudnn._runtime.kv_cache.journal import Journal
from onnx2cudnn._runtime.kv_cache.store import KVCacheEntry


class Feeds:
    """A batch's inputs. Only its tokens have to wait for the batch before it."""

    def __init__(self, batch: Batch, window: int) -> None:
        self.batch, (requests, seen, read, write) = batch, zip(*batch.rows, strict=True)
        longest = max(seen)
        table = np.zeros((len(seen), width := paging.table_width(longest + batch.length)), np.int32)
        for row, request in zip(table, requests, strict=True):
            row[: len(request.pages)] = request.pages[:width]
        self._inputs: dict[str, Array] = {
            paging.SEEN: np.array(seen, np.int64),
            paging.TABLE: table,
            paging.LONGEST: zeros(UINT8, (longest,)),
            paging.READ_SLOTS: np.array(read, np.int32),
            paging.WRITE_SLOTS: np.array(write, np.int32),
        }
        if window:
            table = self._inputs[paging.WINDOW_TABLE] = np.zeros_like(table)
            for row, request, count in zip(table, requests, seen, strict=True):
                # By the time that this runs, an earlier page may be another request's.
                first = first_in_window(count, window)
                row[first : len(request.window_pages)] = request.window_pages[first:width]
        positions = [start + batch.length for start in seen]
        self.sampler = sampler([request.sampling for request in requests], positions)

    def inputs(self) -> dict[str, Array]:
        rows, length = self.batch
        tokens = [row.request.tokens[row.seen : row.seen + length] for row in rows]
        return {paging.TOKENS: np.array(tokens, np.int64), **self._inputs}


class Runner:
    """A run writes only slots that no other reads yet, so one that fails can simply be repeated."""

    def __init__(self, session: Session, decoder: Decoder, limits: Limits) -> None:
        self._session, self._context = session, session._context
        slots = {
            paging.TABLE: (limits.pages + 1) * PAGE,
            paging.WINDOW_TABLE: (limits.window_pages + 1) * PAGE,
            None: 2 * limits.running + 1,
        }
        self._spec = decoder.spec_for(tuple(slots.values()))
        self._pools = {x.name: KVCacheEntry(x.type(slots[x.table])) for x in decoder.pools}
        self._steps: dict[bool, DecodeStep | None] = {}  # the latest for one token, and for more
        session._lock.call(self._open)

    def _open(self) -> None:
        self._context.engine.state_specs.add(self._spec)
        self._store = self._context.new_store()
        self._journal = Journal(self._store, {}, {})  # which stays empty
        try:
            for name, x in self._pools.items():
                self._context.with_room(self._store.address, name, x.type.length * x.type.row_bytes)
        except BaseException:
            self._store.close()
            raise

    def run(self, feeds: Feeds, meanwhile: Callable[[], None]) -> list[int]:
        """Each row's choice of token. `meanwhile` is called while the device works."""

        def chosen() -> list[int]:
            tokens = self._context.with_room(self._launch, feeds)
            meanwhile()
            on_host = self._context.device.to_host(tokens)
            self._session._exchange.finish()
            return cast(list[int], on_host.ravel().tolist())

        return self._session._lock.call(chosen)

    def _launch(self, feeds: Feeds) -> Tensor:
        block, settings = feeds.sampler
        live: dict[str, Any] = {"logits": self._logits(feeds), **settings}
        (tokens,) = Executor(self._context).run(block, live, symbolic=_batch_axes(live))
        return cast(Tensor, tokens)

    def _logits(self, feeds: Feeds) -> Any:
        context, inputs, is_step = self._context, feeds.inputs(), feeds.batch.length == 1
        if step := self._steps.get(is_step):
            if found := step.run(self._store, self._journal, inputs, self._pools, to_host=False):
                return found[0][paging.LOGITS]
        executor = Executor(context, self._store)
        tables = ((x, 1, "pages") for x in (paging.TABLE, paging.WINDOW_TABLE) if x in inputs)
        lengths = (paging.TOKENS, 1, "new"), *tables, (paging.LONGEST, 0, "past")
        rows = _batch_axes({name: x for name, x in inputs.items() if name != paging.LONGEST})
        context.engine.before_run()
        live: dict[str, Any] = {**inputs, **self._pools}
        logits, *_ = executor.run(self._spec.block, live, symbolic=rows + lengths)
        self._steps[is_step] = find_decode_step(context, executor.last, self._spec, inputs)
        return logits

    def close(self) -> None:
        self._steps.clear()
        self._session._lock.call_if_open(self._store.close)


def _batch_axes(inputs: Mapping[str, Any]) -> Symbolic:
    return tuple((name, 0, "batch") for name in inputs)
