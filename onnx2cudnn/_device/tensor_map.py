"""Describes tensors of 16-bit words to TMA, Hopper's tensor memory accelerator."""

from __future__ import annotations

import ctypes
import functools
import operator
from typing import NamedTuple

from onnx2cudnn._device.driver import check, cu
from onnx2cudnn._ir.dims import Sizes, is_symbolic
from onnx2cudnn._ir.types import Shape

_ITEM_BYTES = 2
MAP_BYTES = 128
_LAST_DRIVER_THAT_MISMARKS = 13010


class Windows(NamedTuple):
    """The geometry of TMA's im2col mode.

    How far the first and last windows' corners are from the image's, and their spacing.
    """

    lower: Shape
    upper: Shape
    strides: Shape


class TensorMap(NamedTuple):
    """The fields of a `CUtensorMap`, without its address.

    Every field lists the innermost axis first. `strides` is in elements, and omits that axis.

    One copy moves a `box`, whose rows are swizzled in shared memory. With `windows`, the tensor is
    channels-last images, and a box is so many channels of one tap of so many windows. With
    `rounds_to_tf32`, each two words are a float, and a copy's coordinates count those.
    """

    sizes: Shape
    strides: Shape
    box: Shape
    windows: Windows | None = None
    rounds_to_tf32: bool = False
    origin: int = 0  # where its coordinates start, in elements from the tensor's address

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic(self.sizes + self.strides)

    def at(self, sizes: Sizes) -> TensorMap:
        return self._replace(sizes=sizes.shape(self.sizes), strides=sizes.shape(self.strides))

    def encoded(self, address: int) -> bytes:
        kind, width = ("TFLOAT32", 2) if self.rounds_to_tf32 else ("UINT16", 1)
        sizes, box = ((first // width, *others) for first, *others in (self.sizes, self.box))
        tensor = (
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
            len(sizes),
            address + self.origin * _ITEM_BYTES,
            [cu.cuuint64_t(size) for size in sizes],
            [cu.cuuint64_t(stride * _ITEM_BYTES) for stride in self.strides],
        )
        manner = (
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{self.box[0] * _ITEM_BYTES}B"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if self.windows:
            lower, upper, strides = self.windows
            steps = _words((1, *strides, 1))
            result = cu.cuTensorMapEncodeIm2col(*tensor, lower, upper, *box, steps, *manner)
        else:
            steps = _words((1,) * len(self.sizes))
            result = cu.cuTensorMapEncodeTiled(*tensor, _words(box), steps, *manner)
        content = bytearray(ctypes.string_at(check(result).getPtr(), MAP_BYTES))
        words = max(map(operator.mul, self.sizes[1:], self.strides))
        if self.windows and words * _ITEM_BYTES < 128 << 10:
            if _driver_version() <= _LAST_DRIVER_THAT_MISMARKS:
                content[10] &= ~0x20  # a flag that suits only larger images; CUTLASS clears it too
        return bytes(content)


def _words(numbers: Shape) -> list[object]:
    return [cu.cuuint32_t(number) for number in numbers]


@functools.cache
def _driver_version() -> int:
    version: int = check(cu.cuDriverGetVersion())
    return version
