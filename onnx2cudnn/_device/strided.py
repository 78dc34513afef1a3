"""Copies a tensor with any strides into row-major order."""

from __future__ import annotations

from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._device.kernel import load_function
from onnx2cudnn._ir.types import Shape

_THREADS = 256
_ELEMENTS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_SOURCE = """
extern "C" __global__ void strided_copy(
    {element}* to, const {element}* from, {index} count{parameters}) {{
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  {index} at = ({index})blockIdx.x * blockDim.x + threadIdx.x, rest = at;
  if (at >= count) return;
{steps}  to[at] = *from;
}}
"""


def merged_axes(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The size and stride of each evenly spaced run of axes, innermost first."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size != 1:
            axes.append((size, stride))
    return axes


def source(itemsize: int, rank: int, wide: bool) -> str:
    """The kernel's CUDA. Sizes and strides are arguments, so a new shape compiles nothing."""
    index = "unsigned long long" if wide else "unsigned"
    return _SOURCE.format(
        element=_ELEMENTS[itemsize],
        index=index,
        parameters="".join(f", {index} size{i}, long long stride{i}" for i in range(rank)),
        steps="".join(
            f"  from += (long long)(rest % size{i}) * stride{i}, rest /= size{i};\n"
            for i in range(rank)
        ),
    )


def gather(stream: Stream, target: DeviceArray, address: int, strides: Shape) -> None:
    """Queues the copy, from the element at `address` onward. Strides count elements."""
    count, axes = target._type.size, merged_axes(target.shape, strides)
    code = source(target.dtype.itemsize, len(axes), count >= 1 << 31)
    function = load_function(stream.gpu, code, "strided_copy", _THREADS, 0)
    arguments = [target._address, address, count, *(n for axis in axes for n in axis)]
    function.bind(stream, -(-count // _THREADS), arguments)()
