"""Routes rows to their experts, where the graph gathers an expert's matrix for each row.

Rows are sorted into blocks, each of one expert, and a batched product multiplies the blocks. Its
kernel reads each block's matrix where it lies. There are blocks enough for any routing, and those
that go unused have no matrix. So no size depends on data, and the host never waits.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import equal, is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.scans import accumulate
from onnx2cudnn._ir.types import FLOATS, INT32, INT64, with_axis

_EXPERTS_FOR_EACH_ROW = 2  # from which few rows share an expert, and sorting them gains nothing
_BLOCKS = 8, 16, 32, 64  # rows. A block should hold nearly all of an expert's


class _Gathered(NamedTuple):
    stack: Value  # of matrices
    experts: Value
    is_transposed: bool = False


def _gathered(b: Rewriter, w: Value) -> _Gathered | None:
    """`w` as `stack[experts]`, looking through a transpose of each matrix and its unpacking."""
    op, inputs = w.op, w.node.inputs if w.node else ()
    if op == ops.Gather(0) and inputs[0].rank == 3:
        return _Gathered(inputs[0], inputs[1])
    swap = ops.Transpose((*range(w.rank - 2), w.rank - 1, w.rank - 2))
    if op == swap and (found := _gathered(b, w.source)):
        return found._replace(is_transposed=not found.is_transposed)
    if isinstance(op, ops.Unpack):
        parts = [part for x in inputs if (part := _gathered(b, x)) and not part.is_transposed]
        if len(parts) == len(inputs) and len({part.experts for part in parts}) == 1:
            return _Gathered(b.emit(op, *(part.stack for part in parts)), parts[0].experts)
    return None


@rule("matmul")
def route_to_experts(b: Rewriter, node: Node) -> Value | None:
    """x[i] @ stack[experts[i]], or stack[experts[i]] @ x[i], for one vector `x[i]` each."""
    (left, right), y = node.inputs, node.output
    if right.rank < 3 or y.dtype not in FLOATS or left.dtype != y.dtype:
        return None
    if y.shape[-2] == 1 and (found := _gathered(b, right)):
        x, w, has_terms_last = left, right, found.is_transposed
    elif y.shape[-1] == 1 and (found := _gathered(b, left)):
        x, w, has_terms_last = right, left, not found.is_transposed
    else:
        return None
    # Products read weights with their terms last, and a gather should share that copy of them.
    stack = found.stack if has_terms_last else b.move_axis(found.stack, 1, 2)
    (count, _, terms), rows = stack.shape, found.experts.size
    if is_symbolic(stack.shape) or not equal(x.size, rows * terms):
        return None
    are_few = _EXPERTS_FOR_EACH_ROW * rows <= count
    if are_few and has_terms_last and w is right and y.rank == 3:
        return None
    b.absorb_between(w, found.experts)
    experts = b.reshape(found.experts, (rows,))
    if are_few:
        return b.reshape(
            _times(b, b.reshape(x, (rows, 1, terms)), _take(b, stack, experts)), y.shape
        )
    uses = 1
    if x.rank == 4 and isinstance(x.op, ops.Expand) and x.source.shape == with_axis(x.shape, 1, 1):
        x, uses = x.source, x.shape[1]
    return b.reshape(
        _in_blocks(b, b.reshape(x, (rows // uses, terms)), uses, stack, experts), y.shape
    )


def _in_blocks(b: Rewriter, x: Value, uses: int, stack: Value, experts: Value) -> Value:
    """Each row of `x` goes to so many `experts` in turn."""
    count, rows = stack.shape[0], experts.size
    block = next((n for n in _BLOCKS[:-1] if 2 * rows <= n * count), _BLOCKS[-1])
    blocks = count + (rows - 1) // block
    experts = b.cast(b.apply("checked_index", b.cast(experts, INT64), count), INT32)
    slots, numbers = _slots(b, experts, count, block)
    # An unused slot names no row, and so gathers zeros.
    unused = b.full((blocks * block,), np.iinfo(np.int32).max, INT32)
    sources = b.reshape(b.emit(ops.Scatter(0), unused, slots, numbers), (blocks, block))
    owners = b.sub(_take_or_zeros(b, b.add(experts, 1), b.select(sources, 1, 0)), 1)
    matrices = _take_or_zeros(b, stack, b.where(b.apply("less", owners, 0), count, owners))
    products = _times(b, _take_or_zeros(b, x, b.div(sources, uses)), matrices)
    return _take(b, b.flatten(products, 2), slots)


def _slots(b: Rewriter, experts: Value, count: int, block: int) -> tuple[Value, Value]:
    """Each row's place among those of all the blocks, and its own number."""
    column = b.unsqueeze(experts, 1)
    chosen = b.cast(b.apply("equal", column, b.constant(np.arange(count), INT32)), INT32)
    so_far = accumulate(b, "add", chosen, 0)
    rank = b.sub(b.squeeze(b.emit(ops.GatherElements(1), so_far, column), 1), 1)
    needed = b.div(b.add(b.select(so_far, 0, experts.size - 1), block - 1), block)
    firsts = b.sub(accumulate(b, "add", needed, 0), needed)
    numbers = b.sub(b.squeeze(b.reduce("sum", so_far, [1]), 1), 1)
    return b.add(b.mul(_take(b, firsts, experts), block), rank), numbers


def _take_or_zeros(b: Rewriter, x: Value, indices: Value) -> Value:
    return b.emit(ops.Gather(0, fills=True), x, indices)


def _take(b: Rewriter, x: Value, indices: Value) -> Value:
    return b.emit(ops.Gather(0), x, indices)


def _times(b: Rewriter, blocks: Value, matrices: Value) -> Value:
    return b.matmul(blocks, b.move_axis(matrices, 1, 2))


RULES = [route_to_experts]
