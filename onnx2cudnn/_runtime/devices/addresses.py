"""Memory at made-up addresses, for the devices that have no GPU behind them."""

from __future__ import annotations

import itertools
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from onnx2cudnn._device.budget import Budget, Charge

T = TypeVar("T")

_OFFSET_BITS = 64  # an address is a block's number, followed by an offset


class Block(Generic[T]):
    def __init__(self, address: int, nbytes: int, content: T, charge: Charge) -> None:
        self.address, self.nbytes, self._charge = address, nbytes, charge
        self.content: T | None = content

    def close(self) -> None:
        self.content = None
        self._charge.close()


class AddressSpace(Generic[T]):
    """No address is used twice, so a stale one is always caught."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._blocks: WeakValueDictionary[int, Block[T]] = WeakValueDictionary()
        self._numbers = itertools.count(1)

    @property
    def used_bytes(self) -> int:
        return sum(block.nbytes for block in self._blocks.values() if block.content is not None)

    def add(self, nbytes: int, content: T) -> Block[T]:
        number, charge = next(self._numbers), self._budget.charge(nbytes)
        block = self._blocks[number] = Block(number << _OFFSET_BITS, nbytes, content, charge)
        return block

    def find(self, address: int, nbytes: int = 0) -> tuple[T, int]:
        """The content of the block that holds these bytes, and their offset in it."""
        block = self._blocks.get(address >> _OFFSET_BITS)
        if block is None or block.content is None:
            raise AssertionError(f"{address:#x} is in memory that has been freed")
        if address + nbytes > block.address + block.nbytes:
            raise AssertionError(f"{nbytes} bytes at {address:#x} run past the end of their block")
        return block.content, address - block.address
