"""Long work as a generator, so that it can be done at once or a little at a time."""

from __future__ import annotations

import time
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import closing
from typing import Any, Generic, TypeAlias, TypeVar

from onnx2cudnn._util.turns import pause

T = TypeVar("T")

# It yields wherever it can pause, and yields a future before it would wait for one.
Work: TypeAlias = Generator[Future[Any] | None, None, T]


def finish(work: Work[T]) -> T:
    with closing(work):
        try:
            while True:
                pause(next(work))
        except StopIteration as end:
            result: T = end.value
            return result


class Sliced(Generic[T]):
    """Work that goes on a few milliseconds at a time, between runs."""

    def __init__(self, work: Work[T]) -> None:
        self._work = work
        self._awaited: Future[Any] | None = None

    def advance(self, seconds: float) -> T | None:
        """Works for about so long, and waits for no other thread. Gives the result at the end."""
        deadline = time.perf_counter() + seconds
        while self._awaited is None or self._awaited.done():
            try:
                self._awaited = next(self._work)
            except StopIteration as end:
                result: T = end.value
                return result
            if time.perf_counter() >= deadline:
                break
        return None

    def close(self) -> None:
        self._work.close()
