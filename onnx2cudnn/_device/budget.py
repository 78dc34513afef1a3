"""Keeps a session's device memory within a limit, counted as the driver counts it."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnx2cudnn._device.driver import OutOfMemory

_PAGE, _ALIGNMENT = 2 << 20, 512
# Kernels' code takes memory that no call reports, so this part of a limit is left for it.
_SHARE_FOR_CODE, _MOST_FOR_CODE = 1 / 8, 64 << 20


def _footprint(nbytes: int) -> int:
    """What a block really takes: whole pages if it is large, and a part of one if small."""
    if nbytes > _PAGE:
        return math.ceil(nbytes / _PAGE) * _PAGE
    return _PAGE // (_PAGE // (max(math.ceil(nbytes / _ALIGNMENT), 1) * _ALIGNMENT))


def _limit_for(nbytes: int) -> int:
    return min(math.ceil(nbytes / (1 - _SHARE_FOR_CODE)), nbytes + _MOST_FOR_CODE)


class Charge:
    """Bytes counted against a budget until `close`, or until nothing refers to this."""

    def __init__(self, ledger: dict[int, int], nbytes: int) -> None:
        self._ledger = ledger
        ledger[id(self)] = nbytes

    def close(self) -> None:
        self._ledger.pop(id(self), None)

    __del__ = close


class Budget:
    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self._ledger: dict[int, int] = {}

    @property
    def held(self) -> int:
        return sum(self._ledger.copy().values())

    def has_room_for(self, nbytes: int) -> bool:
        return self.limit is None or _limit_for(self.held + _footprint(nbytes)) <= self.limit

    def charge(self, nbytes: int) -> Charge:
        if not self.has_room_for(nbytes):
            raise self._exceeded(self.held + _footprint(nbytes))
        return Charge(self._ledger, _footprint(nbytes))

    def check_could_hold(self, blocks: Iterable[int]) -> None:
        """Raises, with their total, if blocks of these sizes would not fit even alone."""
        if self.limit is not None:
            if _limit_for(total := sum(map(_footprint, blocks))) > self.limit:
                raise self._exceeded(total)

    def _exceeded(self, nbytes: int) -> OutOfMemory:
        return OutOfMemory(
            f"this needs at least {_limit_for(nbytes):,} bytes of device memory, and memory_limit "
            f"is {self.limit:,}; raise it, or try a smaller batch or precision fp16"
        )
