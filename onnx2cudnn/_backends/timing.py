"""Times plans as they will run, in a CUDA graph on random data, and checks that they agree."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from contextlib import closing

import numpy as np

from onnx2cudnn._backends.base import Plan
from onnx2cudnn._device import memory
from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._device.memory import DeviceMemory
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT
from onnx2cudnn._ir.types import Array, TensorType, round_up
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn.cudnn._library import StatusError

_LAUNCHES = 8
_ROUNDS = 3
_NOISE_BYTES = 1 << 20
_CHECKED_ELEMENTS = 1 << 15
_LARGEST_DISAGREEMENT = 0.03


def _footprint(x: Value) -> int:
    low, high = x.layout.reach(x.shape)
    return round_up((high - low + 1) * x.layout.dtype.itemsize, BUFFER_ALIGNMENT)


@functools.cache
def _noise() -> Array:
    """Bits that are small, finite numbers as any float type. Larger ones make an RNN chaotic."""
    return np.random.default_rng(0).uniform(-0.06, 0.06, _NOISE_BYTES // 2).astype(np.float16)


def _agree(result: Array, reference: Array) -> bool:
    finite = np.isfinite(reference)
    got, expected = result[finite].astype(np.float64), reference[finite].astype(np.float64)
    return bool(
        np.square(got - expected).sum() <= _LARGEST_DISAGREEMENT**2 * np.square(expected).sum()
    )


class Stopwatch:
    """Holds scratch memory until `close`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._scratch: DeviceMemory | None = None
        self._references: dict[Hashable, Array] = {}

    def _fresh_scratch(self, nbytes: int) -> int:
        if self._scratch is None or self._scratch.nbytes < nbytes:
            self.close()
            self._scratch = DeviceMemory(self._stream.gpu, round_up(nbytes, _NOISE_BYTES))
        base = self._scratch.address
        memory.copy(self._stream, base, _noise().ctypes.data, filled := _NOISE_BYTES)
        while (count := min(filled, nbytes - filled)) > 0:
            memory.copy(self._stream, base + filled, base, count)
            filled += count
        return base

    def time(self, partition: Partition, plans: Sequence[Plan]) -> list[float]:
        """The seconds that each plan takes, or infinity for one that fails or disagrees.

        The first plan that runs is the reference, as it is what would run without tuning.
        """
        stream, operands, y = self._stream, partition.operands, partition.outputs[-1]
        copies = [_LAUNCHES if isinstance(x, Weight) else 1 for x in operands]
        starts = [
            0,
            *itertools.accumulate(_footprint(x) * n for x, n in zip(operands, copies, strict=True)),
        ]
        base = self._fresh_scratch(starts[-1] + max(plan.workspace_bytes for plan in plans))

        def addresses(launch: int) -> list[int]:
            return [
                base
                + start
                + launch % n * _footprint(x)
                - x.layout.reach(x.shape)[0] * x.layout.dtype.itemsize
                for x, start, n in zip(operands, starts, copies, strict=False)
            ]

        sample = TensorType(y.layout.dtype, (min(y.size, _CHECKED_ELEMENTS),))
        sample_address = addresses(0)[-1] + (y.size - sample.size) * sample.dtype.itemsize
        times: list[float] = []
        for plan in plans:
            launches = [plan.bind(addresses(i), base + starts[-1]) for i in range(_LAUNCHES)]
            memory.fill(stream, sample_address, 0xFF, sample.nbytes)  # NaN, unless it is written
            try:
                launches[0]()
            except StatusError:  # cuDNN's RNN algorithms say only now that they do not apply
                times.append(math.inf)
                continue
            result = memory.download(stream, sample_address, sample)
            meaning = partition.signature, tuple(plan.restaged.items())
            if not _agree(result, self._references.setdefault(meaning, result)):
                times.append(math.inf)
            elif (once := stream.time(launches[0])) > 4 * min(times, default=math.inf) + 2e-4:
                times.append(once)
            else:
                with closing(stream.capture(launches)) as graph:
                    graph()
                    times.append(min(stream.time(graph) for _ in range(_ROUNDS)) / _LAUNCHES)
        return times

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()
            self._scratch = None
