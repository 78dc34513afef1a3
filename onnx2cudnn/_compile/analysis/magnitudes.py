"""The forward half of the precision analysis: what the ops that give a value say about it.

One thing is presumed, since whoever asks for 16 bits asserts it: that inputs, and what a layer of
ordinary weights makes of them, fit. After a norm nothing needs presuming: see `estimates.py`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import NamedTuple

from onnx2cudnn._compile.analysis.bounds import UNBOUNDED, Bounds, constant_bounds, result_bounds
from onnx2cudnn._compile.analysis.estimates import Estimate, estimate
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, magnitude
from onnx2cudnn._ir.dims import guess
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.products import PRODUCTS, is_8_bit
from onnx2cudnn._ir.types import FLOAT16, FLOAT64, FLOATS, SMALL_FLOATS, DType, extremes

# The peaks between which a tensor suits float16. Above, there is no room for what is added to it.
# Below, its typical elements are subnormal, and lose digits.
SMALLEST_PEAK, LARGEST_PEAK = 2.0**-12, 3e4
# A product of so few terms transforms coordinates, and is bound by memory in any precision.
_FEW_TERMS = 16
# A sum of this many ordinary activations of one sign may overflow in the product that reads it.
_MANY_TERMS = 256
# A constant beyond this is a grid or an origin: adding it pushes out a value's own digits.
LARGEST_BIAS = 16

_ACTIVATIONS = frozenset(
    "relu leaky_relu elu gelu gelu_tanh silu softplus sigmoid tanh erf sin cos round".split()
)
_GROWING = frozenset({"exp", "expm1", "pow", "sinh", "cosh", "tan", "reduce_prod"})
_SHRINKING = frozenset({"sqrt", "log", "log1p", "asinh", "acosh"})
# Functions whose smallest results, far below float16's, still carry their operand's digits.
_VANISHING = frozenset({"sigmoid", "softplus", "exp", "softmax", "reduce_mean", "average_pool"})


class Range(IntEnum):
    TINY = -1  # below float16's range, until something ordinary is added to it
    FITS = 0
    DOUBTFUL = 1  # not narrowed just to save memory, though a product may narrow it
    EXCEEDS = 2  # a product that reads it runs in float32


class Stage(IntEnum):
    RAW = 0  # no product comes before it
    MIXED = 1  # products do, as in a filter bank, but no activation function after them
    HIDDEN = 2  # a network's own activation


class Facts(NamedTuple):
    """A value is `rounded` if it already bears a hidden layer's error, and 16 bits add little."""

    bounds: Bounds = UNBOUNDED
    range: Range = Range.FITS
    stage: Stage = Stage.RAW
    rounded: bool = False


def fits(peak: float, dtype: DType | None = FLOAT16) -> bool:
    """Whether a tensor whose largest magnitude is `peak` may be stored as `dtype`."""
    return peak <= LARGEST_PEAK and not (dtype == FLOAT16 and 0 < peak < SMALLEST_PEAK)


def _terms(product: Node) -> int:
    """How many are summed for each result, at most."""
    w = product.inputs[1]
    if isinstance(product.op, ops.Conv | ops.ConvTranspose):
        return w.size // product.output.shape[1]
    return guess(w.shape[-2])


def is_short(product: Node) -> bool:
    grouped = isinstance(product.op, ops.Conv | ops.ConvTranspose) and product.op.groups > 1
    return not grouped and _terms(product) <= _FEW_TERMS


def is_square(node: Node) -> bool:
    return node.op.name == "mul" and node.inputs[0] is node.inputs[1]


class Magnitudes:
    """The facts of a graph's values. The results of the nodes in `keep_fp32` count as doubtful."""

    def __init__(self, graph: Graph, narrow: DType | None, keep_fp32: Collection[str]) -> None:
        self._narrow, self._named = narrow, frozenset(keep_fp32)
        # bfloat16 has float32's range.
        self._grown = Range.EXCEEDS if narrow == FLOAT16 else Range.DOUBTFUL
        self._facts = {x: Facts() for x in graph.inputs}
        self._estimates: dict[Value, Estimate | None] = {}
        for node in graph.nodes:
            if narrow == FLOAT16:
                operands = [*map(self._estimates.get, node.inputs)]
                self._estimates[node.output] = estimate(node, operands)
            facts = self._infer(node)
            if self._outgrows(node.output) and facts.bounds.peak > LARGEST_PEAK:
                facts = facts._replace(range=Range.EXCEEDS, rounded=False)
            if self.is_named(node):
                facts = facts._replace(range=max(facts.range, Range.DOUBTFUL))
            self._facts[node.output] = facts
            for other in node.outputs[1:]:
                self._facts[other] = facts._replace(bounds=UNBOUNDED)

    def __getitem__(self, x: Value) -> Facts:
        if (facts := self._facts.get(x)) is None:
            assert isinstance(x, Constant)
            bounds = constant_bounds(x)
            facts = self._facts[x] = Facts(bounds, self._constant_range(x))
        return facts

    def is_named(self, node: Node) -> bool:
        return bool(self._named) and not self._named.isdisjoint(node.origins)

    def is_hidden_layer(self, product: Node) -> bool:
        """Whether it weighs many of a network's activations: the bulk of a model's arithmetic."""
        filters_one_signal = not isinstance(product.op, ops.MatMul) and (
            product.inputs[0].shape[1] == 1
        )
        variables = (x for x in product.inputs if not isinstance(x, Constant))
        hidden = any(self[x].stage is Stage.HIDDEN for x in variables)
        return hidden and not is_short(product) and not filters_one_signal

    def exceeds(self, operand: Value) -> bool:
        """Whether a product cannot take `operand` in 16 bits."""
        if isinstance(operand, Constant):
            return self._narrow is not None and not fits(operand.fact(magnitude), self._narrow)
        return self[operand].range in (Range.TINY, Range.EXCEEDS)

    def amplifies(self, product: Node) -> bool:
        """Whether its weights, though they fit float16, take ordinary activations out of it."""
        if self._narrow != FLOAT16 or not isinstance(product.op, PRODUCTS):
            return False
        peaks = [x.fact(magnitude) for x in product.inputs if isinstance(x, Constant)]
        is_large = any(peak * math.sqrt(_terms(product)) > LARGEST_PEAK for peak in peaks)
        return is_large or self._outgrows(product.output)

    def multiplies_doubtful(self, product: Node) -> bool:
        """Whether it multiplies two values of doubtful size, as a Gram matrix of sums does."""
        if self._narrow != FLOAT16 or not isinstance(product.op, PRODUCTS):
            return False
        operands = (self[x] for x in product.inputs)
        return all(x.range >= Range.DOUBTFUL and x.bounds.peak > LARGEST_PEAK for x in operands)

    def adds_offset(self, node: Node) -> bool:
        """Whether it adds a constant of another order than an activation: a grid or an epsilon."""
        if node.op.name not in ("add", "sub", "max"):
            return False
        peaks = [self[x].bounds.peak for x in node.inputs if isinstance(x, Constant)]
        return any(0 < peak < SMALLEST_PEAK or peak > LARGEST_BIAS for peak in peaks)

    def rescales(self, node: Node) -> bool:
        """Whether it multiplies by a factor that no value in float16's range would want."""
        if node.op.name not in ("mul", "div"):
            return False
        scales = node.inputs[1:] if node.op.name == "div" else node.inputs
        peaks = [self[x].bounds.peak for x in scales if isinstance(x, Constant)]
        return any(peak and not fits(1 / peak if node.op.name == "div" else peak) for peak in peaks)

    def _outgrows(self, x: Value) -> bool:
        found = self._estimates.get(x)
        return found is not None and found.peak > LARGEST_PEAK

    def _constant_range(self, x: Constant) -> Range:
        if self._narrow and x.dtype in FLOATS and not x.fact(magnitude) <= LARGEST_PEAK:
            return Range.EXCEEDS
        return Range.FITS

    def _infer(self, node: Node) -> Facts:
        op = node.op
        if isinstance(op, ops.View):
            return self[node.inputs[0]]
        if isinstance(op, ops.Attention | ops.Recurrent):
            return Facts(stage=Stage.HIDDEN, rounded=True)
        if is_8_bit(node):
            return Facts(stage=Stage.HIDDEN, rounded=True)
        if isinstance(op, ops.Dequantize | ops.Unpack):
            return self._decoded(node)
        variables = [self[x] for x in node.inputs if not isinstance(x, Constant)]
        stage = max((x.stage for x in variables), default=Stage.RAW)
        if isinstance(op, PRODUCTS):
            return self._product(node, stage)
        operands = [self[x] for x in node.inputs]
        bounds = result_bounds(node, [x.bounds for x in operands])
        stage = Stage.HIDDEN if self._activates(node, stage) else stage
        if node.output.dtype not in FLOATS:
            return Facts(stage=stage)
        if isinstance(op, ops.Norm):
            return Facts(bounds, stage=stage, rounded=stage is Stage.HIDDEN)
        rounded = (
            all(x.rounded for x in variables)
            and op.name not in _VANISHING
            and not self.adds_offset(node)
        )
        found = self._range(node, operands, bounds)
        return Facts(bounds, found, stage, rounded and found is Range.FITS)

    def _decoded(self, node: Node) -> Facts:
        """Codes of a few bits bear more error than 16 bits would add. A product's sums fit."""
        op, (codes, scale, *_) = node.op, node.inputs
        if codes.dtype.itemsize > 1 and self[codes].stage is not Stage.HIDDEN:
            return Facts(range=Range.EXCEEDS)
        found = Range.FITS
        if codes.dtype.itemsize == 1 and isinstance(scale, Constant):
            low, high = (0, 2**op.bits) if isinstance(op, ops.Unpack) else extremes(codes.dtype)
            peak = scale.fact(magnitude) * (high - low if codes.dtype not in SMALL_FLOATS else high)
            if not fits(peak, self._narrow):
                found = Range.EXCEEDS if peak > 1 else Range.TINY
        is_table = isinstance(codes.op, ops.Gather) and isinstance(codes.source, Constant)
        stage = Stage.HIDDEN if is_table or self[codes].stage else Stage.RAW
        return Facts(UNBOUNDED, found, stage, stage is Stage.HIDDEN and found is Range.FITS)

    def _product(self, node: Node, stage: Stage) -> Facts:
        layer = self.is_hidden_layer(node)
        found = Range.FITS
        if self.amplifies(node) or self.multiplies_doubtful(node):
            found = Range.EXCEEDS
        elif any(map(self.exceeds, node.inputs)):
            found = Range.DOUBTFUL if layer else Range.EXCEEDS
        return Facts(UNBOUNDED, found, max(stage, Stage.MIXED), layer and found is Range.FITS)

    def _activates(self, node: Node, stage: Stage) -> bool:
        op, x = node.op, node.inputs[0]
        if isinstance(op, ops.Gather):
            return isinstance(x, Constant) and x.dtype in FLOATS and x.rank > 1  # an embedding
        bends = op.name in _ACTIVATIONS or isinstance(op, ops.Norm | ops.Softmax)
        return bends and stage is Stage.MIXED

    def _range(self, node: Node, operands: Sequence[Facts], bounds: Bounds) -> Range:
        op, name, x = node.op, node.op.name, node.inputs[0]
        if bounds.peak <= LARGEST_PEAK:
            return Range.FITS if fits(bounds.peak, self._narrow) else Range.TINY
        if isinstance(op, ops.Cast | ops.BitCast) and x.dtype not in FLOATS:
            return Range.EXCEEDS
        if name in _GROWING or is_square(node):
            return self._grown
        inherited = max(facts.range for facts in operands)
        variables = [self[v].range for v in node.inputs if not isinstance(v, Constant)]
        if name in ("min", "max"):  # a limit that is never reached may be as large as it likes
            beyond = bounds.low > LARGEST_PEAK or bounds.high < -LARGEST_PEAK
            return Range.EXCEEDS if beyond else max(variables)
        if name in _SHRINKING:
            return min(inherited, Range.DOUBTFUL)
        if name == "div" and not isinstance(node.inputs[1], Constant):
            safe = inherited is Range.FITS and operands[1].bounds.least >= 1
            return Range.FITS if safe else Range.DOUBTFUL
        if name == "mul" and len(variables) == 2:  # one is the other's scale, mask or gate
            if min(variables) is Range.TINY and inherited <= Range.FITS:
                return Range.TINY
            return max(min(variables), min(inherited, Range.DOUBTFUL))
        if self.rescales(node):
            return self._rescaled(node)
        if name in ("mul", "div"):
            return variables[0]
        if name == "reduce_sum" and guess(x.size) >= _MANY_TERMS * guess(node.output.size):
            return max(inherited, self._grown)
        if name in ("reduce_sum", "cumulative") or (name == "cast" and x.dtype == FLOAT64):
            return max(inherited, Range.DOUBTFUL)
        return inherited

    def _rescaled(self, node: Node) -> Range:
        """A huge factor takes anything out of range. A tiny one may be there to bring data in."""
        x, factor = sorted(node.inputs, key=lambda operand: isinstance(operand, Constant))
        peak, before = self[factor].bounds.peak, self[x]
        if peak < 1 if node.op.name == "div" else peak > 1:
            return Range.EXCEEDS
        ordinary = before.stage is Stage.HIDDEN and before.range <= Range.FITS
        return Range.TINY if ordinary and self._narrow == FLOAT16 else Range.DOUBTFUL
