"""The public way to serve many callers from one session."""

from __future__ import annotations

import asyncio
import math
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from onnx2cudnn._api.inputs import check_count
from onnx2cudnn._api.session import Session
from onnx2cudnn._ir.types import Array
from onnx2cudnn._runtime.ranges import greatest
from onnx2cudnn._serving import rows
from onnx2cudnn._serving.admission import Admission, likely_signature
from onnx2cudnn._serving.awaiting import result_of
from onnx2cudnn._serving.callbacks import CallerFuture
from onnx2cudnn._serving.pool import WorkerPool
from onnx2cudnn._util.errors import Error, InputError, ModelError

_batchers: weakref.WeakSet[Batcher] = weakref.WeakSet()
# In a forked child: the parent's pools. Freeing their memory would call into the parent's GPU.
_inherited: list[WorkerPool] = []


class Batcher:
    """Runs requests together, joined along their first axis.

    It joins them only where the model's graph shows that no row affects another. A model that
    mixes its rows is an `InputError`. Where neither can be shown, requests run one at a time, with
    a warning. Requests of different lengths are padded, where the graph shows that to change no
    result. If only the first axis is open, it prepares the session for every size of batch.

    Args:
        session: It stays open when the batcher closes, and others may use it meanwhile.
        max_batch: The most rows in a batch. A request that has more runs alone.
        max_wait_ms: How long a request may wait for others.
        max_queued: The most requests that are unanswered. Beyond it, callers wait.
        assume_independent: Joins requests also where the graph does not tell.
    """

    __module__ = "onnx2cudnn"

    def __init__(
        self,
        session: Session,
        max_batch: int = 64,
        max_wait_ms: float = 1.0,
        max_queued: int = 1024,
        assume_independent: bool = False,
    ) -> None:
        if not isinstance(session, Session):
            raise InputError(f"a Batcher takes a Session, and this is a {type(session).__name__}")
        max_batch = check_count("max_batch", max_batch, "rows")
        max_queued = check_count("max_queued", max_queued, "requests")
        if not (isinstance(max_wait_ms, int | float) and 0 <= max_wait_ms < math.inf):
            raise InputError(f"max_wait_ms is {max_wait_ms!r}; give milliseconds, 0 or more")
        if not isinstance(assume_independent, bool):
            raise InputError(f"assume_independent is {assume_independent!r}; give True or False")
        session._lock.check_usable()
        rows.check_declarations(model := session._model)

        # An untuned bucket's products are a library's, which computes all its rows.
        def packs() -> bool:
            return bool(session._prepared) and session._engine.backends.packs(sys.maxsize)

        self._session = session
        self._admission = Admission(model, max_batch, assume_independent, packs)
        likely = likely_signature(model, greatest(next(iter(session._prepared), {})))
        self._prepare(self._admission.judge(likely, stacklevel=2).most_rows)

        self._settings, self._is_closed = (max_wait_ms / 1e3, max_queued), False
        self._starting = threading.Lock()
        self._pool: WorkerPool | None = None
        self._start()
        _batchers.add(self)

    def submit(self, inputs: Mapping[str, Any]) -> Future[dict[str, Array]]:
        """Queues a copy of the inputs. Whatever is wrong with them is the future's exception.

        The future's callbacks run on a thread of the batcher's, and may use the batcher.
        """
        future = CallerFuture()
        future.callbacks = (self._pool or self._start()).callbacks
        future.callbacks.hold_back()
        self._put(inputs, future, block=True)
        return future

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Gives what `session.run` would."""
        future: Future[dict[str, Array]] = Future()
        self._put(inputs, future, block=True)
        return future.result()

    async def run_async(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """As `run`. A full queue does not block the event loop."""
        future: Future[dict[str, Array]] = Future()
        if not self._put(inputs, future, block=False):
            await asyncio.to_thread(self._put, inputs, future, block=True)
        return await result_of(future)

    def stats(self) -> dict[str, int]:
        """The `requests`, `rows` and `batches` that have run, and the requests still `queued`."""
        if self._pool:
            return self._pool.queue.stats()
        return dict.fromkeys(("requests", "rows", "batches", "queued"), 0)

    def close(self) -> None:
        """Answers the requests that are queued, and takes no more."""
        with self._starting:
            self._is_closed = True
        if self._pool:
            self._finish.detach()
            self._pool.close()

    def __enter__(self) -> Batcher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _put(self, inputs: Mapping[str, Any], future: Future[Any], block: bool) -> bool:
        """False if it may not `block`, and would have to wait for room or for an analysis."""
        queue = (self._pool or self._start()).queue
        known = self._admission.terms
        if (terms := known.get(given := rows.signature_of(inputs))) is None:
            try:
                inputs = rows.checked_request(self._session._model, inputs)
                checked = rows.signature_of(inputs)
                signature = given if set(given) == set(checked) else checked
                if not (block or signature in known):
                    return False
                terms = known.get(signature) or self._admission.judge(signature, stacklevel=3)
            except InputError as error:
                future.set_exception(error)
                return True
        if terms.admits and not terms.admits(inputs):
            terms = terms.unpadded()._replace(most_rows=1)
        elif terms.padding and not terms.padding.admits(inputs, terms.length):
            terms = terms.unpadded()
        return queue.put(inputs, terms, future, block)

    def _prepare(self, most: int) -> None:
        shapes = {x.name: x.shape or (None, None) for x in self._session.inputs}
        if most > 1 and all(isinstance(n, int) for shape in shapes.values() for n in shape[1:]):
            ranges: Any = {name: ((1, most), *shape[1:]) for name, shape in shapes.items()}
            try:
                with warnings.catch_warnings():  # the caller gave no ranges, and can change none
                    warnings.filterwarnings("ignore", "axis .* is pinned")
                    self._session.prepare(ranges)
            except ModelError as error:
                raise rows.NotBatchable(f"it fails on {most} rows: {error}") from None

    def _start(self) -> WorkerPool:
        """A forked child has none of its parent's threads, and starts its own at first use."""
        with self._starting:
            if self._is_closed:
                raise Error("the batcher is closed; open a new one")
            if not self._pool:
                self._session._lock.check_usable()
                self._pool = WorkerPool(self._session, *self._settings)
                self._finish = weakref.finalize(self, self._pool.abandon)
            return self._pool

    def _after_fork(self) -> None:
        self._admission.after_fork()
        self._starting = threading.Lock()
        if self._pool:
            self._finish.detach()
            _inherited.append(self._pool)
            self._pool = None


def _after_fork() -> None:
    for batcher in _batchers:
        batcher._after_fork()


os.register_at_fork(after_in_child=_after_fork)
