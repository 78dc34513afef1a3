"""Follows the numbers in the padding through pointwise ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnx2cudnn._compile.analysis.chains import chain
from onnx2cudnn._compile.analysis.matching import with_scalar
from onnx2cudnn._compile.analysis.padding.facts import HIDING, Fill
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import scalar
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import BOOL, widened

_ABSORBING = {"and": 0, "mul": 0, "or": True}
_KEEPING_ORDER = frozenset({"add", "min", "max", "cast"})
_MOST_STEPS = 6


def fill_of_result(node: Node, fills: Sequence[Fill | None], may_be_nan: bool) -> Fill | None:
    """From its operands' `fills` along the same axis."""
    name, known = node.op.name, [fill for fill in fills if fill]
    zeroed = frozenset[str]().union(*(fill.zeroed for fill in known))
    is_exact = all(fill.is_exact for fill in known)
    if name == "where":
        return _chosen(fills, zeroed)
    if not known or name == "checked_index":
        return None
    if len(known) == len(fills) and (is_exact or _keeps_hiding(name, known)):
        operands = [np.array(x.number, y.dtype) for x, y in zip(known, node.inputs, strict=True)]
        (result,) = node.op.run(operands, [node.output.dtype])
        return Fill(widened(result).item(), zeroed, is_exact)
    if may_be_nan:
        return None
    if name in _ABSORBING and (name != "or" or node.output.dtype == BOOL):
        return next((x for x in known if x.is_exact and x.number == _ABSORBING[name]), None)
    if name in ("add", "min") and known[0].number <= HIDING:
        return known[0]._replace(is_exact=known[0].number == -math.inf)
    return None


def _keeps_hiding(name: str, fills: Sequence[Fill]) -> bool:
    scales = name == "mul" and any(fill.is_exact and fill.number > 0 for fill in fills)
    return scales or name in _KEEPING_ORDER


def _chosen(fills: Sequence[Fill | None], zeroed: frozenset[str]) -> Fill | None:
    condition, a, b = fills
    if condition and condition.is_exact:
        chosen = a if condition.number else b
        return chosen and chosen._replace(zeroed=chosen.zeroed | condition.zeroed)
    if not (a and b):
        return None
    is_exact, highest = a.is_exact and b.is_exact and a.number == b.number, max(a.number, b.number)
    return Fill(highest, zeroed, is_exact) if is_exact or highest <= HIDING else None


def operand_at_risk(node: Node) -> Value | None:
    """The operand of a quotient, logarithm or power that would make NaN of a zero."""
    name = node.op.name
    if name == "pow" and (scalar(node.inputs[1]) or -1) > 0:
        return None
    x = node.inputs[-1] if name == "div" else node.inputs[0] if name in ("log", "pow") else None
    return None if x is None or _has_epsilon(x) else x


def _has_epsilon(x: Value) -> bool:
    def before(y: Value) -> Value | None:
        is_passed = isinstance(y.op, ops.View | ops.Cast) or (y.op and y.op.name == "sqrt")
        return y.source if is_passed else None

    x = chain(x, before, _MOST_STEPS)[-1]
    return any(found[1] > 0 for name in ("max", "add") if (found := with_scalar(x, name)))
