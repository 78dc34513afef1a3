"""The gradient of a sum, through activations and pointwise arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.model import Block
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.ops.pointwise import FUNCTIONS
from onnx2cudnn._ir.types import FLOATS, require, with_rank
from onnx2cudnn._util.errors import ModelError, UnsupportedError

# From a builder, the result's gradient and the result, then the operands: each operand's gradient.
_RULES: dict[str, Callable[..., list[Value | None]]] = {
    "add": lambda b, dy, y, p, q: [dy, dy],
    "sub": lambda b, dy, y, p, q: [dy, b.apply("neg", dy)],
    "mul": lambda b, dy, y, p, q: [b.mul(dy, q), b.mul(dy, p)],
    "div": lambda b, dy, y, p, q: [b.div(dy, q), b.apply("neg", b.div(b.mul(dy, y), q))],
    "pow": lambda b, dy, y, p, q: [
        b.mul(dy, b.mul(q, b.apply("pow", p, b.sub(q, 1)))),
        b.mul(dy, b.mul(y, b.apply("log", p))),
    ],
    "max": lambda b, dy, y, p, q: _routed(b, b.apply("less", p, q), dy)[::-1],
    "min": lambda b, dy, y, p, q: _routed(b, b.apply("less", q, p), dy)[::-1],
    "where": lambda b, dy, y, condition, p, q: [None, *_routed(b, condition, dy)],
    "neg": lambda b, dy, y, x: [b.apply("neg", dy)],
    "abs": lambda b, dy, y, x: [b.mul(dy, b.apply("sign", x))],
    "exp": lambda b, dy, y, x: [b.mul(dy, y)],
    "log": lambda b, dy, y, x: [b.div(dy, x)],
    "sqrt": lambda b, dy, y, x: [b.div(dy, b.mul(y, 2))],
    "sin": lambda b, dy, y, x: [b.mul(dy, b.apply("cos", x))],
    "cos": lambda b, dy, y, x: [b.mul(dy, b.apply("neg", b.apply("sin", x)))],
    "erf": lambda b, dy, y, x: [
        b.mul(dy, b.mul(b.apply("exp", b.apply("neg", b.mul(x, x))), 2 / math.sqrt(math.pi)))
    ],
    "cast": lambda b, dy, y, x: [b.cast(dy, x.dtype)],
}


def _routed(b: Tracer, condition: Value, dy: Value) -> list[Value | None]:
    return [b.where(condition, dy, 0), b.where(condition, 0, dy)]


@lowers("Gradient", domain="ai.onnx.preview.training", pins=True)
def gradient(
    b: Tracer, *inputs: Value, xs: tuple[str, ...], y: str, zs: tuple[str, ...] = ()
) -> tuple[Value, ...]:
    """`inputs` give `xs` and `zs` their values, which may differ from those in the graph."""
    require(len(inputs) == len(xs + zs), "it needs one input for each of xs and zs")
    # Traced on stand-ins, so that constants do not fold and equal inputs stay apart.
    stand_ins = [Value(x.type) for x in inputs]
    (result,) = b.inline(_ancestry(b.block, xs + zs, y), stand_ins)
    if not isinstance(result, Value) or result.dtype not in FLOATS:
        raise ModelError(f"'{y}' is not a tensor of floats")
    nodes, varying = Graph(stand_ins, [result]).nodes, set(stand_ins[: len(xs)])
    actual = dict(zip(stand_ins, inputs, strict=True))
    for node in nodes:
        actual.update(
            zip(
                node.outputs,
                b.emit_all(node.op, *(actual.get(x, x) for x in node.inputs)),
                strict=True,
            )
        )
        if varying.intersection(node.inputs):
            varying.update(output for output in node.outputs if output.dtype in FLOATS)

    gradients = {result: b.full(result.shape, 1, result.dtype)}
    for node in reversed(nodes):
        if not any(output in gradients and output in varying for output in node.outputs):
            continue
        for x, term in zip(
            node.inputs, _backwards(b, node, gradients, actual, varying), strict=False
        ):
            if term and x in varying:
                spread = [i for i, n in enumerate(with_rank(x.shape, node.output.rank)) if n == 1]
                term = b.reshape(b.reduce("sum", term, spread), x.shape)
                gradients[x] = b.add(gradients[x], term) if x in gradients else term
    return tuple(gradients.get(x) or b.full(x.shape, 0, x.dtype) for x in stand_ins[: len(xs)])


def _backwards(
    b: Tracer,
    node: Node,
    gradients: dict[Value, Value],
    actual: dict[Value, Value],
    varying: set[Value],
) -> list[Value | None]:
    name, (x, *others) = node.op.name, (actual.get(x, x) for x in node.inputs)
    if name in _RULES:
        return _RULES[name](b, gradients[node.output], actual[node.output], x, *others)
    if f"{name}_gradient" in FUNCTIONS and not varying.intersection(node.inputs[1:]):
        return [b.apply(f"{name}_gradient", x, gradients[node.output], *others)]
    raise UnsupportedError(
        f"there is no gradient through {name} (node '{node.origins[-1]}'); "
        "only activations and pointwise arithmetic have one"
    )


def _ancestry(block: Block, inputs: tuple[str, ...], output: str) -> Block:
    """The part of `block` that computes `output` from `inputs`."""
    nodes = block.nodes_behind([output], given=frozenset(inputs))
    part = Block(inputs, (output,), tuple(nodes), block.constants)
    if part.captures:
        raise ModelError(
            f"'{output}' also depends on '{part.captures[0]}', which is in neither xs nor zs"
        )
    return part
