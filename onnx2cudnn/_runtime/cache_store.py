"""The device memory of one state's caches."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.types import UINT8, DType, Shape, TensorType
from onnx2cudnn._runtime.binding import Binding
from onnx2cudnn._runtime.devices.base import Device, Memory, Tensor
from onnx2cudnn._specialise.launch import WHOLE, Span
from onnx2cudnn._specialise.linking import LinkedProgram


@dataclass(eq=False)
class Held:
    """A cache between runs. It is in its state's store, unless its bytes are still in `content`.

    A run that replaces a cache leaves the store alone, so that its failure loses nothing.
    """

    type: CacheType
    content: Tensor | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape


class CacheStore:
    """A block for each cache, by its input's name, and the programs that are bound to those.

    A block starts as zeros, since cuDNN's attention reads past a cache's end with weights of zero.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: dict[str, Memory] = {}
        self.bindings: WeakKeyDictionary[LinkedProgram, Binding] = WeakKeyDictionary()

    def address(self, name: str, nbytes: int) -> int:
        """Of a block of at least `nbytes`. One that has to grow keeps its content."""
        device, old = self._device, self._blocks.get(name)
        if old and old.nbytes >= nbytes:
            return old.address
        new = device.reserve(nbytes)
        device.clear(_whole(new))
        if old:
            content = device.allocate(TensorType(UINT8, (old.nbytes,)))
            device.read([(_whole(old), content)])
            self._write(new, content)
            self.unbind()
            old.close()
        self._blocks[name] = new
        return new.address

    def take_in(self, name: str, held: Held) -> None:
        if held.content is not None:
            self._device.clear(_whole(self._blocks[name]))
            self._write(self._blocks[name], held.content)
            held.content = None

    def _write(self, block: Memory, content: Tensor) -> None:
        nbytes = TensorType(content.dtype, content.shape).nbytes
        self._device.write(_whole(block)._replace(nbytes=nbytes), content)

    def unbind(self) -> None:
        self._device.await_idle()
        bindings = list(self.bindings.values())
        self.bindings.clear()
        for binding in bindings:
            binding.close()

    def close(self) -> None:
        self.unbind()
        blocks, self._blocks = self._blocks, {}
        for block in blocks.values():
            block.close()


def _whole(block: Memory) -> Span:
    return Span(block.address, block.address, block.nbytes, WHOLE)
