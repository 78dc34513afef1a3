"""A convolution or a matrix multiplication as a GEMM, and the epilogue of its sums."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from onnx2cudnn._backends.candidate import Request
from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, place, runs
from onnx2cudnn._backends.kernels.codegen.source import Source, register_type
from onnx2cudnn._compile.passes.layout import matrix_strides
from onnx2cudnn._declined import Declined
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import NARROW_FLOATS, with_rank
from onnx2cudnn._target import Target

# Rough figures for one nanosecond on Hopper, which only rank the candidates.
FLOPS_PER_MULTIPROCESSOR = 3000
_MEMORY_BYTES = 3000
# A block that takes no more shared memory than this leaves room for the next kernel to start.
_MODEST_SHARED_BYTES = 99 << 10


class Problem(NamedTuple):
    """The constants of `Problem` in the CUDA files, where an M x K matrix meets N x K weights."""

    m: int
    n: int
    k: int
    channels: int
    pixel_stride: int
    width: int
    out_width: int
    height: int = 1
    out_height: int = 1
    taps_across: int = 1
    stride_down: int = 1
    stride_across: int = 1
    dilation_down: int = 1
    dilation_across: int = 1
    pad_top: int = 0
    pad_left: int = 0
    padded: bool = False
    interleaved: int = 1

    @property
    def is_matrix(self) -> bool:
        return (
            self.k == self.channels
            and self.width == self.out_width == self.m
            and self.height == 1
            and not self.padded
        )


def problem_of(request: Request) -> Problem | Declined:
    """The GEMM that a tensor core kernel would run for the partition's anchor."""
    node = request.partition.nodes[0]
    (x, w), y = node.inputs, node.output
    if not request.target.has_async_mma:
        return Declined(f"needs Ampere or newer, and this is {request.target}")
    if not request.effort.specialise:
        return Declined("it is compiled for exact sizes, and this shape is not being tuned")
    if y.layout.dtype not in NARROW_FLOATS:
        return Declined("the result is not a 16-bit float")
    if not isinstance(w, Weight):
        return Declined("the second operand is not a constant")
    if max(x.layout.reach(x.shape)[1], y.size, w.size) >= 1 << 30:
        return Declined("an operand is too large for 32-bit offsets")
    return _convolution(node.op, x, w, y) if isinstance(node.op, ops.Conv) else _matmul(x, w, y)


def eight_bit_problem(node: Node) -> Problem | Declined:
    (x, w), y = node.inputs, node.output
    if max(x.size, y.size, w.size) >= 1 << 30:
        return Declined("an operand is too large for 32-bit offsets")
    return _convolution(node.op, x, w, y) if isinstance(node.op, ops.Conv) else _matmul(x, w, y)


def _matmul(x: Value, w: Value, y: Value) -> Problem | Declined:
    (k, n), strides = w.shape[-2:], matrix_strides(x, True)
    if w.rank > 2:
        return Declined("the weights have a batch axis")
    if k % 8 or n % 8:
        return Declined(f"the weights are {k} x {n}, and both must be multiples of 8")
    if not strides or strides[2] != 1 or strides[1] % 8:
        return Declined("the input's rows are not contiguous and aligned to 16 bytes")
    return Problem(y.size // n, n, k, k, strides[1], y.size // n, y.size // n)


def _convolution(op: ops.Conv, x: Value, w: Value, y: Value) -> Problem | Declined:
    (n, channels), window = w.shape[:2], op.window
    if op.groups > 1:
        return Declined(f"the convolution has {op.groups} groups")
    if window.rank > 2:
        return Declined(f"the convolution has {window.rank} spatial axes")
    if n % 8 or channels % 4:
        return Declined(f"{channels} channels in and {n} out are not multiples of 4 and 8")
    m, k, padded = y.size // n, w.size // n, any(window.before + window.after)
    if k == channels and x.shape[2:] == y.shape[2:] and not padded:
        return Problem(m, n, k, k, k, m, m)
    (height, width), (out_height, out_width) = (with_rank(v.shape[2:], 2) for v in (x, y))
    sizes = m, n, k, channels, channels, width, out_width, height, out_height, window.size[-1]
    spacing = *with_rank(window.strides, 2), *with_rank(window.dilations, 2)
    return Problem._make((*sizes, *spacing, *(0, *window.before)[-2:], padded, 1))


def could_win(problem: Problem, request: Request) -> bool:
    """Whether arithmetic is a small part of the work. Libraries multiply twice as fast as mma."""
    flops = 2 * problem.m * problem.n * problem.k
    arithmetic = flops / (request.target.multiprocessors * FLOPS_PER_MULTIPROCESSOR)
    memory = request.partition.moved_bytes / _MEMORY_BYTES
    return arithmetic < max(memory, 4000) or problem.channels < 32


def shared_budget(target: Target) -> int:
    """The shared memory that one block of a kernel on mma may take."""
    return min(_MODEST_SHARED_BYTES, target.shared_bytes)


def channel_axis(node: Node) -> int:
    return node.output.rank - 1 if isinstance(node.op, ops.MatMul) else 1


def lanes_at_result(source: Source, width: int) -> Lanes:
    """The lanes from row `m` and column `n` of the GEMM on."""
    partition = source.partition
    y, axis = partition.nodes[0].output, channel_axis(partition.nodes[0])
    coordinates = ["n" if i == axis else "0" for i in range(y.rank)]
    rows = runs(y.shape, (i for i in range(y.rank) if i != axis), partition.epilogue_operands)
    place(source, coordinates, "m", rows, 1)
    return Lanes(source, coordinates, axis, width)


def call(source: Source, function: str, problem: Problem, tiling: Mapping[str, int]) -> None:
    """Calls a kernel that hands its sums to the epilogue eight channels at a time."""
    node = source.partition.nodes[0]
    source.constants("Problem", problem._asdict())
    source.constants("Tiling", tiling, f"using Sum = {register_type(node.output)};")
    with source.block("auto epilogue = [&](Index m, Index n, Tiling::Sum (&sums)[8])", "};"):
        lanes = lanes_at_result(source, 8)
        lanes.known[node.output] = "sums"
        lanes.store(source.partition.outputs[0])
    x, w = map(source.pointer, node.inputs)
    source.line(f"{function}<Problem, Tiling>({x}, {w}, {source.block_index}, epilogue);")
