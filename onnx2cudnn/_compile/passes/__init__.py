"""Rewrites of the graph, and the order that they run in."""

from collections.abc import Iterator

from onnx2cudnn._compile.analysis.precision import choose_precisions
from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.options import Options, Stage
from onnx2cudnn._compile.passes.canonicalise import hoisting, row_order, shuffles, simplify, views
from onnx2cudnn._compile.passes.dynamic import kv_cache
from onnx2cudnn._compile.passes.dynamic.pad_to_bucket import add_halos
from onnx2cudnn._compile.passes.fuse import (
    activations,
    attention,
    folding,
    norms,
    rotary,
    upsampling,
)
from onnx2cudnn._compile.passes.fuse.gates import split_gates
from onnx2cudnn._compile.passes.fuse.projections import merge_projections
from onnx2cudnn._compile.passes.layout import filters
from onnx2cudnn._compile.passes.layout.assignment import assign_layouts
from onnx2cudnn._compile.passes.layout.heads import pad_heads
from onnx2cudnn._compile.passes.layout.joins import join_in_place
from onnx2cudnn._compile.passes.layout.padding import pad_channels
from onnx2cudnn._compile.passes.quantise import qdq
from onnx2cudnn._compile.passes.quantise.eight_bit import use_8_bit_products
from onnx2cudnn._compile.passes.rewriter import rewrite
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.graph import Graph


def run_passes(
    graph: Graph, pool: ConstantPool, options: Options, backends: Capabilities
) -> Iterator[tuple[Stage, Graph]]:
    """Gives an equivalent graph after each stage. In the last, every value has a layout."""
    beyond = graph.output_needs
    kept = {i for i, y in enumerate(graph.outputs) if isinstance(y.op, ops.Keep)}
    graph = kv_cache.keep_caches(graph, pool)
    patterns = [*simplify.RULES, *views.RULES, *activations.RULES, *norms.RULES, *rotary.RULES]
    patterns += [*kv_cache.RULES, *qdq.RULES, *attention.rules(options, backends)]
    graph = rewrite(graph, pool, patterns)
    yield "recognise", graph
    moves = [*views.RULES, *hoisting.RULES, *row_order.rules(graph), *upsampling.RULES]
    folds = [*folding.rules(options), *filters.RULES, *shuffles.RULES, *moves]
    graph = rewrite(shuffles.gather_shuffles(graph, pool), pool, folds)
    yield "fold", graph
    graph = split_gates(merge_projections(pad_heads(graph, pool), pool, options), pool)
    yield "merge", graph
    graph = pad_channels(graph, pool, options)
    yield "pad", graph
    graph = attention.add_key_spans(add_halos(graph, pool, backends), pool, backends)
    yield "halo", graph
    graph = use_8_bit_products(graph, pool, backends)
    yield "8-bit", graph
    precisions = choose_precisions(graph, options, beyond)
    yield "layout", join_in_place(assign_layouts(graph, options, precisions, kept))
