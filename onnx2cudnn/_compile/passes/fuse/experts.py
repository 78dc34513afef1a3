"""Routes rows to their experts, where the graph gathers an expert's matrix for each row.

Rows are sorted into blocks, each of one expert, and a batched product multiplies the blocks. Each
expert has a first block, which reads its matrix in place. Rows that do not fit go to *overflow*
blocks, and only their matrices are gathered. No size depends on data, so the host never waits.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import equal, is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.scans import accumulate
from onnx2cudnn._ir.types import FLOATS, INT32, INT64

# A gathered matrix is read, written and read again.
_COST_OF_GATHERING = 3
# Larger blocks multiply more padding, and smaller ones gather more. On tensor cores the two costs
# meet where a block's rows are about this many times the root of an expert's mean load.
_LEAST_BLOCK = 16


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
    are_few = _COST_OF_GATHERING * rows <= count
    if are_few and has_terms_last:
        return None
    b.absorb_between(w, found.experts)
    x, experts = b.reshape(x, (rows, terms)), b.reshape(found.experts, (rows,))
    if are_few:
        return b.reshape(_times(b, b.unsqueeze(x, 1), _take(b, stack, experts)), y.shape)
    return b.reshape(_in_blocks(b, x, stack, experts), y.shape)


def _in_blocks(b: Rewriter, x: Value, stack: Value, experts: Value) -> Value:
    count, rows, block = stack.shape[0], x.shape[0], _LEAST_BLOCK
    while block * block * count < _LEAST_BLOCK**2 * rows:
        block *= 2
    overflow = (rows - 1) // block if rows > block else 0
    experts = b.cast(b.apply("checked_index", b.cast(experts, INT64), count), INT32)
    slots, numbers = _slots(b, experts, count, block)
    # An unused slot computes the first row again, and nothing reads it.
    unused = b.full(((count + overflow) * block,), 0, INT32)
    sources = b.reshape(b.emit(ops.Scatter(0), unused, slots, numbers), (count + overflow, block))
    results = [_times(b, _take(b, x, b.narrow(sources, 0, 0, count)), stack)]
    if rows > block:
        spilt = b.narrow(sources, 0, count, overflow)
        owners = _take(b, experts, b.select(spilt, 1, 0))
        results.append(_times(b, _take(b, x, spilt), _take(b, stack, owners)))
    return _take(b, b.flatten(b.concat(results, 0), 2), slots)


def _slots(b: Rewriter, experts: Value, count: int, block: int) -> tuple[Value, Value]:
    """Each row's place among those of all the blocks, and its own number."""
    column = b.unsqueeze(experts, 1)
    chosen = b.cast(b.apply("equal", column, b.constant(np.arange(count), INT32)), INT32)
    so_far = accumulate(b, "add", chosen, 0)
    rank = b.sub(b.squeeze(b.emit(ops.GatherElements(1), so_far, column), 1), 1)
    loads = b.select(so_far, 0, experts.size - 1)
    extra = b.div(b.apply("max", b.sub(loads, 1), 0), block)
    # An expert's overflow follows that of the experts before it, and starts at its rank `block`.
    origins = b.add(b.sub(accumulate(b, "add", extra, 0), extra), count - 1)
    origin = b.where(b.apply("less", rank, block), experts, _take(b, origins, experts))
    numbers = b.sub(b.squeeze(b.reduce("sum", so_far, [1]), 1), 1)
    return b.add(b.mul(origin, block), rank), numbers


def _take(b: Rewriter, x: Value, indices: Value) -> Value:
    return b.emit(ops.Gather(0), x, indices)


def _times(b: Rewriter, blocks: Value, matrices: Value) -> Value:
    return b.matmul(blocks, b.move_axis(matrices, 1, 2))


RULES = [route_to_experts]
