"""Times plans as they will run: in a CUDA graph, on random data, with weights not in the cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from onnx2cudnn._backends.base import Plan
from onnx2cudnn._device import memory
from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._device.memory import DeviceMemory
from onnx2cudnn._ir.constants import (
    Weight,
)
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT
from onnx2cudnn._ir.types import (
    round_up,
)
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn.cudnn._library import StatusError

_LAUNCHES = 8
_ROUNDS = 3
_NOISE_BYTES = 1 << 20


def _footprint(x: Value) -> int:
    low, high = x.layout.reach(x.shape)
    return round_up((high - low + 1) * x.layout.dtype.itemsize, BUFFER_ALIGNMENT)


class Stopwatch:
    """Holds scratch memory until `close`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._scratch: DeviceMemory | None = None

    def _reserve(self, nbytes: int) -> int:
        if self._scratch is None or self._scratch.nbytes < nbytes:
            self.close()
            scratch = self._scratch = DeviceMemory(self._stream.gpu, round_up(nbytes, _NOISE_BYTES))
            # These bits are small, finite numbers as any float type.
            noise = np.random.default_rng(0).uniform(-1, 1, _NOISE_BYTES // 2).astype(np.float16)
            memory.copy(self._stream, scratch.address, noise.ctypes.data, filled := _NOISE_BYTES)
            while count := min(filled, scratch.nbytes - filled):
                memory.copy(self._stream, scratch.address + filled, scratch.address, count)
                filled += count
        return self._scratch.address

    def time(self, partition: Partition, plans: Sequence[Plan]) -> list[float]:
        """The seconds that each plan takes."""
        stream, operands = self._stream, partition.operands
        copies = [_LAUNCHES if isinstance(x, Weight) else 1 for x in operands]
        starts = [
            0,
            *itertools.accumulate(_footprint(x) * n for x, n in zip(operands, copies, strict=True)),
        ]
        base = self._reserve(starts[-1] + max(plan.workspace_bytes for plan in plans))

        def addresses(launch: int) -> list[int]:
            return [
                base
                + start
                + launch % n * _footprint(x)
                - x.layout.reach(x.shape)[0] * x.layout.dtype.itemsize
                for x, start, n in zip(operands, starts, copies, strict=False)
            ]

        times: list[float] = []
        for plan in plans:
            launches = [plan.bind(addresses(i), base + starts[-1]) for i in range(_LAUNCHES)]
            try:
                launches[0]()
            except StatusError:  # cuDNN's RNN algorithms say only now that they do not apply
                times.append(math.inf)
                continue
            once = stream.time(launches[0])
            if once > 4 * min(times, default=math.inf) + 2e-4:
                times.append(once)
                continue
            graph = stream.capture(launches)
            graph()
            times.append(min(stream.time(graph) for _ in range(_ROUNDS)) / _LAUNCHES)
            graph.close()
        return times

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()
            self._scratch = None
