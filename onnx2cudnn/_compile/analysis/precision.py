"""Decides which float32 tensors are stored in 16 bits, and which products keep clear of TF32.

`magnitudes` goes forwards and `sensitivity` backwards, each in one sweep. Arithmetic is always in
float32.
"""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence

from onnx2cudnn._compile.analysis.magnitudes import Magnitudes, Range
from onnx2cudnn._compile.analysis.sensitivity import find_needs
from onnx2cudnn._importer.model import Block, OnnxNode
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.caches import Cache
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Graph, Kept, Node, Value
from onnx2cudnn._ir.need import Level, Need
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.products import PRODUCTS, is_8_bit, tensor_core_operands
from onnx2cudnn._ir.types import BFLOAT16, FLOAT16, FLOAT32, DType
from onnx2cudnn._util.errors import InputError

_COMPARISONS = frozenset({"equal", "less", "less_equal"})
# Each element of their results is an element of an operand.
_SELECTING = frozenset({"reduce_max", "reduce_min", "max_pool", "max", "min", "where"})


@dataclasses.dataclass(frozen=True)
class Precisions:
    narrow: Collection[Value]  # the results that are stored in 16 bits
    kept: Mapping[Node, Kept]  # the products that get more than the session's precision


def narrow_dtype(options: Options) -> DType | None:
    return {"fp16": FLOAT16, "bf16": BFLOAT16}.get(options.precision)


def may_be_float16(x: Value, options: Options) -> bool:
    """Whether a rewrite must reckon with float16's short range for `x`."""
    return x.dtype == FLOAT16 or (x.dtype == FLOAT32 and options.precision == "fp16")


def nodes_within(block: Block) -> Iterator[OnnxNode]:
    """A block's nodes, and those of its branches, loops and functions."""
    for node in block.nodes:
        yield node
        for inner in node.blocks:
            yield from nodes_within(inner)


def resolve_kept_nodes(options: Options, main: Block) -> Options:
    """Checks the names in `keep_fp32`, and adds the nodes inside any that has a body."""
    kept = set(options.keep_fp32)
    nodes = list(nodes_within(main)) if kept else []
    names = {node.name for node in nodes}
    for name in sorted(kept - names):
        writers = [node.name for node in nodes if name in node.outputs]
        close = writers or difflib.get_close_matches(name, names, 1)
        hint = f"did you mean {close[0]!r}?" if close else "`report --json` lists the names"
        raise InputError(f"there is no node {name!r} to keep in fp32\n  {hint}")
    for node in nodes:
        if node.shared_name in options.keep_fp32:
            kept.add(node.name)
        if node.name in kept:
            kept.update(inner.name for block in node.blocks for inner in block.nodes)
    return dataclasses.replace(options, keep_fp32=tuple(kept))


def choose_precisions(graph: Graph, options: Options, beyond: Sequence[Need]) -> Precisions:
    """`beyond` says what becomes of each of the graph's outputs."""
    if options.precision == "fp32":
        return Precisions((), {})
    narrow = narrow_dtype(options)
    facts = Magnitudes(graph, narrow, options.keep_fp32)
    products = [n for n in graph.nodes if tensor_core_operands(n) and n.inputs[0].dtype == FLOAT32]
    settled = _settled(graph, facts, products) if narrow else set()
    needs = find_needs(graph, facts, beyond, settled)
    kept = {
        node: found
        for node in products
        if (found := _kept(node, facts, needs.get(node.output), narrow)) and (found.exact or narrow)
    }
    if not narrow:
        return Precisions((), kept)
    wide = needs.keys() | _compared_with_selections(graph)
    stored = _narrow_values(graph, facts, wide, set(products) - kept.keys())
    # TF32 keeps as many bits as such an operand has left.
    rounded = (node for node in kept if node.inputs[0].root in stored)
    return Precisions(stored, kept | {node: kept[node]._replace(exact=False) for node in rounded})


def _selects(x: Value) -> bool:
    moving = ops.Gather, ops.GatherElements, ops.Concat, ops.Pad
    return x.op is not None and (x.op.name in _SELECTING or isinstance(x.op, moving))


def _compared_with_selections(graph: Graph) -> set[Value]:
    """As in `x == max(x)`, which is false everywhere if one side is rounded and the other not."""
    pending, found = list[Value](), set[Value]()
    for node in graph.nodes:
        if node.op.name in _COMPARISONS and node.inputs[0].dtype == FLOAT32:
            roots = [x.root for x in node.inputs]
            if any(map(_selects, roots)) and not any(isinstance(x, Constant) for x in roots):
                pending += node.inputs
    while pending:
        if (x := pending.pop()) not in found and x.node and x.dtype == FLOAT32:
            found.add(x)
            if _selects(x) or isinstance(x.op, ops.View):
                pending += x.node.inputs
    return found


def _settled(graph: Graph, facts: Magnitudes, products: Sequence[Node]) -> set[Value]:
    """What tensor cores read or write, epilogues included: these would be rounded anyway."""
    epilogues = {y for node in (*products, *filter(is_8_bit, graph.nodes)) for y in node.outputs}
    for node in graph.nodes:
        y = node.output
        if isinstance(node.op, ops.Elementwise) and not facts.adds_offset(node):
            if any(x in epilogues and x.shape == y.shape for x in node.inputs):
                epilogues.add(y)
    return epilogues.union(x.root for node in products for x in tensor_core_operands(node))


def _kept(node: Node, facts: Magnitudes, need: Need | None, narrow: DType | None) -> Kept | None:
    if isinstance(node.op, ops.Attention):  # in 16 bits, it is fused only if it may be narrow
        is_exact = need and need.level is Level.POSITION and not narrow
        return Kept(f"its result becomes {need.use}", exact=True) if need and is_exact else None
    if need and need.level > Level.STORAGE and isinstance(node.op, PRODUCTS):
        if need.level is Level.POSITION or not facts.is_hidden_layer(node):
            return Kept(f"its result becomes {need.use}", exact=need.level >= Level.RELATIVE)
    if facts.is_named(node):
        return Kept("keep_fp32 names it")
    for x in filter(facts.exceeds, node.inputs):
        what = "its weights lie" if isinstance(x, Constant) else "an operand may lie"
        return Kept(f"{what} outside the range of 16 bits")
    if facts.amplifies(node):
        return Kept("its weights are large enough for its result to overflow float16")
    if facts.multiplies_doubtful(node):
        return Kept("both its operands may be large, and its result overflow float16")
    return None


def _gathers_a_narrow_cache(node: Node) -> bool:
    x = node.inputs[0]
    return isinstance(node.op, ops.Gather) and isinstance(x, Cache) and x.layout.dtype != x.dtype


def _narrow_values(
    graph: Graph, facts: Magnitudes, wide: Collection[Value], products: Collection[Node]
) -> set[Value]:
    """The results of these narrow `products`, what follows from them, and what only feeds them."""
    results = {y for node in products for y in node.outputs}
    activations = results | {
        node.output
        for node in graph.nodes
        if isinstance(node.op, ops.Dequantize | ops.Norm)
        and node.output.dtype == FLOAT32
        and facts[node.output].rounded
    }
    activations.update(node.output for node in graph.nodes if _gathers_a_narrow_cache(node))
    for node in graph.nodes:
        if node.output.dtype == FLOAT32 and not tensor_core_operands(node):
            if not activations.isdisjoint(node.inputs):
                activations.add(node.output)

    def only_feeds(x: Value) -> bool:
        views = [x]
        for view in views:
            if view not in graph.readers:
                return False
            for reader in graph.readers[view]:
                if isinstance(reader.op, ops.View):
                    views.append(reader.output)
                elif reader not in products or view not in tensor_core_operands(reader):
                    return False
        return True

    operands = {x.root for node in products for x in tensor_core_operands(node)}
    fed = (x for x in operands if x.node and not tensor_core_operands(x.node) and only_feeds(x))
    fitting = (x for x in activations if facts[x].range is Range.FITS)
    attentions = (node for node in graph.nodes if isinstance(node.op, ops.Attention))
    masks = {x.root for node in attentions for x in node.inputs[3:]}  # which are added to scores
    return results.union(x for x in (*fitting, *fed) if x not in wide and x not in masks)
