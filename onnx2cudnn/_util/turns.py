"""A session's lock, which long work such as tuning lends to other threads' runs."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, TypeVarTuple

R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")

_TURN_SECONDS = 0.01
_SECONDS_TO_WAKE = 1e-4  # for a thread that waits for a lock


class Turns:
    """A run passes the `gate`, and then holds the `lock`.

    Locks are not fair, so long work shuts the gate to get its turn back from a busy thread.
    """

    def __init__(self) -> None:
        self.gate, self.lock = threading.Lock(), threading.Lock()
        self.long_work = threading.Lock()  # held to the end, pauses included
        self.waiting: set[int] = set()  # the threads that want the lock

    def take(self, work: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
        """Does `work` with the lock held."""
        thread = threading.get_ident()
        try:
            self.waiting.add(thread)
            with self.lock:
                self.waiting.discard(thread)
                return work(*arguments)
        finally:
            self.waiting.discard(thread)

    @contextmanager
    def shared(self, before_pause: Callable[[], None]) -> Iterator[None]:
        """For a thread that holds the lock. It lends that to others wherever it calls `pause`."""
        token = _lender.set(_Lender(self, before_pause))
        try:
            yield
        finally:
            _lender.reset(token)


class _Lender:
    def __init__(self, turns: Turns, before_pause: Callable[[], None]) -> None:
        self._turns, self._before_pause = turns, before_pause
        self._turn_began = time.perf_counter()

    def pause(self, awaited: Future[Any] | None) -> None:
        is_waiting = awaited is not None and not awaited.done()
        if not is_waiting and time.perf_counter() - self._turn_began < _TURN_SECONDS:
            return
        self._before_pause()
        self._turns.lock.release()
        try:
            if awaited and is_waiting:
                wait([awaited])
            else:
                time.sleep(_SECONDS_TO_WAKE)
                if self._turns.lock.locked():
                    time.sleep(_TURN_SECONDS)
        finally:
            self._take_back()

    def _take_back(self) -> None:
        try:
            self._turns.waiting.add(threading.get_ident())
            with self._turns.gate:
                self._turns.lock.acquire()
        except KeyboardInterrupt:  # the callers are going to release it
            self._take_back()
            raise
        self._turns.waiting.discard(threading.get_ident())
        self._turn_began = time.perf_counter()


_lender: ContextVar[_Lender | None] = ContextVar("lender", default=None)


def pause(awaited: Future[Any] | None = None) -> None:
    """Marks a point where other runs may come between, also for as long as `awaited` takes."""
    if lender := _lender.get():
        lender.pause(awaited)
