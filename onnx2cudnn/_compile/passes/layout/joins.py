"""Has the pieces of a concatenation written where they belong, so that nothing copies them.

    concat(a, b)  ->  join(a, b), where a and b are stored in the buffer of the result

It follows the layout pass, and changes that graph's strides. A piece's other readers take it where
it lies. Concatenations of a growing list, as in a DenseNet, all share the buffer of the longest.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from onnx2cudnn._compile.passes.layout.orders import Epilogues
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import guess, is_symbolic
from onnx2cudnn._ir.graph import Graph, Node, Value
from onnx2cudnn._ir.layout import SECTOR_BYTES, Layout
from onnx2cudnn._ir.products import takes_pitched
from onnx2cudnn._ir.types import FLOATS, with_axis

# Their kernels read and write at any strides.
_ANY_STRIDES = (
    ops.Elementwise,
    ops.Pool,
    ops.Reduce,
    ops.Softmax,
    ops.Norm,
    ops.Gather,
    ops.Interpolate,
    ops.Sample,
    ops.Pad,
    ops.Concat,
)


def join_in_place(graph: Graph) -> Graph:
    """In a bucket, only along an axis whose sizes are fixed."""
    concats = [n for n in graph.nodes if isinstance(n.op, ops.Concat) and n.output.dtype in FLOATS]
    if not concats:
        return graph
    joiner = _Joiner(graph)
    for node in reversed(concats):
        joiner.join(node)
    return Graph(graph.inputs, graph.outputs)


def _places(node: Node, whole: Layout) -> list[Layout]:
    """Of a concatenation's pieces, if its result lay so."""
    assert isinstance(node.op, ops.Concat)
    axis, y = node.op.axis, node.output
    starts = itertools.accumulate((x.shape[axis] for x in node.inputs), initial=0)
    return [
        ops.Slice(with_axis((0,) * y.rank, axis, start), (1,) * y.rank, x.shape).relayout(
            whole, y.shape
        )
        for x, start in zip(node.inputs, starts, strict=False)
    ]


class _Joiner:
    def __init__(self, graph: Graph) -> None:
        self._readers, self._outputs = graph.readers, set(graph.outputs)
        self._epilogues = Epilogues()
        for node in graph.nodes:
            self._epilogues.add(node)

    def join(self, node: Node) -> None:
        assert isinstance(node.op, ops.Concat)
        axis, y, first = node.op.axis, node.output, node.inputs[0]
        runs = [
            x.shape[axis] * y.layout.strides[axis] * y.layout.dtype.itemsize for x in node.inputs
        ]
        if is_symbolic(x.shape[axis] for x in node.inputs):
            return
        if any(nbytes < SECTOR_BYTES or nbytes % 16 for nbytes in map(guess, runs)):
            return
        if first.home and self._lie_in(node.inputs, first.home, _places(node, first.layout)):
            if first.layout.strides[axis] and self._can_move(y, first.layout):
                self._move(y, first.home, first.layout)

        pieces, home, places = list(node.inputs), y.buffer, _places(node, y.layout)
        copied = [
            i
            for i, (x, place) in enumerate(zip(pieces, places, strict=True))
            if not self._lie_in([x], home, [place])
            and (x in pieces[:i] or not self._can_move(x, place))
        ]
        if len(copied) > (0 if self._is_fused_anyway(y) else 1):
            return
        for i, place in enumerate(places):
            if i in copied:
                pieces[i] = Node(ops.Copy(), [pieces[i]], node.lineage).output
            self._move(pieces[i], home, place)
        node.inputs = tuple(pieces)
        node.op = y.op = ops.Join(axis)

    def _lie_in(self, pieces: Sequence[Value], home: Value, places: Sequence[Layout]) -> bool:
        return all(x.home is home and x.layout == at for x, at in zip(pieces, places, strict=True))

    def _is_fused_anyway(self, y: Value) -> bool:
        """Whether one pointwise op would pass over a concatenation, and so do all its copying."""
        readers = self._readers.get(y, ())
        return len(readers) == 1 and isinstance(readers[0].op, ops.Elementwise)

    def _can_move(self, x: Value, place: Layout) -> bool:
        if x.home or x.layout.dtype != place.dtype or not x.layout.is_dense(x.shape, place.order):
            return False
        if product := self._epilogues.get(x):
            # After a transposed convolution, a pointwise kernel writes it.
            is_written = takes_pitched(product, place, x.shape) or (
                isinstance(product.op, ops.ConvTranspose) and product is not x.node
            )
        else:
            is_written = isinstance(x.op, _ANY_STRIDES)
        return is_written and self._can_be_read(x, place)

    def _can_be_read(self, x: Value, layout: Layout) -> bool:
        def reads(reader: Node) -> bool:
            if isinstance(reader.op, ops.View):
                viewed = reader.op.relayout(layout, x.shape)
                return viewed is not None and self._can_be_read(reader.output, viewed)
            if isinstance(reader.op, ops.Join):  # which counts on where it is
                return False
            return isinstance(reader.op, _ANY_STRIDES) or (
                x not in reader.inputs[1:] and takes_pitched(reader, layout, x.shape)
            )

        return x not in self._outputs and all(map(reads, self._readers.get(x, ())))

    def _move(self, x: Value, home: Value | None, layout: Layout) -> None:
        x.home, x.layout = home, layout
        for reader in self._readers.get(x, ()):
            if isinstance(reader.op, ops.View):
                viewed = reader.op.relayout(layout, x.shape)
                assert viewed
                self._move(reader.output, None, viewed)
