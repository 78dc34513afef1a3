"""Runs the callbacks of callers' futures on a thread of their own.

A callback may submit to a full queue, or wait for another answer. On a worker it would then wait
for itself.
"""

from __future__ import annotations

import functools
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias

Callback: TypeAlias = Callable[[Future[Any]], object]

# The longest that a caller is held back for slow callbacks, one of which may be waiting for it.
_PATIENCE_SECONDS = 0.1


class Callbacks(threading.Thread):
    """They run one at a time, in the order of their futures' answers."""

    def __init__(self, most_pending: int) -> None:
        super().__init__(name="onnx2cudnn callbacks", daemon=True)
        self._most_pending = most_pending
        self._pending: deque[tuple[Callback, Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._is_closed = False

    def defer(self, callback: Callback, future: Future[Any]) -> None:
        with self._changed:
            if not self._is_closed:
                self._pending.append((callback, future))
                if len(self._pending) == 1:
                    self._changed.notify_all()
                return
        callback(future)

    def hold_back(self) -> None:
        """Slows a caller down while callbacks lag, since each holds a result in memory."""
        if len(self._pending) >= self._most_pending and threading.current_thread() is not self:
            with self._changed:
                self._changed.wait_for(
                    lambda: len(self._pending) < self._most_pending, _PATIENCE_SECONDS
                )

    def run(self) -> None:
        while self._has_more():
            self._call(*self._pending.popleft())
            if len(self._pending) == self._most_pending // 2:
                with self._changed:
                    self._changed.notify_all()

    def close(self) -> None:
        """What is pending still runs."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _has_more(self) -> bool:
        if not self._pending:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._is_closed)
        return bool(self._pending)

    @staticmethod
    def _call(callback: Callback, future: Future[Any]) -> None:
        try:
            callback(future)
        except BaseException:  # even SystemExit, which would end the thread
            logging.getLogger("concurrent.futures").exception("a callback of %r failed", future)


class CallerFuture(Future[Any]):
    """A future whose callbacks never run on the worker that answers it."""

    callbacks: Callbacks

    def add_done_callback(self, fn: Callback) -> None:
        deferred = fn if self.done() else functools.partial(self.callbacks.defer, fn)
        super().add_done_callback(deferred)

    def on_cancel(self, notify: Callable[[], object]) -> None:
        """Calls `notify` at once, on the thread that cancels."""
        super().add_done_callback(lambda future: future.cancelled() and notify())
