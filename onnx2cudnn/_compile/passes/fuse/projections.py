"""Merges matrix products of one input, such as attention's Q, K and V, into one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from onnx2cudnn._compile.analysis.chains import sole_reader
from onnx2cudnn._compile.analysis.magnitudes import fits
from onnx2cudnn._compile.analysis.precision import Precisions, may_be_float16
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, ConstantPool, magnitude
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.products import channels_from_end


class Projection(NamedTuple):
    result: Value
    weights: Constant
    bias: Value | None


def projection_of(graph: Graph, node: Node) -> Projection | None:
    """Matches a product with a constant matrix, and any bias that alone reads it."""
    if not isinstance(node.op, ops.MatMul):
        return None
    weights = node.inputs[1]
    is_matrix = isinstance(weights, Constant) and weights.rank == 2
    return with_bias(graph, node) if is_matrix and weights.shape[1] % 8 == 0 else None


def with_bias(graph: Graph, product: Node) -> Projection | None:
    """None unless its weights are constant, and what is added to it is a bias for each channel."""
    weights, y, axis = product.inputs[1], product.output, channels_from_end(product)
    if not isinstance(weights, Constant):
        return None
    if not ((add := sole_reader(graph, y)) and add.op.name == "add"):
        return Projection(y, weights, None)
    bias = add.operand_beside(y)
    is_bias = bias.rank >= -axis and bias.shape[axis] == bias.size == y.shape[axis]
    return Projection(add.output, weights, bias) if isinstance(bias, Constant) and is_bias else None


def _can_merge(graph: Graph, x: Value, projection: Projection, options: Options) -> bool:
    """Only views may read it, so that no fusion is given up."""
    result, weights, _ = projection
    readers = graph.readers.get(result, ())
    if not readers or not all(isinstance(r.op, ops.View | ops.Attention) for r in readers):
        return False
    # Among ordinary weights, tiny ones would go unnoticed, and be stored in 16 bits.
    if may_be_float16(weights, options) and not fits(weights.fact(magnitude)):
        return False
    return result.rank == x.rank


def merge_projections(
    graph: Graph, pool: ConstantPool, options: Options, precisions: Callable[[], Precisions]
) -> Graph:
    """Those that are kept wider merge only with their like, since they are much slower."""
    siblings: dict[Value, dict[Node, Projection]] = {}
    for node in graph.nodes:
        projection = projection_of(graph, node)
        if projection and _can_merge(graph, node.inputs[0], projection, options):
            siblings.setdefault(node.inputs[0], {})[node] = projection
    if all(len(each) == 1 for each in siblings.values()):
        return graph
    is_exact = {node: kept.exact for node, kept in precisions().kept.items()}
    groups: dict[tuple[Value, bool | None], list[Projection]] = {}
    for x, projections in siblings.items():
        for node, projection in projections.items():
            groups.setdefault((x, is_exact.get(node)), []).append(projection)
    merging = {p.result: key for key, group in groups.items() if len(group) > 1 for p in group}

    @functools.cache
    def merged(key: tuple[Value, bool | None]) -> dict[Value, Value]:
        (x, _), group = key, groups[key]
        widths = [p.weights.shape[1] for p in group]
        for p in group:
            b.absorb_between(p.result, x)
        y = b.matmul(b.new.get(x, x), b.concat([p.weights for p in group], 1))
        if any(p.bias for p in group):
            biases = [
                b.reshape(p.bias, (width,)) if p.bias else b.full((width,), 0, x.dtype)
                for p, width in zip(group, widths, strict=True)
            ]
            y = b.add(y, b.concat(biases, 0))
        return dict(zip((p.result for p in group), b.split(y, y.rank - 1, widths), strict=True))

    b = Rewriter(graph, pool, ())
    return b.sweep(
        lambda node: merged(key)[node.output] if (key := merging.get(node.output)) else None
    )
