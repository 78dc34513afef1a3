"""The passes that take a traced graph to one with layouts, in the order that they run.

`rewrite` applies a list of local rules in one sweep. Every other pass is a function of the graph.
"""

from collections.abc import Iterator
from functools import partial

from onnx2cudnn._compile.analysis.precision import choose_precisions
from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.passes.canonicalise import hoisting, row_order, shuffles, simplify, views
from onnx2cudnn._compile.passes.dynamic import kv_cache
from onnx2cudnn._compile.passes.dynamic.pad_to_bucket import pad_to_bucket
from onnx2cudnn._compile.passes.fuse import (
    activations,
    attention,
    experts,
    folding,
    norms,
    rotary,
    upsampling,
)
from onnx2cudnn._compile.passes.fuse.gates import split_gates
from onnx2cudnn._compile.passes.fuse.projections import merge_projections
from onnx2cudnn._compile.passes.layout import filters
from onnx2cudnn._compile.passes.layout.assignment import assign_layouts
from onnx2cudnn._compile.passes.layout.channels import pad_channels
from onnx2cudnn._compile.passes.layout.heads import pad_heads
from onnx2cudnn._compile.passes.layout.joins import join_in_place
from onnx2cudnn._compile.passes.packing import pack_tokens
from onnx2cudnn._compile.passes.quantise import qdq
from onnx2cudnn._compile.passes.quantise.eight_bit import use_8_bit_products
from onnx2cudnn._compile.passes.rewriter import Rule, rewrite
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.graph import Graph
from onnx2cudnn._ir.options import Options, Stage


def run_passes(
    graph: Graph, pool: ConstantPool, options: Options, backends: Capabilities
) -> Iterator[tuple[Stage, Graph]]:
    """Yields an equivalent graph after each stage. In the last, every value has a layout."""
    # Only the traced graph says these things of its outputs.
    output_needs = graph.output_needs
    state_outputs = {i for i, y in enumerate(graph.outputs) if isinstance(y.op, ops.Keep)}

    # KV caches are marked first, since fusing attention asks whether its keys are one.
    graph = kv_cache.append_in_place(graph, pool)
    graph = rewrite(graph, pool, _recognition_rules(options, backends))
    yield "recognise", graph

    # Folding follows recognition, since it moves the scales and views that patterns are made of.
    # Shuffles go before its rules, which would move a norm or a residual into the middle of one.
    graph = shuffles.gather_shuffles(graph, pool)
    graph = rewrite(graph, pool, _folding_rules(graph, options, backends))
    yield "fold", graph

    # Heads are padded while Q, K and V each have their own weights, and so their own head width.
    graph = pad_heads(graph, pool)
    graph = merge_projections(
        graph, pool, options, partial(choose_precisions, graph, options, output_needs)
    )
    graph = split_gates(graph, pool)
    yield "merge", graph

    # Masks are still whole expressions here, and the passes above need not look past its gathers.
    graph = pack_tokens(graph, pool, backends)
    yield "pack", graph

    # The slice that this leaves after a product would hide it from folding and merging.
    graph = pad_channels(graph, pool, options, backends)
    yield "pad", graph

    # Key spans describe the mask that the kernel reads, which is the padded one.
    graph = pad_to_bucket(
        graph, pool, backends, partial(choose_precisions, graph, options, output_needs)
    )
    graph = attention.structure_masks(graph, pool, backends)
    yield "halo", graph

    # The passes above know only float products, and 8-bit kernels need their padded shapes.
    graph = use_8_bit_products(graph, pool, backends)
    yield "8-bit", graph

    # Precisions and layouts belong to particular values, so no rewrite may follow them.
    precisions = choose_precisions(graph, options, output_needs)
    graph = assign_layouts(graph, options, precisions, state_outputs)
    yield "layout", join_in_place(graph)


def with_all_attention_fused(graph: Graph, pool: ConstantPool) -> Graph:
    """For analyses, which ask what attention means, whether or not a kernel can run it."""
    return rewrite(graph, pool, [*simplify.RULES, *views.RULES, *attention.ANALYSIS_RULES])


def _recognition_rules(options: Options, backends: Capabilities) -> list[Rule]:
    return [
        *simplify.RULES,
        *views.RULES,
        *activations.RULES,
        *norms.RULES,
        *rotary.RULES,
        *kv_cache.RULES,
        *experts.RULES,
        *qdq.rules(backends),
        *attention.rules(options, backends),
    ]


def _folding_rules(graph: Graph, options: Options, backends: Capabilities) -> list[Rule]:
    return [
        *folding.rules(options),
        *filters.rules(backends),
        *shuffles.RULES,
        *views.RULES,
        *hoisting.RULES,
        *row_order.rules(graph),
        *upsampling.RULES,
    ]
