"""Follows the open axes of a model's inputs through its nodes, before any size is known.

It finds the axes that are concatenated to, as a KV cache's length is, and those that must have one
size. An op that is not listed here ends the trail, so what it does not find may still be so.
"""

from __future__ import annotations

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

from onnx2cudnn._importer.model import Block, Model, OnnxNode
from onnx2cudnn._ir.constants import Constant

Place: TypeAlias = tuple[str, int]  # an input, and one of its axes


class _Origin(NamedTuple):
    """An axis of an input, and what has become of its size."""

    place: Place
    size: Literal["same", "extended", "other"] = "same"


_Axis: TypeAlias = frozenset[_Origin]
_Axes: TypeAlias = list[_Axis]
_Scope: TypeAlias = ChainMap[str, _Axes | Constant]

_UNTRACED: _Axis = frozenset()
_BROADCASTING = frozenset("Add And Div Max Mean Min Mul Or Pow Sub Sum Where".split())
_SHAPE_KEEPING = frozenset(
    """Abs Cast CastLike Clip DequantizeLinear Dropout Erf Exp Gelu Identity LayerNormalization
    LeakyRelu Log Neg Not QuantizeLinear RMSNormalization Relu RotaryEmbedding Sigmoid Softmax Sqrt
    Tanh""".split()
)
# The first of the inputs that are caches, and how many there are. Their outputs follow the first.
_ATTENTION = {
    "Attention": (4, 2),
    "com.microsoft.Attention": (4, 1),
    "com.microsoft.GroupQueryAttention": (3, 2),
    "com.microsoft.MultiHeadAttention": (6, 2),
}


class AxisFlow:
    """`joined` are the axes that anything is concatenated to, and `ties` those of one size."""

    def __init__(self, model: Model) -> None:
        self.joined: set[Place] = set()
        self.ties: dict[Place, set[Place]] = defaultdict(set)
        self._scope: _Scope = ChainMap(dict(model.main.constants))
        for x in (*model.inputs, *model.defaulted):
            if x.shape is not None and x.kind == "tensor":
                self._scope[x.name] = [
                    _UNTRACED if isinstance(size, int) else frozenset([_Origin((x.name, axis))])
                    for axis, size in enumerate(x.shape)
                ]
        self._follow(model.main, self._scope)

    def extends(self, output: str, place: Place) -> bool:
        """Whether `output` has all of that axis in the same position, and more."""
        axes, axis = _axes(self._scope, output) or [], place[1]
        return axis < len(axes) and _Origin(place, "extended") in axes[axis]

    def _follow(self, block: Block, scope: _Scope) -> list[_Axes | None]:
        for node in block.nodes:
            inputs = [_axes(scope, name) for name in node.inputs]
            if any(x is not None for x in inputs) or node.blocks:
                # A node that does not fit its inputs is reported when it is lowered.
                with suppress(LookupError, TypeError, ValueError, ZeroDivisionError):
                    results = zip(node.outputs, self._results(node, inputs, scope), strict=False)
                    scope.update((name, y) for name, y in results if name and y is not None)
        return [_axes(scope, name) for name in block.outputs]

    def _results(
        self, node: OnnxNode, inputs: list[_Axes | None], scope: _Scope
    ) -> Sequence[_Axes | None]:
        op, known = node.op_type, [x for x in inputs if x is not None]
        if op == "If":
            branches = [self._follow(b, scope.new_child(dict(b.constants))) for b in node.blocks]
            return [*map(_either, *branches)]
        if node.blocks and op not in ("Loop", "Scan", "SequenceMap"):  # a function's call
            (body,) = node.blocks
            given = {name: x for name, x in zip(body.inputs, inputs, strict=False) if x}
            return self._follow(body, ChainMap({**body.constants, **given}))
        if op in _BROADCASTING:
            return [self._aligned(known)]
        if op == "Concat":
            return [self._concatenated(known, node.attributes["axis"]) if inputs[1:] else known[0]]
        if op in _ATTENTION:
            first, count = _ATTENTION[op]
            batch = [(inputs[0] or [_UNTRACED])[0], *[_UNTRACED] * 3]
            caches = inputs[first : first + count]
            return [None, *(x and self._concatenated([x, batch], -2) for x in caches)]
        if op in ("RNN", "GRU", "LSTM") and inputs[0]:
            batch_axis = 1 - node.attributes.get("layout", 0)
            for memory in filter(None, inputs[5:7]):
                self._tied([inputs[0][batch_axis], memory[batch_axis]])
            return []
        if inputs[0] is None:
            return []
        return [_rearranged(node, inputs[0], inputs, scope)] * len(node.outputs)

    def _concatenated(self, pieces: Sequence[_Axes], axis: int) -> _Axes:
        origins = frozenset().union(*(x[axis] for x in pieces))
        self.joined.update(origin.place for origin in origins)
        result = self._aligned([_with(x, [axis], _UNTRACED) for x in pieces])
        result[axis] = frozenset(
            x._replace(size="extended") if x.size == "same" else x for x in origins
        )
        return result

    def _aligned(self, operands: Sequence[_Axes]) -> _Axes:
        columns = itertools.zip_longest(*map(reversed, operands), fillvalue=_UNTRACED)
        return [*map(self._tied, columns)][::-1]

    def _tied(self, axes: Sequence[_Axis]) -> _Axis:
        origins = frozenset().union(*axes)
        if origins not in axes:
            places = {origin.place for origin in origins if origin.size == "same"}
            for place in places:
                self.ties[place] |= places
        return origins


def _rearranged(
    node: OnnxNode, x: _Axes, inputs: Sequence[_Axes | None], scope: _Scope
) -> _Axes | None:
    """The result of an op whose axes come from its first operand `x`."""
    op, attributes, rank = node.op_type, node.attributes, len(x)

    def listed(position: int) -> Sequence[int] | None:
        """Its `axes`, which newer opsets give as an input."""
        given = scope.get(node.inputs[position]) if position < len(node.inputs) else None
        return (
            given.array.ravel().tolist() if isinstance(given, Constant) else attributes.get("axes")
        )

    if op in _SHAPE_KEEPING:
        return x
    if op == "Transpose":
        return [x[axis] for axis in attributes.get("perm") or reversed(range(rank))]
    if op == "MatMul" and len(inputs[1] or ()) == 2:
        return [*x[:-1], _UNTRACED]
    if op == "Gemm":
        return [x[attributes.get("transA", 0)], _UNTRACED]
    if op == "Gather" and (indices := inputs[1]) is not None:
        axis = attributes.get("axis", 0) % rank
        return [*x[:axis], *indices, *x[axis + 1 :]]
    if op in ("Slice", "Split"):
        cut = listed(3) or range(rank) if op == "Slice" else [attributes.get("axis", 0)]
        resized = [frozenset(origin._replace(size="other") for origin in axis) for axis in x]
        return [(resized if i in cut or i - rank in cut else x)[i] for i in range(rank)]
    if op == "Unsqueeze" and (axes := listed(1)):
        result = list(x)
        for axis in sorted(axis % (rank + len(axes)) for axis in axes):
            result.insert(axis, _UNTRACED)
        return result
    if (op == "Squeeze" or op.startswith("Reduce")) and (axes := listed(1)):
        if op != "Squeeze" and attributes.get("keepdims", 1):
            return _with(x, axes, _UNTRACED)
        return [x[i] for i in range(rank) if i not in axes and i - rank not in axes]
    return None


def _axes(scope: _Scope, name: str) -> _Axes | None:
    x = scope.get(name)
    return [_UNTRACED] * x.rank if isinstance(x, Constant) else x


def _with(x: _Axes, axes: Iterable[int], replacement: _Axis) -> _Axes:
    result = list(x)
    for axis in axes:
        result[axis] = replacement
    return result


def _either(x: _Axes | None, y: _Axes | None) -> _Axes | None:
    return [*map(frozenset.union, x, y)] if x and y and len(x) == len(y) else x or y
