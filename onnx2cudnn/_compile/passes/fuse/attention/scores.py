"""Reads the way from q @ k.T to the softmax as one scale, one cap and one mask."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from onnx2cudnn._compile.analysis.chains import chain, chains
from onnx2cudnn._compile.analysis.magnitudes import LARGEST_PEAK, SMALLEST_PEAK
from onnx2cudnn._compile.analysis.matching import scaled, uncast, with_scalar
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, magnitude, uniform_value
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import (
    BOOL,
    FLOAT32,
    Array,
    Shape,
    with_rank,
)

# A score this far below the others has no weight, and one this low swallows what is added to it.
_NEGLIGIBLE, SWALLOWING = -1e4, -1e30
_LEAST_GAIN = 2.0**-10  # with less, ordinary queries would underflow float16
_MOST_STEPS = 11  # between the product and the softmax


@dataclass
class Scores:
    """`product`, and the steps from it to the softmax, in order."""

    product: Value
    steps: list[tuple[Value, Value]]  # each step's result, and its operand that holds the scores

    @property
    def result(self) -> Value:
        return self.steps[-1][0] if self.steps else self.product


class Terms(NamedTuple):
    """`capped(scale * gains * product) + mask`.

    Where `visible` is false, the graph replaces the score.
    """

    scale: float
    cap: float  # or 0
    gains: Value | None  # at most 1, and the same for all of a query's keys
    mask: Value | None
    visible: Value | None


def keeps_rows(value: Value) -> bool:
    return isinstance(value.op, ops.Reshape) and value.source.shape[-2:] == value.shape[-2:]


def _scores_before(value: Value) -> list[Value]:
    """The operands that may hold the scores, where `value` scales, masks or reshapes them."""
    if keeps_rows(value) or uncast(value) is not value:
        return [value.source]
    if value.node and value.node.op.name in ("add", "sub", "mul", "div", "max", "where", "tanh"):
        return [x for x in value.node.inputs if x.type == value.type]
    return []


def trace_scores(value: Value) -> Scores | Declined:
    """Finds the matrix product behind a softmax's input, or names the op that is in the way."""
    for values in chains(value, _scores_before, _MOST_STEPS):
        if isinstance(values[-1].op, ops.MatMul):
            return Scores(values[-1], list(itertools.pairwise(values))[::-1])

    def likeliest(y: Value) -> Value | None:
        return max(_scores_before(y), key=lambda x: x.node is not None, default=None)

    op = chain(value, likeliest, _MOST_STEPS)[-1].op
    source = f"a {op.name}" if op else "an input"
    return Declined(
        f"its scores come from {source}, and not from a scaled and masked matrix product"
    )


def in_heads(b: Rewriter, value: Value, beside: Shape, shape: Shape) -> Value:
    """An operand of scores of the shape `beside`, to broadcast to those of the rank-4 `shape`."""
    if isinstance(value, Constant) and value.recipe and isinstance(value.recipe[0], ops.Expand):
        (value,) = value.recipe[1]
    value = b.cast(value, FLOAT32) if value.dtype != BOOL else value
    value = value.source if isinstance(value.op, ops.Expand) else value
    if beside == shape or math.prod(value.shape[:-2]) == 1:
        return b.reshape(value, with_rank(value.shape[-4:], 4))
    rows = with_rank(value.shape, 2)[-2:]
    return b.reshape(b.expand(value, beside[:-2] + rows), shape[:2] + rows)


def scale_and_mask(b: Rewriter, scores: Scores, scale: float, shape: Shape) -> Terms | Declined:
    """Restates the steps as `Terms`, where they can be."""
    lineage, b.lineage = b.lineage, ()
    gains: Value | None = None
    mask: Value | None = None
    visible: Value | None = None
    least_gain, inexact_fill = 1.0, False

    under_tanh: float | None = None  # the scale before a cap
    term = functools.partial(in_heads, b, shape=shape)

    for result, x in scores.steps:
        assert result.node
        name, inputs = result.node.op.name, result.node.inputs
        if name in ("reshape", "cast"):
            continue
        if inexact_fill:
            return Declined(f"a {name} follows a mask whose fill would not swallow it")
        if (factor := scaled(result)) and factor[1] > 0:
            scale, mask = scale * factor[1], mask and b.mul(mask, factor[1])
        elif name == "tanh" and not (mask or under_tanh):
            under_tanh, scale = scale, 1.0
        elif not under_tanh and (temperatures := _row_factors(b, result.node, x)):
            peak = temperatures.fact(magnitude)
            least_gain *= float(temperatures.array.min()) / peak
            if least_gain < _LEAST_GAIN:
                return Declined("its temperatures lie too far apart to move onto 16-bit queries")
            shares = term(b.div(temperatures, peak), result.shape)
            scale, gains = scale * peak, b.mul(gains, shares) if gains else shares
            mask = mask and b.mul(mask, term(temperatures, result.shape))
        elif name == "add" or (name == "sub" and inputs[0] is x):
            added = term(result.node.operand_beside(x), result.shape)
            added = b.apply("neg", added) if name == "sub" else added
            mask = b.add(mask, added) if mask else added
        elif (floor := with_scalar(result, "max")) and floor[1] <= SWALLOWING:
            mask = mask and b.apply("max", mask, floor[1])
        elif name == "where" and isinstance(other := inputs[2 if inputs[1] is x else 1], Constant):
            fill = other.fact(uniform_value)
            inexact_fill = fill is not None and fill > SWALLOWING
            if fill is None or not fill <= _NEGLIGIBLE or (inexact_fill and mask):
                return Declined("a where replaces scores with values that would still carry weight")
            # The graph replaces masked scores. Adding does the same only if the sum swallows them.
            choices = [mask or b.constant(0, FLOAT32), b.constant(min(fill, SWALLOWING), FLOAT32)]
            condition = term(inputs[0], result.shape)
            mask = b.where(condition, *(choices if inputs[1] is x else reversed(choices)))
            seen = condition if inputs[1] is x else b.apply("not", condition)
            visible = b.apply("and", visible, seen) if visible else seen
        else:
            return Declined(f"a {name} of the scores is no positive scale, cap or mask")
    b.lineage = lineage
    scale, cap = (scale * under_tanh, scale) if under_tanh else (scale, 0.0)
    return Terms(scale, cap, gains, mask and term(mask, shape), visible)


def _row_factors(b: Rewriter, node: Node, scores: Value) -> Constant | None:
    """Matches positive constants that scale whole rows, such as a temperature for each head."""
    if node.op.name != "mul" and not (node.op.name == "div" and node.inputs[0] is scores):
        return None
    other = node.operand_beside(scores)
    if not isinstance(other, Constant) or other.shape[-1:] != (1,) or not other.fact(_is_moderate):
        return None
    factors = b.cast(other, FLOAT32)
    factors = b.div(1, factors) if node.op.name == "div" else factors
    assert isinstance(factors, Constant)
    return factors


def _is_moderate(factors: Array) -> bool:
    return bool(((factors >= SMALLEST_PEAK) & (factors <= LARGEST_PEAK)).all())
