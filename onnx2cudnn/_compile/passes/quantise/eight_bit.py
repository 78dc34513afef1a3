"""Moves products of dequantised operands onto the 8-bit tensor cores.

product(dequantize(x, s, z), dequantize(w, t))  ->  dequantize(product(x, w) - z * sum(w), s * t)
"""

from __future__ import annotations

import functools

from onnx2cudnn._compile.analysis.chains import pointwise_operands, reachable
from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.passes.quantise.codes import coded_activation, coded_weights
from onnx2cudnn._compile.passes.quantise.integers import Centred, integer_product, sums_of_codes
from onnx2cudnn._compile.passes.rewriter import Rewriter, Rule, rewrite, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, ConstantPool, scalar
from onnx2cudnn._ir.declined import Declined, NotEightBit
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.products import channel_axis
from onnx2cudnn._ir.types import FLOAT32, INT8, INT32, UINT8

_LONGEST_EPILOGUE = 8  # pointwise ops between a product and its quantize


def use_8_bit_products(graph: Graph, pool: ConstantPool, backends: Capabilities) -> Graph:
    if not any(map(_may_be_quantised, graph.nodes)):
        return graph
    products = (
        Rule(["conv", "matmul"], functools.partial(each, backends=backends))
        for each in (_product, integer_product)
    )
    return rewrite(
        graph, pool, [*products, pad_codes, pad_before_quantising, requantise_by_multiplying]
    )


def _may_be_quantised(node: Node) -> bool:
    is_product = isinstance(node.op, ops.Conv | ops.MatMul)
    return isinstance(node.op, ops.Dequantize) or (is_product and node.output.dtype == INT32)


def _product(b: Rewriter, node: Node, backends: Capabilities) -> Value | None:
    x, w = coded_activation(b, node.inputs[0]), coded_weights(b, node.inputs[1])
    if not (x and w):
        return None
    op, y = node.op, node.output
    w_axis, y_axis = 0 if isinstance(op, ops.Conv) else w.codes.rank - 1, channel_axis(node)
    why = backends.why_not_8_bit(op, x.codes.dtype, w.codes.dtype, w.codes.shape, bool(x.zero))
    if not why and w.scale.size != w.scale.shape[w_axis]:
        why = Declined("its weights' scale varies along what is summed")
    if why:
        b.decline(node, NotEightBit(why.reason))
        return None
    sums = sums_of_codes(b, op, Centred(x.codes, x.zero), w.codes)
    return b.emit(ops.Dequantize(y.dtype), sums, b.mul(x.scale, b.along(w.scale, y_axis, y.rank)))


@rule("pad")
def pad_codes(b: Rewriter, node: Node) -> Value | None:
    """pad(dequantize(codes))  ->  dequantize(pad(codes)), which is one kernel."""
    op = node.inputs[0].op
    if not isinstance(op, ops.Dequantize) or not (x := coded_activation(b, node.output)):
        return None
    return b.emit(op, *filter(None, x)) if x.codes.dtype in (INT8, UINT8) else None


@rule("pad")
def pad_before_quantising(b: Rewriter, node: Node) -> Value | None:
    """pad(quantize(input), its zero point)  ->  quantize(pad(input)), which is one kernel."""
    codes, fill = node.inputs
    if not (codes.node and isinstance(codes.op, ops.Quantize)) or codes.dtype not in (INT8, UINT8):
        return None
    x, scale, *zero = codes.node.inputs
    if x.root.node or not (scalar(scale) or 0) > 0 or scalar(fill) is None:
        return None
    if scalar(fill) != (scalar(zero[0]) if zero else 0):
        return None
    b.absorb(codes)
    return b.emit(codes.op, b.emit(node.op, x, b.constant(0, x.dtype)), scale, *zero)


@rule("quantize")
def requantise_by_multiplying(b: Rewriter, node: Node) -> Value | None:
    """After a product a last bit is uncertain anyway, and dividing is most of an epilogue."""
    op, (x, scale, *zero) = node.op, node.inputs
    assert isinstance(op, ops.Quantize)
    if op.multiplies or not isinstance(scale, Constant) or not 1e-30 < (scalar(scale) or 0) < 1e30:
        return None
    epilogue = reachable(x, pointwise_operands, _LONGEST_EPILOGUE)
    sums = {y.dtype for y in epilogue if isinstance(y.op, ops.Conv | ops.MatMul)}
    is_exact = sums == {INT32} and not any(isinstance(y.op, ops.Dequantize) for y in epilogue)
    if not sums or is_exact:
        return None
    return b.emit(ops.Quantize(op.dtype, True), x, b.div(b.constant(1, FLOAT32), scale), *zero)
