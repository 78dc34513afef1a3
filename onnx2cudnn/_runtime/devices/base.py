"""What every device provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.budget import Budget
from onnx2cudnn._device.gpu import Command
from onnx2cudnn._device.target import Target
from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._program.launch import Launch, Span

if TYPE_CHECKING:
    from onnx2cudnn._plan.tuning_device import TuningDevice

Tensor: TypeAlias = Array | DeviceArray
# What a name stands for in a run: a tensor, a sequence, or an empty optional.
Datum: TypeAlias = Tensor | Constant | list[Tensor | Constant] | None


class Memory(Protocol):
    """A block of device memory. It is freed by `close`, or when nothing refers to it."""

    address: int
    nbytes: int

    def close(self) -> None: ...


class DeviceGraph(Protocol):
    """Commands that are launched as one: on a GPU, a CUDA graph."""

    def __call__(self) -> None: ...

    def close(self) -> None: ...


class Device(Protocol):
    """One queue of work, in order. `with device:` surrounds every use."""

    name: str
    budget: Budget

    @property
    def target(self) -> Target: ...

    @property
    def tuning_device(self) -> TuningDevice | None:
        """None where steps are chosen by rule, with no GPU to ask."""

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...

    def reserve(self, nbytes: int) -> Memory: ...

    def upload(self, array: Array) -> Memory:
        """Takes a row-major array that no one will change."""

    def encode(self, launch: Launch) -> Command:
        """Does once all that need not be done each time that `launch` is queued."""

    def encode_map(self, map: TensorMap, address: int) -> bytes: ...

    def graph(self, commands: Sequence[Command]) -> DeviceGraph | None:
        """Takes what this device has encoded, and runs none of it. None where it has no graphs."""

    def allocate(self, type: TensorType) -> Tensor:
        """A tensor of the device's own kind."""

    def write(self, span: Span, tensor: Tensor) -> None: ...

    def write_adjacent(self, transfers: Sequence[tuple[Span, Array]]) -> None:
        """As `write`, except that it may spoil the bytes between the spans."""

    def clear(self, span: Span) -> None:
        """Fills it with zeros."""

    def read(self, transfers: Sequence[tuple[Span, Tensor]]) -> None:
        """Fills row-major tensors, all on the host or all on the device. For the host it waits."""

    def to_host(self, tensor: Tensor) -> Array: ...

    def to_host_later(self, tensor: Tensor) -> Callable[[], Array]:
        """Queues the copy of a small tensor. The function waits for that, and for no later work.

        It raises any fault that has been met by then.
        """

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """A new tensor of the device's own kind, from tensors of one type."""

    def finish(self) -> None:
        """Waits for all work, and raises any fault that it met."""

    def abandon(self) -> None:
        """Leaves nothing of a failed run to disturb the next."""

    def await_idle(self) -> None:
        """Waits for all work, so that its memory can be freed. A fault is left for `finish`."""

    def trim(self) -> None:
        """Frees the memory that it keeps for later tensors."""

    def close(self) -> None: ...
