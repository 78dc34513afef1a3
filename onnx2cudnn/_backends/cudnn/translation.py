"""Restates a partition that the rules accept as a cuDNN graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from onnx2cudnn import cudnn
from onnx2cudnn._backends.cudnn import rules
from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.fixed_epilogue import match_affine
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.layout import Layout, channels_last
from onnx2cudnn._ir.products import matrix_strides
from onnx2cudnn._ir.types import (
    FLOAT8S,
    FLOAT16,
    INT32,
    DType,
    Shape,
    extremes,
    with_axis,
    with_rank,
)
from onnx2cudnn.cudnn._settings import ARITHMETIC
from onnx2cudnn.cudnn._tensor import packed_strides

# The shape and strides that a stored value has in cuDNN's graph.
Form: TypeAlias = Callable[[Value], tuple[Shape, Shape]]
# cuDNN has no op that rounds. Float32s near this one are whole, so adding it does, ties to even.
_ROUNDER = 1.5 * 2**23
GATED = {"gelu": "GELU", "silu": "SiLU"}  # which have a quicker spelling, for results in 16 bits


class Spelling(NamedTuple):
    """Ways to write one partition that reach other engines, or quicker code."""

    quick_gate: bool = False  # GELU or SiLU by way of tanh
    # cuDNN offers no compiled engine for a convolution whose epilogue has a precompiled one,
    # however slow that is. So the epilogue ends in a product with 1.
    ask_for_compiled: bool = False
    # A matrix product's epilogue is always compiled, and a 1x1 convolution's need not be.
    as_convolution: bool = False


PLAIN = Spelling()


def spellings(request: Request) -> list[Spelling]:
    """Those worth building, likeliest first."""
    partition, effort = request.partition, request.effort
    if rules.suits_a_convolution(partition):
        return [Spelling(as_convolution=True), *[PLAIN] * (effort.compilations > 1)]
    is_gated = partition.anchor and any(node.op.name in GATED for node in partition.nodes)
    if effort.tunes and is_gated and partition.stores_narrow:
        return [Spelling(quick_gate=True)]
    is_worth_it = rules.is_grouped(partition) or (request.is_favourite and effort.compilations > 1)
    if effort.tunes and is_worth_it and rules.has_compiled_rival(partition, request.exact):
        return [PLAIN, Spelling(ask_for_compiled=True)]
    return [PLAIN]


class Translation:
    """A partition as a cuDNN graph.

    `positions` gives each stored tensor's place among the partition's operands.
    """

    def __init__(self, partition: Partition, spelling: Spelling = PLAIN) -> None:
        self.spelling = spelling
        self.graph = cudnn.Graph()
        self.positions: dict[cudnn.Tensor, int] = {}
        self.restaged: dict[int, Layout] = {}
        self._partition = partition
        self._results: dict[Value, cudnn.Tensor] = {}
        anchor = partition.anchor
        self._form = _ANCHORS[type(anchor.op)](self, anchor) if anchor else self._chain()
        for node in partition.epilogue if partition.outputs[-1] not in self._results else ():
            self._results[node.output] = self._pointwise(node)
        for y in partition.outputs:
            result = self._results[y] * 1.0 if spelling.ask_for_compiled else self._results[y]
            tensor = self.graph.output(result, y.layout.dtype, layout=self._form(y)[1])
            self.positions[tensor] = partition.operands.index(y)

    def _input(self, x: Value, form: Form, dtype: DType | None = None) -> cudnn.Tensor:
        shape, strides = form(x)
        position = self._partition.operands.index(x)
        if dtype is not None and dtype != x.layout.dtype:
            self.restaged[position] = x.layout._replace(dtype=dtype)
        tensor = self.graph.tensor(
            shape, x.layout.dtype if dtype is None else dtype, layout=strides
        )
        self.positions[tensor] = position
        return tensor

    def _operand(self, x: Value) -> cudnn.Tensor | float:
        if isinstance(x, Constant):
            return float(x.item())
        return self._results.get(x) or self._input(x, self._form)

    def _pointwise(self, node: Node) -> cudnn.Tensor:
        operands: list[Any] = [*map(self._operand, node.inputs)]
        if isinstance(node.op, ops.Quantize):
            return self._quantize(node, *operands)
        if isinstance(node.op, ops.Dequantize):
            return self._dequantize(*operands)
        if isinstance(node.op, ops.Cast):
            return self.graph.pointwise("identity", *operands)
        name = rules.FUNCTION_NAMES[node.op.name.removesuffix("_gradient")]
        if name in ARITHMETIC:
            if node.op.name in ops.pointwise.COMMUTATIVE and node.inputs[0] not in self._results:
                if (
                    node.inputs[1] in self._results
                    or node.inputs[0].size < node.inputs[1].size
                    or isinstance(operands[0], float)
                ):
                    operands.reverse()
            if node.output.dtype == INT32:  # float32 would round sums over 2^24
                return self.graph._pointwise(name, ARITHMETIC[name], operands, compute=INT32)
            return self.graph.pointwise(name, *operands)
        if node.op.name in GATED and self.spelling.quick_gate:
            return self._gated(node.op.name, *operands)
        if node.op.name == "softplus":
            return self._softplus(*operands)
        if node.op.name.endswith("_gradient"):
            return self.graph.activation_gradient(name, *operands)
        return self.graph.activation(name, *operands)

    def _softplus(self, x: cudnn.Tensor) -> cudnn.Tensor:
        """cuDNN's is log(1 + exp(x)), which overflows from 89 up and is 0 below -17."""
        graph = self.graph
        exponent = graph.pointwise("neg", graph.pointwise("abs", x))
        rest = graph.activation("softplus", exponent)
        if any(y.layout.dtype != FLOAT16 for y in self._partition.outputs):
            e = graph.pointwise("exp", exponent)  # log(1 + e) is between e - e * e / 2 and e
            rest = graph.pointwise("min", graph.pointwise("max", rest, (e * -0.5 + 1.0) * e), e)
        return rest + graph.activation("relu", x)

    def _gated(self, name: str, x: cudnn.Tensor) -> cudnn.Tensor:
        """x * sigmoid(logit) as h + h * tanh(logit / 2), with h = x / 2.

        cuDNN's tanh is one instruction, and its erf and its sigmoid halve a product's speed.
        """
        half_logit = half = x * 0.5
        if name == "gelu":
            lowest, *middle, highest = ops.pointwise.GELU_LOGIT
            square = x * x
            factor = square * highest
            for coefficient in reversed(middle):
                factor = (factor + coefficient) * square
            half_logit = (factor + lowest) * half
        gated: cudnn.Tensor = self.graph.activation("tanh", half_logit) * half + half
        return gated

    def _quantize(
        self,
        node: Node,
        x: cudnn.Tensor,
        scale: cudnn.Tensor | float,
        zero: cudnn.Tensor | float = 0,
    ) -> cudnn.Tensor:
        """Spells a quantize in cuDNN's pointwise ops.

        Storing rounds and saturates. Codes that are not stored are whole numbers in float32.
        """
        assert isinstance(node.op, ops.Quantize)
        y, is_stored = node.output, node.output in self._partition.outputs
        codes = x * scale if node.op.multiplies else x / scale
        # A tie goes to the even neighbour before the zero point is added.
        if y.dtype not in FLOAT8S and (zero or not is_stored):
            codes = codes + _ROUNDER - _ROUNDER
        if zero:
            codes = codes + zero
        if is_stored:
            return codes
        low, high = extremes(y.dtype)
        return self.graph.pointwise("min", self.graph.pointwise("max", codes, low), high)

    def _dequantize(
        self, codes: cudnn.Tensor, scale: cudnn.Tensor | float, zero: cudnn.Tensor | float = 0
    ) -> cudnn.Tensor:
        return (codes - zero if zero else codes) * scale

    def _chain(self) -> Form:
        y = self._partition.outputs[0]

        def form(x: Value) -> tuple[Shape, Shape]:
            shape = with_rank(x.shape, y.rank) or (1,)
            return shape, packed_strides(shape, y.layout.order or (0,))

        return form

    def _windowed(self, node: Node) -> Form:
        """Convolution and pooling. One spatial axis becomes two, the first of size 1."""
        op, y = node.op, node.output
        assert isinstance(op, ops.Conv | ops.ConvTranspose | ops.Pool)
        extra = max(0, 2 - op.window.rank)

        def form(x: Value) -> tuple[Shape, Shape]:
            shape = with_rank(x.shape, y.rank)
            shape = shape[:2] + (1,) * extra + shape[2:]
            is_image = x not in node.inputs[1:] and x.shape in (node.inputs[0].shape, y.shape)
            pitch = x.layout.pitch(x.shape, 1) if is_image else None
            whole = with_axis(shape, 1, pitch or shape[1])
            return shape, packed_strides(whole, channels_last(len(shape)))

        self._form = form
        for earlier in self._partition.prologue:
            self._results[earlier.output] = self._pointwise(earlier)
        x, *w = (self._results.get(each) or self._input(each, form) for each in node.inputs)
        x.dtype = node.inputs[0].layout.dtype  # which a prologue's result is rounded to
        ones, zeros, window = (1,) * extra, (0,) * extra, op.window
        geometry: dict[str, Any] = {
            "padding": zeros + window.before,
            "end_padding": zeros + tuple(max(n, 0) for n in window.after),
            "stride": ones + window.strides,
        }
        if isinstance(op, ops.Pool):
            result = self.graph.pool(x, op.function, ones + window.size, **geometry)
        elif isinstance(op, ops.Conv):
            result = self.graph.conv(x, w[0], dilation=ones + window.dilations, **geometry)
        else:
            geometry |= {"dilation": ones + window.dilations, "groups": op.groups}
            result = self.graph.conv_transpose(x, w[0], ones + y.shape[2:], **geometry)
        self._results[y] = result
        self._precompiled_epilogue(result, form)
        return form

    def _precompiled_epilogue(self, result: cudnn.Tensor, form: Form) -> None:
        """Precompiled engines match only this order: residual, bias, ReLU."""
        epilogue = rules.precompiled_epilogue(self._partition)
        if epilogue.length == len(self._partition.nodes):
            for addend in filter(None, (epilogue.residual, epilogue.bias)):
                result = result + self._input(addend, form)
            if epilogue.activation:
                result = self.graph.activation("relu", result)
            self._results[self._partition.outputs[0]] = result

    def _matmul_as_convolution(self, node: Node) -> Form:
        """Its rows are one line of pixels."""
        x, w = node.inputs

        def form(value: Value) -> tuple[Shape, Shape]:
            columns = value.shape[-1]
            strides = matrix_strides(value, True) if value is x else None
            pitch, rows = strides[1] if strides else columns, value.size // columns
            return (1, columns, 1, rows), (rows * pitch, 1, rows * pitch, pitch)

        terms, outputs = w.shape
        filters = self._input(w, lambda _: ((outputs, terms, 1, 1), (terms, 1, terms, terms)))
        self._precompiled_epilogue(self.graph.conv(self._input(x, form), filters), form)
        return form

    def _matmul(self, node: Node) -> Form:
        if self.spelling.as_convolution:
            return self._matmul_as_convolution(node)
        y, shared = node.output, node.inputs[1].rank == 2

        def stacked(x: Value) -> Shape:
            *batch, rows, columns = with_rank(x.shape, y.rank)
            count = math.prod(batch)
            return (1, count * rows, columns) if shared else (count, rows, columns)

        def factor(x: Value) -> tuple[Shape, Shape]:
            shape, strides = stacked(x), matrix_strides(x, shared)
            assert strides
            return shape, (
                strides[0] or max(shape[1] * strides[1], shape[2] * strides[2]),
                *strides[1:],
            )

        self._results[y] = self.graph.matmul(*(self._input(x, factor) for x in node.inputs))
        return lambda x: _row_major(stacked(x))

    def _norm(self, node: Node) -> Form:
        op, (x,), affine = node.op, node.inputs, match_affine(self._partition)
        assert isinstance(op, ops.Norm) and affine
        width = math.prod(x.shape[op.axes[0] :])

        def form(value: Value) -> tuple[Shape, Shape]:
            return _row_major((value.size // width, width, 1, 1))

        dtype = None
        if self._partition.prologue:
            assert x.node
            first, second = (self._input(term, form) for term in x.node.inputs)
            data = self._results[x] = first + second
            dtype = first.dtype  # the fused engine takes no scale wider than its input
        else:
            data = self._input(x, form)
            if rules.may_narrow_affine(affine, x.layout.dtype):  # its quick engines need that
                dtype = x.layout.dtype
        scale = self._input(affine.scale, form, dtype)
        bias = self._input(affine.bias, form, dtype) if affine.bias else None
        geometry: dict[str, Any] = {"axis": 1, "epsilon": op.epsilon}
        self._results[self._partition.outputs[-1]] = (
            self.graph.layer_norm(data, scale, bias, **geometry)[0]
            if op.centred
            else self.graph.rms_norm(data, scale, bias, **geometry)
        )
        return form

    def _norm_with_statistics(self, node: Node) -> Form:
        op, x = node.op, node.inputs[0]
        assert isinstance(op, ops.NormWithStatistics)
        order = range(4) if x.layout.is_dense(x.shape) else channels_last(4)

        def form(value: Value) -> tuple[Shape, Shape]:
            sizes = with_rank(value.shape, x.rank)
            if not op.over_batch:
                return _row_major((math.prod(sizes[: op.axes[0]]), math.prod(sizes[op.axes[0] :])))
            shape = (*sizes[:2], math.prod(sizes[2:-1]), math.prod(sizes[2:][-1:]))
            return shape, packed_strides(shape, order)

        data, scale, bias = (self._input(operand, form) for operand in node.inputs)
        if op.over_batch:
            results = self.graph._batch_norm(data, scale, bias, op.epsilon)
        else:
            results = self.graph.layer_norm(data, scale, bias, epsilon=op.epsilon, statistics=True)
        self._results.update(zip(node.outputs, results, strict=True))
        return form

    def _attention(self, node: Node) -> Form:
        op = node.op
        assert isinstance(op, ops.Attention)

        def form(x: Value) -> tuple[Shape, Shape]:
            return x.shape, packed_strides(x.shape, x.layout.order, x.layout.strides)

        q, k, v, *mask = (self._input(x, form) for x in node.inputs[:4])
        lengths = [self._input(x, form) for x in op.lengths(node.inputs)]
        self._results[node.output] = self.graph.attention(
            *(q, k, v),
            scale=op.scale,
            bias=mask[0] if mask else None,
            causal=op.causal,
            window=op.window or None,
            lengths=(lengths[0], lengths[1]) if lengths else None,
        )
        return form


def _row_major(shape: Shape) -> tuple[Shape, Shape]:
    return shape, packed_strides(shape, range(len(shape)))


_ANCHORS: dict[type[ops.Op], Callable[[Translation, Node], Form]] = {
    ops.Conv: Translation._windowed,
    ops.ConvTranspose: Translation._windowed,
    ops.Pool: Translation._windowed,
    ops.MatMul: Translation._matmul,
    ops.Norm: Translation._norm,
    ops.NormWithStatistics: Translation._norm_with_statistics,
    ops.Attention: Translation._attention,
}
