"""Decides which float32 tensors are stored in 16 bits. Arithmetic stays in float32."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import (
    Constant,
    magnitude,
)
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.types import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INTEGERS,
    DType,
)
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


def tensor_core_operands(node: Node) -> Sequence[Value]:
    """All operands but attention's mask."""
    if not isinstance(node.op, TENSOR_CORE_OPS):
        return ()
    return node.inputs[:3] if isinstance(node.op, ops.Attention) else node.inputs


def narrow_values(graph: Graph) -> set[Value]:
    """The results that are stored narrow: tensor core results, what follows, and what feeds them.

    Left wide are values that may overflow (exponentials, squares, sums, masks, converted
    integers), values that become indices or angles, and the last steps to the model's outputs.
    """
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
        if operands := tensor_core_operands(node):
            if y not in counted and not any(
                isinstance(x, Constant) and is_large(x) for x in operands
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
        readers = graph.readers.get(x, ())
        return bool(readers) and all(
            only_feeds(r.output)
            if isinstance(r.op, ops.View)
            else x in tensor_core_operands(r) and r.output in epilogues
            for r in readers
        )

    fed = {x for x in feeding if x.node and x.dtype == FLOAT32 and not tensor_core_operands(x.node)}
    return ((activations - large) | set(filter(only_feeds, fed))) - exact | {
        x for x in epilogues if x.node and tensor_core_operands(x.node)
    }
