"""Awaits a worker's answers on an event loop, which is woken once for a whole batch of them."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")


class _Answered:
    """The waiters of one loop that it has yet to resume."""

    def __init__(self) -> None:
        self._lock, self._waiters = threading.Lock(), list[asyncio.Future[None]]()

    def add(self, waiter: asyncio.Future[None]) -> None:
        with self._lock:
            self._waiters.append(waiter)
            is_first = len(self._waiters) == 1
        if is_first:
            with suppress(RuntimeError):  # the loop has closed
                waiter.get_loop().call_soon_threadsafe(self._resume)

    def _resume(self) -> None:
        with self._lock:
            waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


_answered: WeakKeyDictionary[asyncio.AbstractEventLoop, _Answered] = WeakKeyDictionary()


async def result_of(future: Future[T]) -> T:
    """As `asyncio.wrap_future`, whose system call for each answer also hands over the GIL."""
    loop = asyncio.get_running_loop()
    answered = _answered.get(loop) or _answered.setdefault(loop, _Answered())
    waiter: asyncio.Future[None] = loop.create_future()
    future.add_done_callback(lambda _: None if waiter.done() else answered.add(waiter))
    try:
        await waiter
    finally:
        future.cancel()
    return future.result()
