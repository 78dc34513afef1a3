"""Admits one thread at a time to a session, with its device current."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Literal, TypeVar, TypeVarTuple

from onnx2cudnn._runtime.devices.base import Device
from onnx2cudnn._util.errors import DeviceError, Error
from onnx2cudnn._util.turns import Turns

R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")

_locks: weakref.WeakSet[SessionLock] = weakref.WeakSet()


def out_of_host_memory(error: MemoryError) -> Error:
    return Error(f"out of host memory: {error}".removesuffix(": "))


class SessionLock:
    """Every use of a session's engine or device goes through it. `abandon` follows each failure.

    It takes functions, since a context manager would add to the time of each run.
    """

    def __init__(self, device: Device, abandon: Callable[[], None]) -> None:
        self._device, self._abandon, self._turns = device, abandon, Turns()
        self.status: Literal["open", "closed", "forked"] = "open"
        _locks.add(self)

    def check_usable(self) -> None:
        if self.status == "closed":
            raise Error("the session is closed; open a new one")
        if self.status == "forked":
            raise DeviceError("a GPU session does not survive a fork; use the 'spawn' start method")

    def call(self, work: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
        with self._turns.gate:
            pass
        return self._turns.take(self._call, work, arguments)

    def _call(self, work: Callable[[*Arguments], R], arguments: tuple[*Arguments]) -> R:
        if self.status != "open":
            self.check_usable()
        with self._device:
            try:
                return work(*arguments)
            except BaseException as error:
                self._abandon()
                if isinstance(error, MemoryError):
                    raise out_of_host_memory(error) from None
                raise

    @property
    def is_wanted(self) -> bool:
        """Whether another thread waits for the one that has been admitted."""
        return bool(self._turns.waiting)

    def call_between_runs(self, work: Callable[[], R]) -> R:
        """As `call`, for long work. It lends the lock to other threads wherever it pauses."""

        def shared() -> R:
            with self._turns.shared(self._abandon):
                return work()

        with self._turns.long_work:
            return self.call(shared)

    def call_if_open(self, release: Callable[[], None]) -> None:
        """For freeing what closing the session would free too."""
        self._turns.take(self._release, release, "open")

    def close(self, release: Callable[[], None]) -> None:
        """Waits for any long work, and refuses all later calls."""
        with self._turns.long_work:
            self._turns.take(self._release, release, "closed")

    def _release(self, release: Callable[[], None], status: Literal["open", "closed"]) -> None:
        if self.status == "open":
            self.status = status
            with self._device:
                release()


def _after_fork() -> None:
    for lock in _locks:
        lock._turns = Turns()  # the thread that held it is not in the child
        if lock.status == "open" and lock._device.name != "cpu":
            lock.status = "forked"


os.register_at_fork(after_in_child=_after_fork)
