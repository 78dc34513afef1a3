"""What the GPU and the CPU executors have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Protocol, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from onnx2cudnn._backends.choice import Step
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import Array
from onnx2cudnn._options import Options
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn._runtime.program import Program
from onnx2cudnn._threads import COPYING, thread_pool

T = TypeVar("T")
Tensor: TypeAlias = Array | DeviceArray


class Executable(Protocol):
    def run(self, inputs: Sequence[Tensor], to_host: bool) -> Sequence[Tensor]:
        """The results are new tensors, which stay on the device unless `to_host`."""


class Executor(Protocol):
    """`with executor:` surrounds every use."""

    options: Options
    predicts: bool  # whether steps are chosen by rule, with no GPU to ask

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...

    def select(self, partitions: Sequence[Partition], hurried: bool) -> list[Step]: ...

    def load(self, program: Program, capture: bool) -> Executable:
        """With `capture`, the program is expected to run many times."""

    def to_host(self, tensor: Tensor) -> Array: ...

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """A new tensor of the executor's own kind, from tensors of one type."""

    def finish(self) -> None:
        """Waits for all work, and raises any fault that it met."""

    def close(self) -> None: ...


class WeightStore(Generic[T]):
    """Stores each weight once, for as long as a program or the model refers to its constant."""

    def __init__(self, keep: Callable[[Array], T]) -> None:
        self._keep = keep
        self._stored: WeakKeyDictionary[Constant, dict[Layout, T]] = WeakKeyDictionary()

    def get(self, constant: Constant, layout: Layout) -> T:
        forms = self._stored.setdefault(constant, {})
        if layout not in forms:
            forms[layout] = self._keep(_arranged(constant, layout))
        return forms[layout]

    def prepare(self, weights: Iterable[tuple[Constant, Layout]]) -> None:
        """Stores large weights ahead of `get`, folding and converting several at a time."""
        missing = [
            (c, layout)
            for c, layout in weights
            if c.size >= 1 << 16 and layout not in self._stored.get(c, ())
        ]
        if not missing:
            return
        with thread_pool(COPYING) as threads:
            for start in range(0, len(missing), 2 * COPYING):  # in batches, to bound host memory
                batch = missing[start : start + 2 * COPYING]
                for (constant, layout), array in zip(
                    batch, threads.map(lambda w: _arranged(*w), batch), strict=True
                ):
                    self._stored.setdefault(constant, {})[layout] = self._keep(array)

    def drain(self) -> list[T]:
        stored = [weight for forms in self._stored.values() for weight in forms.values()]
        self._stored.clear()
        return stored


def _arranged(constant: Constant, layout: Layout) -> Array:
    with np.errstate(over="ignore"):
        return constant.array.transpose(layout.order).astype(layout.dtype, order="C", copy=False)
