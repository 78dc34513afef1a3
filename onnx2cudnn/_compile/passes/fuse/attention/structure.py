"""Gives attention the structure of its mask, however the graph makes that mask.

    attention(q, k, v, f(x, y))  ->  attention(q, k, v, x, y, key_spans(x, y), mask=f)

The spans are found from the mask's numbers, once for all layers. They cover causal offsets,
windows and each row's lengths alike. A kernel then computes the mask only at their edges.
cuDNN takes only each row's length from them.
"""

from __future__ import annotations

import dataclasses
import functools

from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.passes.fuse.attention.expressions import InlinedMask, inline_mask
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.dims import capacity, is_symbolic
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.types import INT32, broadcast

_SHORTEST_TILE = 16  # keys


def structure_masks(graph: Graph, pool: ConstantPool, backends: Capabilities) -> Graph:
    gaining = {node for node in graph.nodes if _gains(node, backends)}
    if not gaining:
        return graph
    b = Rewriter(graph, pool, ())
    inlined = functools.cache(functools.partial(inline_mask, b))

    def replace(node: Node) -> Value | None:
        if node not in gaining:
            return None
        op = node.op
        assert isinstance(op, ops.Attention)
        q, k, v, stored, *others = (b.new.get(x, x) for x in node.inputs)
        if op.suits_cudnn and backends.needs_structure(k.shape[2]):
            return _with_lengths(b, op, q, k, v, stored)
        mask = inlined(stored) if op.raw_mask else InlinedMask(op.mask, [stored])
        spans = None
        if _may_hide_keys(mask):
            b.lineage = mask.lineage or node.lineage
            spans = b.emit(ops.KeySpans(mask.expression), *mask.operands)
            spans = None if _saves_nothing(spans, k.shape[2]) else spans
        b.lineage = (node.lineage, mask.lineage)
        op = dataclasses.replace(op, mask=mask.expression, has_spans=spans is not None)
        return b.emit(op, q, k, v, *mask.operands, *filter(None, [spans]), *others)

    return b.sweep(replace)


def _gains(node: Node, backends: Capabilities) -> bool:
    if not isinstance(node.op, ops.Attention) or node.output.shape[2] == 1:
        return False
    _, k, _, mask, _, _ = node.op.operands(node.inputs)
    if mask and node.op.suits_cudnn and backends.needs_structure(k.shape[2]):
        return not isinstance(mask[0], Constant) and mask[0].shape[1] == 1 != mask[0].shape[3]
    return bool(mask) and backends.skips_hidden_keys(node.op, k.shape[2])


def _with_lengths(
    b: Rewriter, op: ops.Attention, q: Value, k: Value, v: Value, mask: Value
) -> Value:
    batch, _, queries, _ = q.shape
    ends = b.narrow(b.emit(ops.KeySpans(), mask), 3, 2, 1)
    keys = b.expand(b.apply("max", b.reduce("max", ends, [2]), 1), (batch, 1, 1, 1))
    # cuDNN runs a bucket's spare rows too, so those get lengths, behind the ends of these views.
    rows = capacity(batch)
    at_capacity = (
        b.reduce("sum", b.full((rows, 1, queries, 1), 1, INT32), [2]),
        b.pad(keys, (0, 0, 0, 0), (rows - batch, 0, 0, 0), 1),
    )
    first_rows = ops.Slice((0,) * 4, (1,) * 4, (batch, 1, 1, 1))
    lengths = (b.emit(first_rows, x) if is_symbolic([batch]) else x for x in at_capacity)
    return b.emit(dataclasses.replace(op, has_lengths=True), q, k, v, mask, *lengths)


def _saves_nothing(spans: Value, keys: int) -> bool:
    """As a learned bias's spans do. Tuning would time attention as if they skipped all the mask."""
    if not isinstance(spans, Constant) or is_symbolic([keys]):
        return False
    plain, visible = (spans.array[..., at : at + 2].sum(-1) - keys for at in (0, 2))
    return bool((plain < _SHORTEST_TILE).all() and (visible == keys).all())


def _may_hide_keys(mask: InlinedMask) -> bool:
    """A mask for each head is a bias. Scanning it in each run would cost more than it saves."""
    _, heads, _, keys = broadcast(*(x.shape for x in mask.operands))
    return keys != 1 and (heads == 1 or all(isinstance(x, Constant) for x in mask.operands))
