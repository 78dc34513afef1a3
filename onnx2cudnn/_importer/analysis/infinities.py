"""Finds the outputs in which a model may mean to give an infinity, such as masked logits."""

from __future__ import annotations

from collections.abc import Iterable

from onnx2cudnn._importer.model import Block, OnnxNode
from onnx2cudnn._ir.constants import Constant, magnitude
from onnx2cudnn._ir.types import FLOATS

_HUGE = 1e38  # two masks of this size may add up to infinity
# Ops that give an infinity for some ordinary operand.
_SINGULAR = frozenset({"Log", "ReduceLogSum", "Reciprocal", "Atanh"})
# Ops that no infinity is meant to pass through.
_ENDING = frozenset(
    """Conv ConvTranspose MatMul Gemm Einsum MatMulNBits LSTM GRU RNN Softmax Sigmoid Tanh Sin Cos
    Erf LayerNormalization RMSNormalization SimplifiedLayerNormalization InstanceNormalization
    GroupNormalization Shape Size Equal Less LessOrEqual Greater GreaterOrEqual IsInf IsNaN ArgMax
    ArgMin""".split()
)


def names_that_may_be_infinite(block: Block, given: Iterable[str] = ()) -> set[str]:
    """Those that a mask, a logarithm or a division leads to. `given` are such names outside."""
    found = set(given)
    for node in block.nodes:
        if not (node.op_type in _ENDING or _divides_by_root(node, block)):
            found.update(name for name in node.reads if _is_mask(block.constants.get(name)))
            found.update(_infinite_outputs(node, block, found))
    return found.union(name for name in block.outputs if _is_mask(block.constants.get(name)))


def _divides_by_root(node: OnnxNode, block: Block) -> bool:
    """Whether it is the division of a norm that is spelled out."""
    divisor = block.producer(node.inputs[-1]) if node.op_type in ("Div", "Reciprocal") else None
    return divisor is not None and divisor.op_type == "Sqrt"


def _infinite_outputs(node: OnnxNode, block: Block, found: set[str]) -> Iterable[str]:
    if not node.blocks:
        return node.outputs if _is_source(node, block) or not found.isdisjoint(node.inputs) else ()
    results: list[str] = []
    for inner in node.blocks:
        arguments = () if found.isdisjoint(node.inputs) else inner.inputs
        within = names_that_may_be_infinite(
            inner, [*found.intersection(inner.captures), *arguments]
        )
        own = inner.outputs[1:] if node.op_type == "Loop" else inner.outputs  # past the condition
        results += (name for name, y in zip(node.outputs, own, strict=False) if y in within)
    return results


def _is_source(node: OnnxNode, block: Block) -> bool:
    if node.op_type in ("Div", "Pow"):
        other = block.constants.get(node.inputs[1])
        if other is None:
            return True
        return bool((other.array < 0 if node.op_type == "Pow" else other.array == 0).any())
    return node.op_type in _SINGULAR or any(map(_is_mask, node.attributes.values()))


def _is_mask(x: object) -> bool:
    return isinstance(x, Constant) and x.dtype in FLOATS and x.fact(magnitude) >= _HUGE
