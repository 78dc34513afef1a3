"""Decides which float32 tensors are stored in 16 bits. Arithmetic stays in float32."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Collection, Iterator, Sequence

from onnx2cudnn._errors import InputError
from onnx2cudnn._importer.model import Block, OnnxNode
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, magnitude
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.types import BFLOAT16, FLOAT16, FLOAT32, INTEGERS, DType
from onnx2cudnn._options import Options

# The ops that run on tensor cores. Their tensors all have one storage type.
TENSOR_CORE_OPS = (ops.Conv, ops.ConvTranspose, ops.MatMul, ops.Attention, ops.Recurrent)

_LARGEST_SAFE_CONSTANT = 3e4  # half of float16's range, leaving room for what is added to it
_GROWING = frozenset(
    {"exp", "pow", "sinh", "cosh", "tan", "reduce_sum", "reduce_prod", "cumulative"}
)
_BOUNDED = frozenset({"sigmoid", "tanh", "erf", "sin", "cos", "softmax", "layernorm", "rmsnorm"})
_ROUNDING = frozenset({"floor", "ceil", "round", "sin", "cos"})


def narrow_dtype(options: Options) -> DType | None:
    return {"fp16": FLOAT16, "bf16": BFLOAT16}.get(options.precision)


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
        if node.name in kept:
            kept.update(inner.name for block in node.blocks for inner in block.nodes)
    return dataclasses.replace(options, keep_fp32=tuple(kept))


def tensor_core_operands(node: Node) -> Sequence[Value]:
    """All operands but attention's mask."""
    if not isinstance(node.op, TENSOR_CORE_OPS):
        return ()
    return node.inputs[:3] if isinstance(node.op, ops.Attention) else node.inputs


def narrow_values(graph: Graph, keep_fp32: Collection[str]) -> set[Value]:
    """The results that are stored narrow: tensor core results, what follows, and what feeds them.

    Left wide are values that may overflow (exponentials, squares, sums, masks, converted
    integers), values that become indices or angles, and the last steps to the model's outputs.
    The results of the nodes in `keep_fp32` count as values that may overflow.
    """
    named = frozenset(keep_fp32)
    activations: set[Value] = set()
    epilogues: set[Value] = set()  # tensor core results, and pointwise functions of them
    large: set[Value] = set()
    counted: set[Value] = set()  # computed from integers alone, such as positions
    feeding: set[Value] = set()

    def is_large(x: Value) -> bool:
        if isinstance(x, Constant):
            return x.dtype == FLOAT32 and not x.fact(magnitude) <= _LARGEST_SAFE_CONSTANT
        return x in large

    for node in graph.nodes:
        y, op, inputs = node.output, node.op, node.inputs
        if y.dtype != FLOAT32:
            continue
        variables = [x for x in inputs if not isinstance(x, Constant)]
        from_integers = isinstance(op, ops.Cast) and inputs[0].dtype.itemsize > 2
        if from_integers or (op.name not in _BOUNDED and all(x in counted for x in variables)):
            counted.add(y)
        # Fused attention exists only in 16 bits. Attention that is kept was never fused.
        if named and not named.isdisjoint(node.origins) and not isinstance(op, ops.Attention):
            large.update(node.outputs)
        if operands := tensor_core_operands(node):
            if (
                y not in large
                and y not in counted
                and not any(isinstance(x, Constant) and is_large(x) for x in operands)
            ):
                activations.update(node.outputs)
                epilogues.update(node.outputs)
                feeding.update(x.root for x in operands)
            continue
        if any(x in activations for x in variables):
            activations.add(y)
        if isinstance(op, ops.Elementwise) and any(
            x in epilogues and x.shape == y.shape for x in inputs
        ):
            epilogues.add(y)
        grows = op.name in _GROWING or (op.name == "mul" and inputs[0] is inputs[1])
        if op.name not in _BOUNDED and (from_integers or grows or any(map(is_large, inputs))):
            large.add(y)

    exact: set[Value] = set()
    final = set(graph.outputs)
    for node in reversed(graph.nodes):
        y = node.output
        if tensor_core_operands(node):
            continue
        if (
            y in exact
            or node.op.name in _ROUNDING
            or (isinstance(node.op, ops.Cast) and y.dtype in INTEGERS)
        ):
            exact.update(x for x in node.inputs if x not in epilogues)
        if y in final and y not in epilogues and y not in feeding:
            final.update(node.inputs)
    exact |= final - epilogues - feeding

    def only_feeds(x: Value) -> bool:
        views = [x]
        for view in views:
            if view not in graph.readers:
                return False
            for r in graph.readers[view]:
                if isinstance(r.op, ops.View):
                    views.append(r.output)
                elif view not in tensor_core_operands(r) or r.output not in epilogues:
                    return False
        return True

    fed = {x for x in feeding if x.node and x.dtype == FLOAT32 and not tensor_core_operands(x.node)}
    return ((activations - large) | set(filter(only_feeds, fed))) - exact | {
        x for x in epilogues if x.node and tensor_core_operands(x.node)
    }
