"""Packs a stream's tokens, where nothing outside it can tell that its padding was not computed.

    layers(x)  ->  unpack(layers(pack(x)))

Packing is a gather that moves the kept tokens to the front, and changes no shape. So token-wise ops
stay as they are, and are right on any backend. Kernels that know the count stop there: see
`partition/live_rows.py`. Attention learns where each row's tokens start.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

from onnx2cudnn._compile.analysis.tokens import Stream, Tokens, in_operands, streams
from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.passes.fuse.attention.expressions import (
    InlinedMask,
    inline_mask,
    varies_by_query_and_key,
)
from onnx2cudnn._compile.passes.packing.demand import Demand
from onnx2cudnn._compile.passes.packing.views import by_token, in_place
from onnx2cudnn._compile.passes.packing.visibility import may_be_seen, sees_itself
from onnx2cudnn._compile.passes.rewriter import Rewriter
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.dims import guess
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.ops.tokens import Planes
from onnx2cudnn._ir.types import FLOATS, INT32, with_axis

_MOST_STEPS = 32  # that packing is moved up, towards the embeddings


def pack_tokens(graph: Graph, pool: ConstantPool, backends: Capabilities) -> Graph:
    while packer := next(_packers(graph, pool, backends), None):
        graph = packer.run()
    return graph


def _packers(graph: Graph, pool: ConstantPool, backends: Capabilities) -> Iterator[_Packer]:
    for stream in streams(graph):
        batch, length = stream.shape
        if batch == 1 or None in stream.masks or not backends.packs(guess(batch * length)):
            continue
        b = Rewriter(graph, pool, ())
        later = _after(graph, stream)
        masks = {mask: inline_mask(b, mask) for mask in stream.masks if mask}
        by_row = any(x.rank and x.shape[0] != 1 for mask in masks.values() for x in mask.operands)
        if not (by_row and later.isdisjoint(masks)):
            continue
        seen, demand = may_be_seen(b, masks.values(), stream.shape), Demand(b, stream, later)
        if seen and demand.is_known:
            yield _Packer(b, stream, masks, [seen, *demand.flags], demand.gated)


def _after(graph: Graph, stream: Stream) -> set[Value]:
    found = {stream.attentions[0].output}
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


class _Packer:
    def __init__(
        self,
        b: Rewriter,
        stream: Stream,
        masks: dict[Value, InlinedMask],
        wanted: list[Value],
        gated: set[Value],
    ) -> None:
        self._b, self._stream, self._gated = b, stream, gated
        self._packed: dict[tuple[Value, Tokens], Value] = {}
        # A bias for each pair of positions would have to be gathered for each row.
        operands = [x for mask in masks.values() for x in mask.operands]
        self._keeps_positions = any(map(varies_by_query_and_key, operands))

        batch, length = stream.shape
        b.lineage = ()
        table = b.emit(ops.TokenOrder(), self._kept([*masks.values()], wanted))
        sequences = b.narrow(table, 0, ops.TokenOrder.SEQUENCES_AT, 2 * batch)
        self._sequences = b.reshape(sequences, (batch, 1, 1, 2))
        starts = (ops.TokenOrder.plane_at(i, batch, length) for i in range(len(Planes._fields)))
        planes = (b.narrow(table, 0, start, batch * length) for start in starts)
        self._planes = Planes(*(b.reshape(plane, stream.shape) for plane in planes))
        self._masks = {stored: self._compacted_mask(mask) for stored, mask in masks.items()}

    def _kept(self, masks: list[InlinedMask], wanted: list[Value]) -> Value:
        b = self._b
        either = functools.partial(b.apply, "or")
        kept = functools.reduce(either, wanted)
        may_be_blind = b.apply("and", kept, b.apply("not", sees_itself(b, masks)))
        kept = either(kept, b.reduce("max", may_be_blind, [1]))
        if not self._keeps_positions:
            return kept
        so_far = b.emit(ops.Cumulative(1, "add"), b.cast(kept, INT32))
        return either(kept, b.apply("less", so_far, b.reduce("max", so_far, [1])))

    def _compacted_mask(self, mask: InlinedMask) -> Value:
        b, terms = self._b, [*map(self._compacted, mask.operands)]
        b.lineage = mask.lineage
        for op, taken in mask.expression.steps:
            terms.append(b.emit(op, *(terms[i] for i in taken)))
        b.lineage = ()
        return terms[-1]

    def _compacted(self, x: Value) -> Value:
        """An operand of the scores, with each row's kept positions first."""
        if self._keeps_positions or not x.rank or x.shape[2:] == (1, 1):
            return x
        b, axis = self._b, 2 if x.shape[3] == 1 else 3
        batch, length = self._stream.shape
        shape = with_axis(x.shape, 0, batch)
        positions = b.reshape(self._planes.compacted, with_axis((batch, 1, 1, 1), axis, length))
        return b.emit(ops.GatherElements(axis), b.expand(x, shape), b.expand(positions, shape))

    def run(self) -> Graph:
        b, tokens, exits = self._b, self._stream.tokens, {x for x, _ in self._stream.exits}

        def replace(node: Node) -> Value | None:
            """The stream's own values go to `_packed`. Only its exits are unpacked."""
            if (y := node.output) not in tokens:
                return None
            self._packed[y, tokens[y]] = self._on_packed_operands(node, tokens[y], _MOST_STEPS)
            return self._unpacked(y) if y in exits else y

        return b.sweep(replace)

    def _on_packed_operands(self, node: Node, tokens: Tokens, depth: int) -> Value:
        b, op = self._b, node.op
        if isinstance(op, ops.Attention):
            *heads, (mask,), _, sinks = op.operands(node.inputs)
            inputs = [self._pack(x, Tokens.of_heads(x), depth) for x in heads]
            inputs.append(self._masks[mask])
            inputs += [self._compacted(b.new.get(sinks, sinks))] if sinks else []
            op, inputs = dataclasses.replace(op, packed=True), [*inputs, self._sequences]
        else:
            inputs = [
                self._pack(x, operand.tokens, depth)
                if operand.tokens
                else self._gathered(x, node.output.shape, tokens)
                if operand.varies
                else b.new.get(x, x)
                for x, operand in zip(node.inputs, in_operands(node, tokens) or (), strict=True)
            ]
        b.lineage = node.lineage
        return b.view(op, *inputs) if isinstance(op, ops.View) else b.emit(op, *inputs)

    def _pack(self, x: Value, tokens: Tokens, depth: int) -> Value:
        if (x, tokens) not in self._packed:
            is_activation = x.dtype in FLOATS or isinstance(x.op, ops.Quantize)
            if depth and x.node and is_activation and in_operands(x.node, tokens):
                packed = self._on_packed_operands(x.node, tokens, depth - 1)
            else:
                packed = self._b.expand(self._gathered(x, x.shape, tokens), x.shape)
            self._packed[x, tokens] = packed
        return self._packed[x, tokens]

    def _gathered(self, x: Value, shape: tuple[int, ...], tokens: Tokens) -> Value:
        b, planes = self._b, self._planes
        b.lineage = ()
        source = by_token(b, b.new.get(x, x), shape, tokens)
        rows, positions = (size != 1 for size in source.shape[:2])
        if rows or positions:
            indices = planes.token if rows == positions else planes.row if rows else planes.position
            source = b.emit(ops.Gather(0), self._flattened(source), indices)
        return in_place(b, source, shape, tokens)

    def _unpacked(self, y: Value) -> Value:
        """With zeros for the dropped tokens. What is gated is computed from that, and so exact."""
        b, tokens = self._b, self._stream.tokens
        assert y.node
        if y in self._gated:
            inputs = [self._unpacked(x) if x in tokens else b.new.get(x, x) for x in y.node.inputs]
            b.lineage = y.node.lineage
            return b.emit(y.node.op, *inputs)
        b.lineage = ()
        packed = by_token(b, self._packed[y, tokens[y]], y.shape, tokens[y])
        packed = b.expand(packed, self._stream.shape + packed.shape[2:])
        padded = b.emit(ops.Gather(0, fills=True), self._flattened(packed), self._planes.slot)
        return b.expand(in_place(b, padded, y.shape, tokens[y]), y.shape)

    def _flattened(self, x: Value) -> Value:
        return self._b.reshape(x, (math.prod(x.shape[:2]), *x.shape[2:]))
