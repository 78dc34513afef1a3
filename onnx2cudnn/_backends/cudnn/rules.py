"""What cuDNN is known to refuse, or to run too slowly to use. These rules need no GPU."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable

from onnx2cudnn._backends.fixed_epilogue import (
    Affine,
    FixedEpilogue,
    is_vector_along,
    match_affine,
    match_epilogue,
)
from onnx2cudnn._compile.analysis.magnitudes import fits
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, Weight, magnitude, scalar
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.layout import channels_last
from onnx2cudnn._ir.products import (
    channel_axis,
    is_8_bit,
    is_depthwise,
    matrix_strides,
    takes_pitched,
    tensor_core_operands,
)
from onnx2cudnn._ir.types import (
    BFLOAT16,
    FLOAT8S,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT8,
    INT32,
    NARROW_FLOATS,
    UINT8,
    DType,
    with_rank,
)
from onnx2cudnn.cudnn._settings import ACTIVATIONS, ARITHMETIC
from onnx2cudnn.cudnn._tensor import MOST_POINTWISE_COLUMNS, matrix_axes

FUNCTION_NAMES = {name: name for name in (*ARITHMETIC, *ACTIVATIONS)} | {
    "silu": "swish",
    "copy": "identity",
}
_CODES = FLOAT8S | {INT8, UINT8}


def precompiled_epilogue(partition: Partition) -> FixedEpilogue:
    """As much of a product's epilogue as convolution engines that need no compiling can take."""
    node = partition.nodes[0]
    if not isinstance(node.op, ops.Conv | ops.MatMul) or is_8_bit(node):
        return FixedEpilogue()
    found = match_epilogue(partition, channel_axis(node), ["relu"])
    return found if found.bias and partition.outputs[0].dtype != FLOAT64 else FixedEpilogue()


def suits_a_convolution(partition: Partition) -> bool:
    """Whether it is a matrix product that precompiled engines take whole, as a 1x1 convolution."""
    node = partition.nodes[0]
    if not isinstance(node.op, ops.MatMul) or is_8_bit(node) or node.inputs[1].rank > 2:
        return False
    rows, weights = (matrix_strides(x, True) for x in node.inputs)
    terms, size = node.inputs[1].shape[0], node.output.layout.dtype.itemsize
    if not (rows and weights and weights[1:] == (1, terms) and rows[2] == 1) or rows[1] * size % 16:
        return False
    return 1 < precompiled_epilogue(partition).length == len(partition.nodes)


def may_narrow_affine(affine: Affine, dtype: DType) -> bool:
    """Whether a norm's scale and bias can be stored as its 16-bit input is."""
    return dtype in NARROW_FLOATS and all(
        isinstance(x, Weight) and fits(x.constant.fact(magnitude), dtype)
        for x in filter(None, (affine.scale, affine.bias))
    )


def is_grouped(partition: Partition) -> bool:
    """Whether it is a grouped convolution, which precompiled engines run slowly."""
    op = partition.nodes[0].op
    return isinstance(op, ops.Conv) and op.groups > 1 and op.window.rank < 3


def has_compiled_rival(partition: Partition, exact: bool) -> bool:
    """Whether it is a convolution that precompiled engines take whole, and compiled ones too."""
    op = partition.nodes[0].op
    is_conv = isinstance(op, ops.Conv) and (op.groups == 1 or is_grouped(partition))
    is_whole = is_conv and 1 < precompiled_epilogue(partition).length == len(partition.nodes)
    return is_whole and not _compiled_conv_objection(partition, exact)


def objection(partition: Partition, exact: bool) -> str | None:
    """Why cuDNN will not run `partition`, or None where it is expected to. `exact` forbids TF32."""
    anchor = partition.anchor
    if anchor and isinstance(anchor.op, ops.Recurrent):
        return None
    check = _ANCHORS.get(type(anchor.op)) if anchor else _chain_objection
    if check is None:
        return f"cuDNN has no engine for {(anchor or partition.nodes[0]).op.name}"
    if anchor and is_8_bit(anchor):
        check = _8_bit_objection
    elif problem := next(filter(None, map(_float_objection, partition.nodes)), None):
        return problem
    if any(min(x.layout.strides, default=0) < 0 for x in partition.inputs):
        return "cuDNN takes no negative strides"
    if any(x.layout.alignment < 16 for x in partition.inputs):
        return "cuDNN needs operands that start on a multiple of 16 bytes"
    bare_conv = len(partition.nodes) == 1 and partition.kind.startswith("conv")
    if partition.outputs[0].dtype == FLOAT64 and not bare_conv:
        return "cuDNN has no fusion in float64"
    return check(partition, exact)


def _float_objection(node: Node) -> str | None:
    for x in (*(tensor_core_operands(node) or node.inputs), node.output):
        if x.dtype not in FLOATS:
            return f"cuDNN does not fuse ops on {x.dtype}"
    return _function_objection(node) if isinstance(node.op, ops.Elementwise) else None


def _function_objection(node: Node) -> str | None:
    name = node.op.name
    if name.removesuffix("_gradient") not in FUNCTION_NAMES:
        return f"cuDNN has no pointwise {name}"
    if name in ("sin", "cos", "tan"):
        return "cuDNN's trigonometry is less exact than float32"
    if name.startswith(("leaky_relu", "elu")) and scalar(node.inputs[-1]) is None:
        return f"cuDNN's {name} takes a single parameter, not a tensor"
    if isinstance(node.inputs[0], Constant) and name not in (
        "add",
        "sub",
        "mul",
        "div",
        "pow",
        "min",
        "max",
    ):
        return f"cuDNN's {name} takes no scalar operand"
    return None


def _operands_lie_alike(partition: Partition, y: Value) -> bool:
    """Whether the epilogue's operands and its result are dense, and ordered as `y` is.

    A convolution's may be some of a wider tensor's channels.
    """
    return all(
        x.layout.broadcast(y.rank).is_dense(with_rank(x.shape, y.rank), y.layout.order)
        or (
            x.shape == y.shape
            and takes_pitched(partition.anchor or partition.nodes[0], x.layout, x.shape)
        )
        for x in partition.epilogue_operands
    )


def _chain_objection(partition: Partition, exact: bool) -> str | None:
    if partition.is_capacity and all(node.op.name == "copy" for node in partition.nodes):
        return "a plain copy is not worth a compilation for each bucket"
    y = partition.outputs[0]
    if not _operands_lie_alike(partition, y):
        return "cuDNN's pointwise engine needs operands that are dense and in one order"
    if any(node.output.shape != y.shape for node in partition.nodes) or not any(
        x.shape == y.shape for x in partition.nodes[0].inputs
    ):
        return "cuDNN's pointwise engine broadcasts only against a full-size operand"
    runs = matrix_axes(y.shape, y.layout.order, [x.shape for x in partition.inputs])
    if len(runs) > 2:
        return "cuDNN's pointwise engine is reliable only on operands that merge into a matrix"
    if runs and math.prod(y.shape[axis] for axis in runs[-1]) > MOST_POINTWISE_COLUMNS:
        return "cuDNN's pointwise engine cannot launch on rows this long"
    return None


def _epilogue_objection(partition: Partition) -> str | None:
    (anchor,) = partition.anchors
    y = anchor.output
    if not _operands_lie_alike(partition, y):
        return "cuDNN fuses only operands that lie in the same order as the result"
    # It offers engines for other broadcasts too, but some of them fault the GPU.
    for x in (x for node in partition.epilogue for x in node.inputs if x in partition.inputs):
        if x.size not in (1, y.size) and not is_vector_along(x, y, channel_axis(anchor)):
            return "cuDNN reliably fuses only full-size operands, scalars and one value a channel"
    return None


def _prologue_objection(partition: Partition) -> str | None:
    """Only what has been checked goes before a convolution: a scale, a bias and ReLU, in turn."""
    x, steps = partition.anchors[0].inputs[0], iter(("mul", "add", "relu"))
    last = next((each for each in partition.prologue[0].inputs if each.shape == x.shape), None)
    for node in partition.prologue:
        others = [each for each in node.inputs if each is not last]
        are_vectors = all(type(each) is Weight and is_vector_along(each, x, 1) for each in others)
        if node.op.name not in steps or node.inputs.count(last) != 1 or not are_vectors:
            return "cuDNN fuses before a convolution only a scale and a bias by channel, and ReLU"
        last = node.output
    return None


def _conv_objection(partition: Partition, exact: bool) -> str | None:
    if partition.prologue:
        return _prologue_objection(partition) or _compiled_conv_objection(partition, exact)
    node = partition.nodes[0]
    assert isinstance(node.op, ops.Conv | ops.ConvTranspose)
    window, y = node.op.window, node.output
    if window.rank > 3:
        return "cuDNN convolves over at most three axes"
    if isinstance(node.op, ops.ConvTranspose):
        after = tuple(max(n, 0) for n in window.after)
        if (
            dataclasses.replace(window, after=after).positions(y.shape[2:])
            != node.inputs[0].shape[2:]
        ):
            return "cuDNN cannot express this output padding"
        if partition.epilogue and any(map(operator.lt, y.shape[2:], window.strides)):
            return "cuDNN fuses nothing onto a result that is shorter than the stride"
    if precompiled_epilogue(partition).length == len(partition.nodes):
        return None
    return _compiled_conv_objection(partition, exact)


def _compiled_conv_objection(partition: Partition, exact: bool) -> str | None:
    node, y = partition.anchors[0], partition.anchors[0].output
    assert isinstance(node.op, ops.Conv | ops.ConvTranspose)
    # What is left to these is at best a generic engine, hundreds of times slower than splitting.
    if y.layout.dtype == FLOAT32 and exact:
        return "cuDNN fuses more than bias, residual and ReLU only in TF32"
    if node.op.groups > 1 and not is_depthwise(node):
        return "cuDNN has no quick engine for this epilogue on a grouped convolution"
    if is_depthwise(node) and y.layout.dtype == BFLOAT16:
        return "cuDNN compiles no epilogue for a depthwise convolution in bfloat16"
    if y.shape[1] * y.layout.dtype.itemsize % 16:
        return "cuDNN has no quick engine for this epilogue on unaligned channels"
    return _epilogue_objection(partition)


def _matmul_objection(partition: Partition, exact: bool) -> str | None:
    node = partition.nodes[0]
    y = node.output
    if y.layout.dtype == FLOAT32 and exact:
        return "cuDNN multiplies float32 matrices only in TF32"
    if any(n * y.layout.dtype.itemsize % 16 for n in node.inputs[1].shape[-2:]):
        return "cuDNN has no quick engine for rows that are not multiples of 16 bytes"
    if any(
        x.rank > 2 and 0 in (s for s, n in zip(x.layout.strides, x.shape, strict=True) if n > 1)
        for x in node.inputs
    ):
        return "cuDNN takes no repeated operand of a batched product"
    return _epilogue_objection(partition)


def _8_bit_objection(partition: Partition, exact: bool) -> str | None:
    product = partition.nodes[0]
    y, types = product.output, [x.dtype for x in product.inputs]
    if types != [INT8, INT8] and not FLOAT8S.issuperset(types):
        return f"cuDNN does not multiply {types[0]} by {types[1]}"
    if product.inputs[0].shape[channel_axis(product)] % 16:
        return "cuDNN has no quick engine for codes whose channels are not a multiple of 16"
    if isinstance(product.op, ops.Conv) and any(z.dtype == INT32 for z in partition.outputs):
        return "cuDNN stores a convolution's int32 sums wrongly"
    for node in partition.epilogue:
        if node.output.shape != y.shape:
            return "cuDNN's epilogue does not work out its own scales and zero points"
        if problem := _coded_objection(node, partition):
            return problem
    return _epilogue_objection(partition)


def _coded_objection(node: Node, partition: Partition) -> str | None:
    """Why cuDNN cannot take this node in the epilogue of an 8-bit product."""
    op, x, y = node.op, node.inputs[0], node.output
    if any(value.dtype == FLOAT64 for value in (*node.inputs, y)):
        return "cuDNN has no fusion in float64"
    if isinstance(x, Constant) or any(
        isinstance(v, Constant) and v.dtype == INT32 for v in node.inputs
    ):
        return _float_objection(node)
    if isinstance(op, ops.Quantize) and y.dtype in _CODES:
        if y.dtype in FLOAT8S and y not in partition.outputs:
            return f"cuDNN is sure to round to {y.dtype} only as it stores a result"
        return None
    if isinstance(op, ops.Dequantize) and x.dtype in (*_CODES, INT32, FLOAT32):
        return None
    if isinstance(op, ops.Cast) and y.dtype in FLOATS and x.dtype in (*FLOATS, INT32):
        if y.dtype == FLOAT32 or (y in partition.outputs and y.layout.dtype == y.dtype):
            return None
    if op.name in ("add", "sub") and y.dtype == INT32:
        return None
    if isinstance(op, ops.Copy) and y.dtype in (INT8, UINT8, INT32):
        return None
    return _float_objection(node)


def _pool_objection(partition: Partition, exact: bool) -> str | None:
    node = partition.nodes[0]
    assert isinstance(node.op, ops.Pool)
    window, (x,) = node.op.window, node.inputs
    if window.extent != window.size:
        return "cuDNN's pooling has no dilation"
    if window.rank > 3 or any(
        max(ends) >= n for n, *ends in zip(window.size, window.before, window.after, strict=True)
    ):
        return "cuDNN cannot express this pooling window"
    if not all(v.layout.is_dense(v.shape, channels_last(v.rank)) for v in (x, node.output)):
        return "cuDNN pools quickly only with channels last"
    if partition.epilogue or x.layout.dtype != node.output.layout.dtype:
        return "cuDNN's quick pooling engines fuse nothing"
    return None


def _norm_objection(partition: Partition, exact: bool) -> str | None:
    node = partition.anchor
    assert node and isinstance(node.op, ops.Norm)
    (x,), axes, affine = node.inputs, node.op.axes, match_affine(partition)
    if axes != tuple(range(axes[0], x.rank)):
        return "cuDNN normalises only over the last axes"
    row = with_rank(x.shape[axes[0] :], x.rank)
    if not affine or any(
        with_rank(p.shape, x.rank) != row for p in (affine.scale, affine.bias) if p
    ):
        return "cuDNN's norm ends in a scale and a bias that span a row, and in nothing else"
    if not all(v.layout.is_dense(v.shape) for v in partition.operands):
        return "cuDNN's norm needs dense, row-major operands"
    match partition.prologue:
        case ():
            return None
        case (add,) if add.op.name == "add" and all(v.shape == x.shape for v in add.inputs):
            weights = all(isinstance(p, Weight) for p in (affine.scale, affine.bias) if p)
            alike = {v.layout.dtype for v in (*add.inputs, *partition.outputs)} == {x.layout.dtype}
            if weights and alike and math.prod(row) % 8 == 0:
                return None
    return "cuDNN fuses before a norm only the sum of two aligned tensors of the result's type"


def _attention_objection(partition: Partition, exact: bool) -> str | None:
    op, (q, k, v, *mask) = partition.nodes[0].op, partition.nodes[0].inputs
    assert isinstance(op, ops.Attention)
    if op.cap or op.has_sinks:
        return "a cap on scores, and sinks, run only on generated kernels"
    if op.raw_mask:
        return "cuDNN needs a mask stored and prepared, and generated kernels take it as it comes"
    if q.layout.dtype == FLOAT32:
        return "cuDNN's attention takes only 16-bit floats"
    if len({q, k, v}) < 3:
        return "cuDNN's attention takes three distinct tensors"
    if k.shape[2] == 1:
        return "cuDNN's attention needs more than one key"
    if mask and (isinstance(mask[0], Constant) or not mask[0].layout.is_dense(mask[0].shape)):
        return "cuDNN's attention needs a dense mask"
    return None


def _statistics_objection(partition: Partition, exact: bool) -> str | None:
    (node,) = partition.nodes
    assert isinstance(node.op, ops.NormWithStatistics)
    (x, *affine), axes = node.inputs, node.op.axes
    shape = (
        node.op.reduced(x.shape) if node.op.over_batch else with_rank(x.shape[axes[0] :], x.rank)
    )
    if any(
        p not in partition.inputs
        or with_rank(p.shape, x.rank) != shape
        or not p.layout.is_dense(p.shape)
        for p in affine
    ):
        return "cuDNN's norm needs a dense scale and bias of full size"
    row_major = tuple(range(x.rank))
    orders = [row_major, channels_last(x.rank)] if node.op.over_batch else [row_major]
    if len(partition.inputs) < 3 or not any(
        all(v.layout.is_dense(v.shape, order) for v in (x, node.output)) for order in orders
    ):
        return "cuDNN's norm needs distinct, dense operands"
    if node.op.over_batch and x.shape[1] * x.layout.dtype.itemsize % 16:
        return "cuDNN's batch norm needs channels that fill a multiple of 16 bytes"
    if node.op.over_batch and (
        x.size == x.shape[1]
        or x.layout.dtype != node.output.layout.dtype
        or any(p.layout.dtype != FLOAT32 for p in affine)
    ):
        return "cuDNN's batch norm needs a batch, float32 parameters and one storage type"
    return None


_ANCHORS: dict[type[ops.Op], Callable[[Partition, bool], str | None]] = {
    ops.Conv: _conv_objection,
    ops.ConvTranspose: _conv_objection,
    ops.MatMul: _matmul_objection,
    ops.Pool: _pool_objection,
    ops.Norm: _norm_objection,
    ops.NormWithStatistics: _statistics_objection,
    ops.Attention: _attention_objection,
}
