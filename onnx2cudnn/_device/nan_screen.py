"""Looks for NaN in a tensor while it is still on the device, which spares the host a pass."""

from __future__ import annotations

import numpy as np

from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._device.kernel import load_function
from onnx2cudnn._device.memory import PinnedMemory
from onnx2cudnn._ir.types import FLOATS, INT32, Array, TensorType

_SMALLEST = 128 << 10  # bytes, below which the host's own pass is quicker than a launch
_THREADS, _ELEMENTS_OF_A_THREAD = 256, 16
_FLAG = TensorType(INT32, (1,))
SOURCE = """
using u64 = unsigned long long;

// Without its sign, a NaN's bits are greater than infinity's.
template <class Bits>
bool holds_nan(const void* x, u64 count, Bits infinity) {
  bool found = false;
  const u64 threads = u64(gridDim.x) * blockDim.x;
  for (u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x; at < count; at += threads)
    found |= (static_cast<const Bits*>(x)[at] & Bits(-1) / 2) > infinity;
  return found;
}

extern "C" __global__ void nan_screen(int* flag, const void* x, u64 count, int size, u64 infinity) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  const bool found = size == 2   ? holds_nan<unsigned short>(x, count, infinity)
                     : size == 4 ? holds_nan<unsigned>(x, count, infinity)
                                 : holds_nan<u64>(x, count, infinity);
  if (__syncthreads_or(found) && threadIdx.x == 0) *flag = 1;
}
"""
INFINITY_BITS = {x: np.array(np.inf, x).view(f"u{x.itemsize}").item() for x in FLOATS}


def is_screened(array: Array) -> bool:
    return array.nbytes >= _SMALLEST and array.dtype in FLOATS


class NanScreen:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._function = load_function(stream.gpu, SOURCE, "nan_screen", _THREADS, 0)
        self._flag_memory = PinnedMemory(stream.gpu, _FLAG.nbytes)
        self._flag = self._flag_memory.view(_FLAG)
        self._flag[0] = 0

    def queue(self, address: int, array: Array) -> None:
        """Takes what is about to be downloaded into `array`."""
        if is_screened(array):
            blocks = -(-array.size // (_THREADS * _ELEMENTS_OF_A_THREAD))
            elements = address, array.size, array.itemsize, INFINITY_BITS[array.dtype]
            self._function.bind(self._stream, blocks, [self._flag_memory.address, *elements])()

    def take_finding(self) -> bool:
        """Whether it has met a NaN since the last call."""
        found, self._flag[0] = bool(self._flag[0]), 0
        return found

    def close(self) -> None:
        self._flag_memory.close()
