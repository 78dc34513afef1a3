"""The weights on a device."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import UINT8, Array
from onnx2cudnn._runtime.devices.base import Device, Memory
from onnx2cudnn._util.threads import COPYING, thread_pool

_WORTH_A_THREAD = 1 << 16  # elements
_BATCH = 2 * COPYING  # weights that are in host memory at once

LaidOut: TypeAlias = tuple[Constant, Layout]


class WeightStore:
    """Stores each weight once, for as long as a program or the model refers to its constant."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stored: WeakKeyDictionary[Constant, dict[Layout, Memory]] = WeakKeyDictionary()
        self._adopted: dict[str, Memory] = {}  # by digest

    def addresses(self, weights: Sequence[LaidOut]) -> list[int]:
        """Uploads those that are missing."""
        weights = [untransposed(*weight) for weight in weights]
        unique = dict.fromkeys(weights)
        missing = [(c, layout) for c, layout in unique if layout not in self._stored.get(c, ())]
        for (constant, layout), array in arranged(missing):
            memory = self._adopted.get(digest(array)) if self._adopted else None
            self._stored.setdefault(constant, {})[layout] = memory or self._device.upload(array)
        return [self._stored[constant][layout].address for constant, layout in weights]

    def adopt(self, its_digest: str, content: Array) -> LaidOut:
        """Uploads a compiled model's weight for good, since the host keeps no copy.

        Programs that are compiled later share it, where they want the same bytes.
        """
        stand_in = Constant.of(np.broadcast_to(np.uint8(), content.nbytes))
        layout = Layout.dense(UINT8, stand_in.shape)
        if its_digest not in self._adopted:
            self._adopted[its_digest] = self._device.upload(content)
        self._stored[stand_in] = {layout: self._adopted[its_digest]}
        return stand_in, layout

    def release(self) -> int:
        """Frees those that can be uploaded again, and gives how many there were."""
        kept, count = set(self._adopted.values()), 0
        for forms in self._stored.values():
            for layout in [layout for layout, memory in forms.items() if memory not in kept]:
                forms.pop(layout).close()
                count += 1
        return count

    def close(self) -> None:
        self.release()
        self._stored.clear()
        while self._adopted:
            self._adopted.popitem()[1].close()


def untransposed(constant: Constant, layout: Layout) -> LaidOut:
    """The same bytes as a layout of what was transposed, so that tied weights are stored once."""
    while constant.recipe and isinstance(op := constant.recipe[0], ops.Transpose):
        strides = tuple(layout.strides[op.permutation.index(axis)] for axis in range(constant.rank))
        constant, layout = constant.recipe[1][0], layout._replace(strides=strides)
    return constant, layout


def arranged(weights: Sequence[LaidOut]) -> Iterator[tuple[LaidOut, Array]]:
    """Each as the device holds it. Several large ones are folded and converted at a time."""
    if large := [weight for weight in weights if weight[0].size >= _WORTH_A_THREAD]:
        with thread_pool(COPYING) as threads:
            for start in range(0, len(large), _BATCH):
                batch = large[start : start + _BATCH]
                yield from zip(batch, threads.map(_arranged, batch), strict=True)
    yield from ((x, _arranged(x)) for x in weights if x[0].size < _WORTH_A_THREAD)


def _arranged(weight: LaidOut) -> Array:
    constant, layout = weight
    distinct = constant.array[(*(slice(None if stride else 1) for stride in layout.strides), ...)]
    with np.errstate(over="ignore"):
        return distinct.transpose(layout.order).astype(layout.dtype, order="C", copy=False)


def as_bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(UINT8).data


def digest(content: Array) -> str:
    return hashlib.sha256(as_bytes(content)).hexdigest()
