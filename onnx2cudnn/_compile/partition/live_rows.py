"""Tells the partitions that work on packed tokens where the real ones end."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from onnx2cudnn._compile.analysis.tokens import Factor, Tokens, in_result
from onnx2cudnn._compile.partition.partition import LiveRows, Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.types import FLOATS


class Packed(NamedTuple):
    tokens: Tokens
    order: Value  # the `TokenOrder`, which starts with the count


def packed_values(graph: Graph) -> dict[Value, Packed]:
    """Those that follow, token by token, from a gather that packs or from packed attention."""
    found: dict[Value, Packed] = {}
    for node in graph.nodes if any(isinstance(x.op, ops.TokenOrder) for x in graph.nodes) else ():
        if packed := _source(node):
            found[node.output] = packed
        for position, x in enumerate(node.inputs):
            if x in found and (tokens := in_result(node, position, found[x].tokens)):
                found[node.output] = Packed(tokens, found[x].order)
    return found


def _source(node: Node) -> Packed | None:
    op, last = node.op, node.inputs[-1]
    if not isinstance(last.root.op, ops.TokenOrder):
        return None
    if isinstance(op, ops.Attention):
        return Packed(Tokens.of_heads(node.output), last.root)
    if op != ops.Gather(0):
        return None
    batch, length = last.shape
    return Packed(Tokens(Factor(1, batch), Factor(batch, length)), last.root)


def with_live_rows(partition: Partition, packed: Mapping[Value, Packed]) -> Partition:
    """Integers are computed in full, since a block that straddles the end may index by them."""
    anchor = partition.anchor
    if anchor and isinstance(anchor.op, ops.Attention):
        return partition
    walked = [*partition.outputs]
    walked += anchor.inputs[:1] if anchor and isinstance(anchor.op, ops.RowOp) else ()
    for x in walked:
        is_activation = x.dtype in FLOATS or isinstance(x.op, ops.Quantize)
        if not (is_activation and x in packed and _lies_by_token(x, packed[x].tokens)):
            return partition
    tokens, order = packed[walked[0]]
    live = LiveRows(order, tokens.row.size * tokens.position.size)
    return dataclasses.replace(partition, live=live)


def _lies_by_token(x: Value, tokens: Tokens) -> bool:
    """Whether its axes in memory start with the rows, and then the positions."""
    outermost = [axis for axis in x.layout.order if x.layout.strides[axis]]
    if axes := tokens.own_axes(x.shape):
        return tuple(outermost[:2]) == axes
    row, position = tokens
    is_leading = row.outer == 1 and position.outer == math.prod(row)
    return is_leading and x.layout.order == tuple(range(x.rank)) and outermost[:1] == [0]
