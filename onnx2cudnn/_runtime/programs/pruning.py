"""The main graph cut down to each choice of outputs."""

from __future__ import annotations

from weakref import WeakValueDictionary

from onnx2cudnn._importer.model import Block


class PrunedBlocks:
    """Gives the same block for the same outputs, for as long as anything is compiled for it.

    Programs are cached by their block's identity, so those caches' bounds are this one's too.
    """

    def __init__(self, main: Block) -> None:
        self._main = main
        self._blocks: WeakValueDictionary[frozenset[str], Block] = WeakValueDictionary()

    def computing(self, outputs: frozenset[str]) -> Block:
        if outputs.issuperset(self._main.outputs):
            return self._main
        if (block := self._blocks.get(outputs)) is None:
            block = self._blocks[outputs] = self._main.pruned(outputs)
        return block
