"""Looks for NaN and infinity in a tensor on the device, which spares the host a pass."""

from __future__ import annotations

from enum import Enum

import numpy as np

from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._device.kernel import load_function
from onnx2cudnn._device.memory import PinnedMemory
from onnx2cudnn._ir.types import FLOATS, INT32, Array, TensorType

_SMALLEST = 128 << 10  # bytes, below which the host's own pass is quicker than a launch
_THREADS, _ELEMENTS_OF_A_THREAD = 256, 16
_FLAGS = TensorType(INT32, (2,))
SOURCE = """
using u64 = unsigned long long;

// Without its sign, a float's bits grow with its magnitude, and a NaN's are above infinity's.
template <class Bits>
u64 peak_bits(const void* x, u64 count) {
  Bits peak = 0;
  const u64 threads = u64(gridDim.x) * blockDim.x;
  for (u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x; at < count; at += threads) {
    const Bits bits = static_cast<const Bits*>(x)[at] & Bits(-1) / 2;
    peak = bits > peak ? bits : peak;
  }
  return peak;
}

// `met` has a flag for each `Fault`.
extern "C" __global__ void nan_screen(int* met, const void* x, u64 count, int size, u64 infinity) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  const u64 peak = size == 2   ? peak_bits<unsigned short>(x, count)
                   : size == 4 ? peak_bits<unsigned>(x, count)
                               : peak_bits<u64>(x, count);
  if (__syncthreads_or(peak > infinity) && threadIdx.x == 0) met[0] = 1;
  if (__syncthreads_or(peak == infinity) && threadIdx.x == 0) met[1] = 1;
}
"""
INFINITY_BITS = {x: np.array(np.inf, x).view(f"u{x.itemsize}").item() for x in FLOATS}


class Fault(Enum):
    NAN = 0
    INFINITY = 1


EVERY_FAULT = tuple(Fault)


def is_screened(array: Array) -> bool:
    return array.nbytes >= _SMALLEST and array.dtype in FLOATS


class NanScreen:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._function = load_function(stream.gpu, SOURCE, "nan_screen", _THREADS, 0)
        self._flag_memory = PinnedMemory(stream.gpu, _FLAGS.nbytes)
        self._flags = self._flag_memory.view(_FLAGS).data  # quicker to index than an array
        self._flags[0] = self._flags[1] = 0

    def queue(self, address: int, array: Array) -> None:
        """Takes what is about to be downloaded into `array`."""
        if is_screened(array):
            blocks = -(-array.size // (_THREADS * _ELEMENTS_OF_A_THREAD))
            elements = address, array.size, array.itemsize, INFINITY_BITS[array.dtype]
            self._function.bind(self._stream, blocks, [self._flag_memory.address, *elements])()

    def take_findings(self) -> list[Fault]:
        """What it has met since the last call. A NaN may hide an infinity."""
        if not (self._flags[0] or self._flags[1]):
            return []
        found = [fault for fault in Fault if self._flags[fault.value]]
        self._flags[0] = self._flags[1] = 0
        return found

    def close(self) -> None:
        self._flag_memory.close()
