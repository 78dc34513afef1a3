"""Evaluates on the host the arithmetic behind a shape or an index."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnx2cudnn._compile.analysis.independence.facts import RowCount, Rows
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import Sizes
from onnx2cudnn._ir.graph import Graph, Value
from onnx2cudnn._ir.tables import Table
from onnx2cudnn._ir.types import Array
from onnx2cudnn._util.errors import InputError


@dataclass(frozen=True)
class Formula:
    """A value as a function of symbolic sizes and of the model's inputs."""

    graph: Graph
    sources: Mapping[Value, Table | str]  # for each leaf: a table, or the name of an input

    @staticmethod
    def of(x: Value, tables: Mapping[Value, Table], inputs: Mapping[Value, str]) -> Formula | None:
        """None where it depends on anything else, such as a loop's state."""
        graph, sources = Graph((), [x]), dict[Value, Table | str]()
        for leaf in (x, *graph.readers):
            if not (leaf.node or isinstance(leaf, Constant)):
                if (source := tables.get(leaf) or inputs.get(leaf)) is None:
                    return None
                sources[leaf] = source
        return Formula(graph, sources)

    def at(self, sizes: Sizes, inputs: Mapping[str, Array]) -> Array:
        known = {
            x: source.at(sizes) if isinstance(source, Table) else inputs[source]
            for x, source in self.sources.items()
        }
        for node in self.graph.nodes:
            operands = [x.array if isinstance(x, Constant) else known[x] for x in node.inputs]
            arrays = _at_sizes(node.op, sizes).run(operands, [y.dtype for y in node.outputs])
            known.update(zip(node.outputs, arrays, strict=True))
        (result,) = self.graph.outputs
        return result.array if isinstance(result, Constant) else known[result]


def _at_sizes(op: ops.Op, sizes: Sizes) -> ops.Op:
    if isinstance(op, ops.Slice):
        return ops.Slice(sizes.shape(op.starts), op.steps, sizes.shape(op.shape))
    if isinstance(op, ops.Expand):
        return ops.Expand(sizes.shape(op.shape))
    return op.with_sizes(sizes.of)


@dataclass(frozen=True)
class Precondition:
    """An index into flattened rows stays in its own row, which only the inputs' numbers can show.

    Last-token pooling reads `row * length + mask.sum() - 1`, and so another row if a mask is empty.
    """

    index: Formula
    rows: Rows
    span: int  # of one row, in the tensor that is indexed
    count: RowCount

    def is_met(self, sizes: Sizes, inputs: Mapping[str, Array]) -> bool:
        try:
            index = np.moveaxis(self.index.at(sizes, inputs), self.rows.axis, -1)
        except InputError:
            return False
        inner, count, span = sizes.shape((self.rows.inner or 1, self.count.size, self.span))
        return bool((index // span == np.arange(index.shape[-1]) // inner % count).all())
