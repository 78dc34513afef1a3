"""Recognises rotary embedding, whose slices and concatenation would each take a kernel."""

from __future__ import annotations

from collections.abc import Iterator

from onnx2cudnn._compile.analysis.matching import either_order, operands
from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import FLOATS, with_axis


def _is_part(part: Value, x: Value, start: int, step: int) -> bool:
    """Whether `part` is half of the last axis of `x`, from `start` on."""
    last = x.rank - 1
    starts, steps = with_axis((0,) * x.rank, last, start), with_axis((1,) * x.rank, last, step)
    wanted = ops.Slice(starts, steps, with_axis(x.shape, last, x.shape[last] // 2))
    return part.op == wanted and part.source is x


def _pairing(first: Value, second: Value) -> tuple[Value, bool] | None:
    """What the two are the halves of, and whether they are interleaved there."""
    if not isinstance(first.op, ops.Slice):
        return None
    x = first.source
    if is_symbolic(x.shape[-1:]) or x.shape[-1] % 2 or x.dtype not in FLOATS:
        return None
    for interleaved, start, step in ((False, x.shape[-1] // 2, 1), (True, 1, 2)):
        if _is_part(first, x, 0, step) and _is_part(second, x, start, step):
            return x, interleaved
    return None


def _halves(y: Value) -> tuple[Value, Value, bool] | None:
    """The two tensors that `y` joins on its last axis, and whether it interleaves them."""
    stacked = y.source if isinstance(y.op, ops.Reshape) else y
    if (
        stacked.op != ops.Concat(stacked.rank - 1)
        or len(pieces := operands(stacked, "concat")) != 2
    ):
        return None
    if stacked is y:
        return pieces[0], pieces[1], False
    if all(isinstance(x.op, ops.Reshape) and x.shape == (*x.source.shape, 1) for x in pieces):
        return pieces[0].source, pieces[1].source, True
    return None


def _sums_of_products(y: Value, name: str) -> Iterator[tuple[Value, ...]]:
    """Each way to read `y` as a * b + c * d, or with another op in place of the sum."""
    for left, right in either_order(y, name)[: 2 if name == "add" else 1]:
        for first in either_order(left, "mul"):
            yield from (first + second for second in either_order(right, "mul"))


@rule("slice")
def member_of_each_pair(b: Rewriter, node: Node) -> Value | None:
    """reshape(x, [..., n, 2])[..., i]  ->  x[..., i::2], the spelling that the rules below know."""
    op, pairs, last = node.op, node.inputs[0], node.output.rank - 1
    assert isinstance(op, ops.Slice)
    if not isinstance(pairs.op, ops.Reshape) or min(pairs.rank - 1, pairs.source.rank) < 1:
        return None
    (*outer, count, members), whole = pairs.shape, pairs.source.shape[-1]
    if members != 2 or op.shape != (*outer, count, 1) or set(op.steps) != {1}:
        return None
    if is_symbolic([count, whole, op.starts[last]]) or whole % (2 * count):
        return None
    x = b.reshape(pairs, (*outer, 2 * count))
    return b.reshape(b.narrow(x, last - 1, op.starts[last], count, 2), op.shape)


@rule("add")
def rotation_by_swapped_halves(b: Rewriter, node: Node) -> Value | None:
    """x * cos + join(-x2, x1) * sin, with tables as wide as `x`."""
    y = node.output
    for x, cos, swapped, sin in _sums_of_products(y, "add"):
        if x.shape != y.shape or swapped.shape != y.shape or not (found := _halves(swapped)):
            continue
        negated, first, interleaved = found
        if not operands(negated, "neg") or _pairing(first, negated.source) != (x, interleaved):
            continue
        if cos.shape[-1:] == sin.shape[-1:] == x.shape[-1:]:
            b.absorb_between(y, x, cos, sin)
            return b.rotary_embedding(x, cos, sin, interleaved)
    return None


@rule("concat", "reshape")
def rotation_of_each_half(b: Rewriter, node: Node) -> Value | None:
    """join(x1 * cos - x2 * sin, x2 * cos + x1 * sin), with tables half as wide as `x`."""
    y = node.output
    if not (found := _halves(y)):
        return None
    real, imaginary, interleaved = found
    for first, cos, second, sin in _sums_of_products(real, "sub"):
        pairing = _pairing(first, second)
        if not pairing or pairing[1] != interleaved or pairing[0].shape != y.shape:
            continue
        crossed = (second, cos, first, sin) in _sums_of_products(imaginary, "add")
        if crossed and cos.shape[-1:] == sin.shape[-1:] == first.shape[-1:]:
            b.absorb_between(y, pairing[0], cos, sin)
            return b.rotary_embedding(pairing[0], cos, sin, interleaved)
    return None


RULES = [member_of_each_pair, rotation_by_swapped_halves, rotation_of_each_half]
