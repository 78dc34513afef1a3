"""The backward half of the precision analysis: how much a value's readers magnify its error.

A need goes back through arithmetic, movement and the products of a front end. It ends where float32
would gain nothing: at a function that forgets its operand's size, and at what a hidden layer has
rounded already. Only a position reaches into a hidden layer, and only into the last one.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

from onnx2cudnn._compile.analysis.magnitudes import (
    LARGEST_BIAS,
    LARGEST_PEAK,
    Magnitudes,
    is_square,
)
from onnx2cudnn._ir import need, ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.need import Level, Need
from onnx2cudnn._ir.products import PRODUCTS
from onnx2cudnn._ir.types import FLOATS, INTEGERS

_MAGNIFYING = (
    dict.fromkeys(("sin", "cos", "tan"), need.ANGLE)
    | dict.fromkeys(("log", "log1p", "pow"), need.LOGARITHM)
    | dict.fromkeys(("floor", "ceil", "round", "mod", "fmod"), need.WHOLE_NUMBER)
)
# These give small results all their digits, from operands of an ordinary size and precision.
_SQUASHING = frozenset({"sigmoid", "tanh", "erf", "exp", "softplus", "elu"})
_SAFE_DIVISOR = 0.5
_FORGETTING = (ops.Norm, ops.NormWithStatistics, ops.Softmax, ops.Attention, ops.Recurrent)


def find_needs(
    graph: Graph, facts: Magnitudes, beyond: Sequence[Need], settled: Collection[Value]
) -> dict[Value, Need]:
    """`beyond` has each output's need. Merely being stored asks nothing of `settled` values."""
    needs: dict[Value, Need] = {}

    def ask(x: Value, wanted: Need) -> None:
        if x.dtype not in FLOATS or isinstance(x, Constant):
            return
        if wanted.level is Level.STORAGE:
            gains = x not in settled
        else:
            gains = wanted.level is Level.POSITION or not facts[x].rounded
        if gains:
            needs[x] = max(needs.get(x, wanted), wanted)

    for y, wanted in zip(graph.outputs, beyond, strict=True):
        ask(y, need.OUTPUT)
        ask(y, wanted)
    codes: set[Value] = set()
    for node in reversed(graph.nodes):
        if _quantises(node, codes):
            codes.update(node.inputs)
            own: Iterator[tuple[Value, Need]] = ((x, need.CODE) for x in node.inputs)
        else:
            own = _own_needs(node, facts)
        for x, wanted in own:
            ask(x, wanted)
        if (inherited := needs.get(node.output)) and (passed := _passed_on(node, inherited, facts)):
            for x in node.inputs:
                ask(x, passed)
    return needs


def _quantises(node: Node, codes: Collection[Value]) -> bool:
    """Whether it is a step in rounding to 8 bits, which any float has digits enough for."""
    y = node.output
    if isinstance(node.op, ops.Cast) and y.dtype in INTEGERS:
        return y.dtype.itemsize == 1
    return y in codes and node.op.name in ("min", "max", "relu", "add", "round", "floor")


def _own_needs(node: Node, facts: Magnitudes) -> Iterator[tuple[Value, Need]]:
    """What an op asks of its operands, whatever becomes of its result."""
    op, x = node.op, node.inputs[0]
    if isinstance(op, ops.Cast) and op.dtype in INTEGERS:
        yield x, need.INDEX
    elif isinstance(op, ops.Quantize | ops.DynamicQuantize):
        if op.name == "quantize" and node.output.dtype.itemsize > 1:
            yield x, need.WHOLE_NUMBER
        elif not facts[x].rounded:
            yield x, need.CODE
    elif isinstance(op, ops.Sample):
        yield node.inputs[1], need.INDEX
    elif isinstance(op, ops.Suppress):
        yield x, need.COORDINATE
    elif wanted := _MAGNIFYING.get(op.name):
        if wanted is not need.ANGLE or facts[x].bounds.peak > math.pi:
            yield x, wanted
    elif is_square(node):
        yield x, need.POWER
    elif op.name == "div" and not isinstance(divisor := node.inputs[1], Constant):
        if facts[divisor].bounds.least < _SAFE_DIVISOR:
            yield divisor, need.DIVISOR
    elif facts.rescales(node):
        yield from ((operand, need.RESCALED) for operand in node.inputs)


def _passed_on(node: Node, wanted: Need, facts: Magnitudes) -> Need | None:
    """What an op's operands need, for its result to have what is `wanted`."""
    op = node.op
    if isinstance(op, PRODUCTS):
        if wanted.level is Level.POSITION:
            return wanted._replace(level=Level.ABSOLUTE)
        return None if wanted.level is Level.STORAGE or facts.is_hidden_layer(node) else wanted
    if isinstance(op, ops.Attention | ops.Recurrent | ops.Dequantize):
        return None
    if wanted.level is Level.STORAGE:
        # A box's corner is the small difference of two large numbers, once a grid is added.
        return need.COORDINATE if wanted is need.OUTPUT and _adds_grid(node, facts) else wanted
    if isinstance(op, _FORGETTING) or (op.name in _SQUASHING and wanted.level < Level.ABSOLUTE):
        return None
    return wanted


def _adds_grid(node: Node, facts: Magnitudes) -> bool:
    """Whether it adds a table of large numbers, which is neither a product's bias nor a mask."""
    if node.op.name in ("add", "sub"):
        for x, table in (node.inputs, node.inputs[::-1]):
            if isinstance(table, Constant) and table.size > 1:
                is_bias = isinstance(x.op, PRODUCTS) and table.size == max(table.shape)
                return not is_bias and LARGEST_BIAS < facts[table].bounds.peak <= LARGEST_PEAK
    return False
