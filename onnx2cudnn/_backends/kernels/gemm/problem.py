"""Describes a convolution or a matrix multiplication as an implicit GEMM."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from onnx2cudnn._backends.family import NEEDS_EXACT_SIZES, Request
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.dims import exact_quotient, is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.products import is_8_bit, matrix_strides
from onnx2cudnn._ir.types import FLOAT32, NARROW_FLOATS, round_up, with_rank

_MOST_ROWS = 1 << 30
_TYPICAL_SIDES = 16, 64, 256  # of one square image
NOT_A_CONSTANT = Declined("the second operand is not a constant")


class Problem(NamedTuple):
    """The constants of `Problem` in the CUDA files, where an M x K matrix meets N x K weights.

    Each of a convolution's `groups` is such a product, and has the batch as a spatial axis. If it
    `is_transposed`, they are its phases instead, which all read the same images. A batched matrix
    product is a stack of `matrices` such products.
    """

    m: int
    n: int
    k: int
    channels: int
    pixel_stride: int
    width: int
    out_width: int
    height: int = 1
    out_height: int = 1
    taps_w: int = 1
    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1
    pad_top: int = 0
    pad_left: int = 0
    padded: bool = False
    interleaved: int = 1
    groups: int = 1
    is_3d: bool = False
    depth: int = 1
    out_depth: int = 1
    taps_h: int = 1
    stride_d: int = 1
    dilation_d: int = 1
    pad_front: int = 0
    is_transposed: bool = False
    matrices: int = 1

    @property
    def planes(self) -> int:
        """Of results, in all images. A flat image has one."""
        planes = exact_quotient(self.m, self.out_width * self.out_height)
        assert planes is not None
        return planes

    @property
    def is_matrix(self) -> bool:
        return (
            self.k == self.channels
            and self.width == self.out_width == self.m
            and self.height == self.groups == 1
            and not self.is_3d
            and not self.padded
        )


def stored_input(partition: Partition) -> Value:
    """What the GEMM loads: its first operand, or the tensor that a prologue makes into that."""
    x = partition.anchors[0].inputs[0]
    if x in partition.inputs:
        return x
    read = (operand for node in partition.prologue for operand in node.inputs)
    return next(each for each in read if each in partition.inputs and each.shape == x.shape)


def problem_of(request: Request, takes_tf32: bool = False) -> Problem | Declined:
    """The GEMM that a tensor core kernel would run for the partition's anchor."""
    node = request.partition.anchors[0]
    w, y = node.inputs[1], node.output
    if is_8_bit(node):  # a library is no quick stand-in, so it is compiled for any shape
        return problem_of_shapes(request.partition)
    is_sized = request.partition.bucket and not isinstance(node.op, ops.MatMul)
    if not (request.effort.specialise or is_sized):
        return NEEDS_EXACT_SIZES
    if takes_tf32 and y.layout.dtype == FLOAT32:
        if request.exact:
            return Declined("it multiplies float32 only in TF32")
    elif y.layout.dtype not in NARROW_FLOATS:
        return Declined("the result is not a 16-bit float")
    if not isinstance(w, Weight):
        return NOT_A_CONSTANT
    return problem_of_shapes(request.partition)


def problem_of_shapes(partition: Partition) -> Problem | Declined:
    """From the shapes of its first anchor alone, whatever their types. They may be symbolic."""
    node = partition.anchors[0]
    op, x, w, y = node.op, stored_input(partition), node.inputs[1], node.output
    if isinstance(op, ops.Conv | ops.ConvTranspose) and is_symbolic(op.sizes):
        return Declined("its padding depends on the size")
    axis = -1 if isinstance(op, ops.MatMul) else 1
    if max(partition.most(each.size // each.shape[axis]) for each in (x, y)) >= _MOST_ROWS:
        return Declined("an operand has too many rows to count in 32 bits")
    if isinstance(op, ops.ConvTranspose):
        return _transposed_convolution(node)
    if not isinstance(op, ops.Conv):
        return _matmul(x, w, y)
    p = _convolution(op, x, w.shape[0])
    if isinstance(p, Problem) and op.window.is_pointwise and op.groups == 1:
        return Problem(p.m, p.n, p.k, p.k, p.pixel_stride, p.m, p.m)
    return p


def _matmul(x: Value, w: Value, y: Value) -> Problem | Declined:
    (k, n), strides = w.shape[-2:], matrix_strides(x, True)
    if w.rank > 2 and w.dtype.itemsize > 1:
        return Declined("the weights have a batch axis")
    if k % 8 or n % 8:
        return Declined(f"the weights are {k} x {n}, and both must be multiples of 8")
    if not strides or strides[2] != 1 or strides[1] % 8:
        return Declined("the input's rows are not contiguous and aligned to 16 bytes")
    m = math.prod(y.shape[w.rank - 2 : -1])
    return Problem(m, n, k, k, strides[1], m, m, matrices=math.prod(w.shape[:-2]))


def window_of(op: ops.Conv) -> ops.Window:
    """Over the axes of its `Problem`."""
    return op.window.with_rank(max(op.window.rank + (op.groups > 1), 2))


def convolution_of(node: Node) -> ops.Conv:
    """A transposed convolution's is that of its first phase, as `wgmma/phases.cuh` says."""
    if isinstance(node.op, ops.Conv):
        return node.op
    assert isinstance(node.op, ops.ConvTranspose)
    window, taps, before, after = node.op.window, [], [], []
    sizes = node.inputs[0].shape[2:], node.output.shape[2:]
    for old, new, size, stride, cut in zip(
        *sizes, window.size, window.strides, window.before, strict=True
    ):
        taps.append(-(-size // stride))
        before.append(taps[-1] - 1 - cut // stride)
        after.append(new // stride - old + cut // stride)
    ones = (1,) * window.rank
    return ops.Conv(ops.Window(tuple(taps), ones, ones, tuple(before), tuple(after)), 1)


def _transposed_convolution(node: Node) -> Problem | Declined:
    assert isinstance(node.op, ops.ConvTranspose)
    window, y = node.op.window, node.output
    if node.op.groups > 1 or window.extent != window.size or min(window.before) < 0:
        return Declined("the transposed convolution has groups, dilation or negative padding")
    if max(window.strides) == 1 or any(map(operator.mod, y.shape[2:], window.strides)):
        return Declined("the result's sizes are not multiples of a stride above 1")
    if is_symbolic((first_phase := convolution_of(node)).window.after):
        return Declined("what is cropped from the result depends on its size")
    problem = _convolution(first_phase, node.inputs[0], y.shape[1])
    if isinstance(problem, Declined):
        return problem
    return problem._replace(groups=math.prod(window.strides), is_transposed=True)


def _convolution(op: ops.Conv, x: Value, outputs: int) -> Problem | Declined:
    n, channels, rank = outputs // op.groups, x.shape[1] // op.groups, window_of(op).rank
    if n % 8 or channels % 4:
        each = f", in each of {op.groups} groups," if op.groups > 1 else ""
        return Declined(f"{channels} channels in and {n} out{each} are not multiples of 4 and 8")
    if rank > 3:
        groups = " and groups" if op.groups > 1 else ""
        return Declined(f"the convolution has {op.window.rank} spatial axes{groups}")
    batch, positions = x.shape[0], op.window.positions(x.shape[2:])
    m, k = batch * math.prod(positions), channels * math.prod(op.window.size)
    pitch, window = x.layout.pitch(x.shape, 1), op.window.with_rank(3)
    assert pitch
    (depth, height, width), (out_depth, out_height, out_width) = (
        with_rank(sizes if op.groups == 1 else (batch, *sizes), 3)
        for sizes in (x.shape[2:], positions)
    )
    return Problem(
        *(m, n, k, channels, pitch, width, out_width, height, out_height),
        taps_h=window.size[1],
        taps_w=window.size[2],
        stride_d=window.strides[0],
        stride_h=window.strides[1],
        stride_w=window.strides[2],
        dilation_d=window.dilations[0],
        dilation_h=window.dilations[1],
        dilation_w=window.dilations[2],
        pad_front=window.before[0],
        pad_top=window.before[1],
        pad_left=window.before[2],
        padded=any(window.before + window.after),
        groups=op.groups,
        is_3d=rank == 3,
        depth=depth,
        out_depth=out_depth,
    )


def in_16_bit_words(partition: Partition) -> Problem:
    """The GEMM of a partition that has one, with all its products side by side, and its terms
    counted as tensor cores and TMA take them."""
    node = partition.anchors[0]
    p, size = problem_of_shapes(partition), node.inputs[0].layout.dtype.itemsize
    assert isinstance(p, Problem)
    k, channels, stride = (count * size // 2 for count in (p.k, p.channels, p.pixel_stride))
    return p._replace(n=len(partition.anchors) * p.n, k=k, channels=channels, pixel_stride=stride)


def typical_problem(partition: Partition) -> Problem:
    """`in_16_bit_words`, with numbers for any symbolic sizes: those that tiles are chosen for."""
    return with_typical_sizes(in_16_bit_words(partition), partition)


def with_typical_sizes(p: Problem, partition: Partition) -> Problem:
    """A prepared bucket has its example's. Any other has one of a few, so as to share its code."""
    if not partition.bucket:
        return p
    if partition.is_prepared:
        return Problem._make(partition.bucket.example.shape(p))
    most = partition.most(p.m)
    side = min(_TYPICAL_SIDES, key=lambda side: abs(math.log(max(most, 1) / side**2)))
    height = side if is_symbolic([p.out_height]) else p.out_height
    width = max(side**2 // height, 1) if is_symbolic([p.out_width]) else p.out_width
    p = p._replace(m=round_up(side**2, height * width), out_height=height, out_width=width)
    return Problem._make(1 if is_symbolic([size]) else size for size in p)


def has_narrow_groups(partition: Partition) -> bool:
    """Whether a convolution's groups each fill little of a K tile."""
    problem = in_16_bit_words(partition)
    return problem.groups > 1 and problem.channels < 32
