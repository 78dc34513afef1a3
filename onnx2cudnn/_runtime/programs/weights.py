"""The weights on a device."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import Array
from onnx2cudnn._runtime.devices.base import Device, Memory
from onnx2cudnn._util.threads import COPYING, thread_pool

_WORTH_A_THREAD = 1 << 16  # elements
_BATCH = 2 * COPYING  # weights that are in host memory at once


class WeightStore:
    """Stores each weight once, for as long as a program or the model refers to its constant."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stored: WeakKeyDictionary[Constant, dict[Layout, Memory]] = WeakKeyDictionary()

    def addresses(self, weights: Sequence[tuple[Constant, Layout]]) -> list[int]:
        """Uploads those that are missing, folding and converting several large ones at a time."""
        weights = [_untransposed(*weight) for weight in weights]
        unique = dict.fromkeys(weights)
        missing = [(c, layout) for c, layout in unique if layout not in self._stored.get(c, ())]
        large = [weight for weight in missing if weight[0].size >= _WORTH_A_THREAD]
        if large:
            with thread_pool(COPYING) as threads:
                for start in range(0, len(large), _BATCH):
                    batch = large[start : start + _BATCH]
                    for weight, array in zip(batch, threads.map(_arranged, batch), strict=True):
                        self._store(weight, array)
        for weight in missing:
            if weight[0].size < _WORTH_A_THREAD:
                self._store(weight, _arranged(weight))
        return [self._stored[constant][layout].address for constant, layout in weights]

    def _store(self, weight: tuple[Constant, Layout], array: Array) -> None:
        constant, layout = weight
        self._stored.setdefault(constant, {})[layout] = self._device.upload(array)

    def release(self) -> int:
        """Frees them all, and gives how many there were."""
        stored = [memory for forms in self._stored.values() for memory in forms.values()]
        self._stored.clear()
        for memory in stored:
            memory.close()
        return len(stored)


def _untransposed(constant: Constant, layout: Layout) -> tuple[Constant, Layout]:
    """The same bytes as a layout of what was transposed, so that tied weights are stored once."""
    while constant.recipe and isinstance(op := constant.recipe[0], ops.Transpose):
        strides = tuple(layout.strides[op.permutation.index(axis)] for axis in range(constant.rank))
        constant, layout = constant.recipe[1][0], layout._replace(strides=strides)
    return constant, layout


def _arranged(weight: tuple[Constant, Layout]) -> Array:
    constant, layout = weight
    with np.errstate(over="ignore"):
        return constant.array.transpose(layout.order).astype(layout.dtype, order="C", copy=False)
