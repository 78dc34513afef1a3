"""Says which input made a run fail, where the error speaks only of a node or an index.

It tries nearby shapes on the model's first segment, by tracing it. Nothing is compiled or launched.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from onnx2cudnn._importer.model import Block, Model
from onnx2cudnn._importer.state.axis_flow import Place
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.graph import Graph, Value
from onnx2cudnn._ir.ops.pointwise import checked_index
from onnx2cudnn._ir.segment import Incoming
from onnx2cudnn._ir.types import FLOATS, INTEGERS, Array, TensorType, with_axis
from onnx2cudnn._util.errors import Error, IndexFault

Arrays: TypeAlias = Mapping[str, Array]

_MOST_TRIALS = 3  # of each kind of cause
_RESERVED_POSITIONS = 8  # the most at the start of a table, as RoBERTa has two


class Diagnosis:
    def __init__(self, model: Model) -> None:
        self._declared = {x.name: x.shape for x in (*model.inputs, *model.defaulted)}
        self._limits: dict[tuple[Block, Sequence[Place]], int] = {}

    def explain(self, error: Error, block: Block, inputs: Arrays) -> str | None:
        """A sentence that names the input at fault and its limit, if one can be shown to be."""
        sizes = {
            (name, axis): x.shape[axis]
            for name, x in inputs.items()
            for axis, declared in enumerate(self._declared[name] or ())
            if not isinstance(declared, int)
        }
        if not isinstance(error, IndexFault):
            causes = self._mismatches(block, inputs, sizes), self._excesses(block, inputs, sizes)
        else:
            long = {x: n for x, n in sizes.items() if n + _RESERVED_POSITIONS > error.size}
            causes = self._excesses(block, inputs, long), _holders(error, inputs)
        return next(itertools.chain(*causes), None)

    def _mismatches(self, block: Block, inputs: Arrays, sizes: dict[Place, int]) -> Iterator[str]:
        def role(place: Place) -> tuple[object, ...]:
            return (self._declared[place[0]] or ())[place[1]], place[1]

        pairs = [
            (first, second)
            for first, second in itertools.combinations(sizes, 2)
            if first[0] != second[0] and sizes[first] != sizes[second] and first[1] == second[1]
        ]
        pairs.sort(key=lambda pair: role(pair[0]) != role(pair[1]))
        for first, second in pairs[:_MOST_TRIALS]:
            alike = [x for x in sizes if x[1] == first[1] and sizes[x] == sizes[second]]
            if takes(block, _resized(inputs, alike, sizes[first])) and not takes(block, inputs):
                yield (
                    f"{_axis(second)} is {sizes[second]}, and must match "
                    f"{_axis(first)}, which is {sizes[first]}"
                )

    def _excesses(self, block: Block, inputs: Arrays, sizes: dict[Place, int]) -> Iterator[str]:
        for size in sorted(set(sizes.values()), reverse=True)[:_MOST_TRIALS]:
            places = tuple(x for x in sizes if sizes[x] == size)
            limit = self._limits.get((block, places)) or _limit(block, inputs, places, size)
            if limit and limit < size:
                self._limits[block, places] = limit
                yield f"{_axis(places[0])} is {size}, and the model takes at most {limit}"


def _axis(place: Place) -> str:
    return f"axis {place[1]} of input {place[0]!r}"


def _holders(fault: IndexFault, inputs: Arrays) -> Iterator[str]:
    for name, x in inputs.items():
        if x.dtype in INTEGERS and (x.astype(np.int64) == fault.index).any():
            yield f"input {name!r} holds {fault.index}, and its numbers must be below {fault.size}"


def _limit(block: Block, inputs: Arrays, places: Sequence[Place], size: int) -> int | None:
    """The greatest size that the model takes, if it takes those just below and none above."""

    def refuses(length: int) -> bool:
        return not takes(block, _resized(inputs, places, length))

    if not refuses(size):
        return None
    halves = (size >> shift for shift in range(1, size.bit_length()))
    if not (taken := next(itertools.filterfalse(refuses, halves), None)):
        return None
    limit = taken + bisect.bisect(range(taken + 1, min(2 * taken + 2, size)), False, key=refuses)
    return limit if refuses(2 * limit) and (limit == 1 or not refuses(limit - 1)) else None


def _resized(inputs: Arrays, places: Sequence[Place], size: int) -> Arrays:
    """Integers are cut or repeated. Floats decide nothing here, and so take no memory."""
    resized = dict(inputs)
    for name, axis in places:
        x = resized[name]
        if x.dtype in FLOATS or not x.size:
            resized[name] = np.broadcast_to(np.zeros((), x.dtype), with_axis(x.shape, axis, size))
        else:
            resized[name] = x.take(np.arange(size), axis, mode="wrap")
    return resized


def takes(block: Block, inputs: Arrays, with_fed_indices: bool = False) -> bool:
    """Whether the first segment accepts these shapes, and the positions that follow from them."""
    types = {name: TensorType(x.dtype, x.shape) for name, x in inputs.items()}
    try:
        graph, segment = Tracer(ConstantPool()).trace(block, range(len(block.nodes)), types, ())
        sources = zip(graph.inputs, segment.sources, strict=True)
        known = {x: inputs[at.name] for x, at in sources if type(at) is Incoming}
        _check_positions(graph, known, with_fed_indices)
    except Error:
        return False
    return True


def _check_positions(graph: Graph, known: dict[Value, Array], with_fed: bool) -> None:
    """Checks the indices that follow from integers alone."""
    _check_folded(x for x in (*graph.readers, *graph.outputs) if isinstance(x, Constant))
    for node in graph.nodes:
        operands = [x for x in node.inputs if x.dtype not in FLOATS]
        if not all(x in known or isinstance(x, Constant) for x in operands):
            continue
        arrays = [x.array if isinstance(x, Constant) else known[x] for x in operands]
        op, y = node.op, node.output
        if len(operands) == len(node.inputs) and y.dtype not in FLOATS:
            known.update(
                zip(node.outputs, op.run(arrays, [x.dtype for x in node.outputs]), strict=True)
            )
        elif isinstance(op, ops.Gather) and not op.fills:
            if with_fed or not _is_fed(node.inputs[1]):
                checked_index(arrays[-1].astype(np.int64), node.inputs[0].shape[op.axis])


def _check_folded(constants: Iterable[Constant]) -> None:
    """Positions that follow from shapes alone are folded, and their gathers wait in recipes."""
    pending, seen = [*constants], set[Constant]()
    while pending:
        if (x := pending.pop()) not in seen and x.recipe:
            seen.add(x)
            op, sources = x.recipe
            pending += sources
            if isinstance(op, ops.Gather) and not op.fills:
                checked_index(sources[1].array.astype(np.int64), sources[0].shape[op.axis])


def _is_fed(x: Value) -> bool:
    root = x.root.source.root if isinstance(x.root.op, ops.Cast) else x.root
    return not (root.node or isinstance(root, Constant))
