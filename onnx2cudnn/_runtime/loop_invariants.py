"""Tensors that a loop's body reads from outside it. They are copied once, not in each iteration."""

from __future__ import annotations

from collections.abc import Collection

from onnx2cudnn._ir.segment import Incoming, Segment
from onnx2cudnn._program.launch import WHOLE, Span
from onnx2cudnn._runtime.devices.base import Device, Tensor


def captured_inputs(segment: Segment, captures: Collection[str]) -> dict[int, str]:
    """The names that a segment reads from an outer scope, by position among its inputs."""
    return {
        position: source.name
        for position, source in enumerate(segment.sources)
        if type(source) is Incoming and source.element is None and source.name in captures
    }


class LoopInvariant:
    """Memory outside the arena for one such tensor, shared by all programs that read it."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device, self.memory = device, device.reserve(nbytes)
        self._content: Tensor | None = None

    def hold(self, tensor: Tensor) -> None:
        if tensor is not self._content:
            self._content, address = None, self.memory.address
            self._device.write(Span(address, address, self.memory.nbytes, WHOLE), tensor)
            self._content = tensor

    def forget(self) -> None:
        """No tensor changes during a run, but its owner may change it between runs."""
        self._content = None
