"""What autotuning needs of a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Protocol

from onnx2cudnn._backends.family import Backend, Family, Library, Request
from onnx2cudnn._backends.ranking import Row
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.driver import OutOfMemory
from onnx2cudnn._program.kernel import Kernel
from onnx2cudnn._program.plan import NoPlan, Plan
from onnx2cudnn._util.errors import DeviceError


class Stopwatch(Protocol):
    def time(self, partition: Partition, plans: Sequence[Plan]) -> list[float | NoPlan]:
        """The seconds that each plan takes, or how it failed."""

    def close(self) -> None: ...


class TuningDevice(Protocol):
    """A device that builds and times plans. Each thread uses it inside `with device:`."""

    identity: str  # the GPU and the libraries, on which a stored choice depends
    libraries: Mapping[Backend, Library]

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...

    def load(self, kernel: Kernel) -> None:
        """Compiles a kernel. Raises `DeviceError` if it cannot run here."""

    def machine_code(self, sources: Collection[str]) -> dict[str, bytes]:
        """By `code_key`, that of these kernels, and of those that a run adds to any program."""

    def stopwatch(self) -> Stopwatch: ...


def build_tasks(
    device: TuningDevice, row: Row, request: Request
) -> list[tuple[Hashable, Callable[[], list[Plan]]]]:
    """The work of building a family's plans, in parts that may run side by side.

    Each comes with what it compiles. Different partitions may have a kernel in common.
    """
    if not (family := row.family).variants:
        return [(object(), lambda: loaded(device, library_of(device, family).build(request)))]
    return [
        (kernel.code, functools.partial(loaded, device, [Plan.of_kernel(kernel)]))
        for kernel in row.variants(request)
    ]


def library_of(device: TuningDevice, family: Family) -> Library:
    if family.backend not in device.libraries:
        raise NoPlan(f"this device has no {family.backend}")
    return device.libraries[family.backend]


def loaded(device: TuningDevice, plans: list[Plan]) -> list[Plan]:
    """`plans`, once their kernels are known to compile and to fit."""
    for kernel in (kernel for plan in plans for kernel in plan.kernels):
        try:
            device.load(kernel)
        except OutOfMemory:
            raise
        except DeviceError as error:
            raise NoPlan(f"'{kernel.label}' was dropped: {' '.join(str(error).split())}") from None
    return plans
