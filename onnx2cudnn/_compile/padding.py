"""Finds how a model's requests can be padded to one length, with no change to any result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, cast

from onnx2cudnn._compile.analysis.padding import PaddingAnalysis, PaddingShows, Precondition
from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.passes import run_passes
from onnx2cudnn._compile.pipeline import Entry, trace
from onnx2cudnn._importer.model import Model
from onnx2cudnn._importer.tracing.tracer import Restart
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.dims import Scope, Sizes
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.segment import Incoming
from onnx2cudnn._ir.tables import Table
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._util.errors import Error, InputError

Axes: TypeAlias = Mapping[str, tuple[int, ...]]  # the padded ones, by a tensor's name

_MOST_REMEMBERED = 4096  # requests whose preconditions have been tested
_LARGEST_REMEMBERED = 16 << 10  # bytes of one


@dataclass(frozen=True, eq=False)
class RequestPadding:
    """The `zeroed` inputs are padded with zeros, and the others with their last position."""

    inputs: Axes
    outputs: Axes
    zeroed: frozenset[str]
    scope: Scope
    preconditions: Sequence[Precondition]
    tested: tuple[str, ...]  # the inputs that the preconditions read
    _admitted: dict[tuple[object, ...], bool] = field(default_factory=dict)

    def holds_for(self, length: int) -> bool:
        return Sizes(self.scope, [length]).meet_guards()

    def admits(self, inputs: Mapping[str, Array], length: int) -> bool:
        """Whether a request may be padded. Most have a mask of ones, which is tested only once."""
        key = length, *[inputs[name].tobytes() for name in self.tested]
        if (answer := self._admitted.get(key)) is None:
            if len(self._admitted) >= _MOST_REMEMBERED:
                self._admitted.clear()
            answer = self._test(inputs, length)
            if sum(inputs[name].nbytes for name in self.tested) <= _LARGEST_REMEMBERED:
                self._admitted[key] = answer
        return answer

    def _test(self, inputs: Mapping[str, Array], length: int) -> bool:
        sizes, count = Sizes(self.scope, [length]), len(next(iter(inputs.values())))
        rows = ({name: inputs[name][i : i + 1] for name in self.tested} for i in range(count))
        try:
            return all(
                test(formula.at(sizes, row), length)
                for row in rows
                for formula, test in self.preconditions
            )
        except InputError:
            return False


def find_padding(
    model: Model, row: Mapping[str, TensorType], axes: Axes, length: int, backends: Capabilities
) -> RequestPadding | None:
    """For requests whose rows have these types, but for their `length` along `axes`.

    It is judged once attention has been recognised, since all of a mask's terms then lie together.
    """
    scope, main, pool = Scope(["length"], [length]), model.main, ConstantPool()
    (symbol,) = scope.symbols
    live = tuple(
        (
            name,
            TensorType(dtype, tuple(symbol if i in axes[name] else n for i, n in enumerate(shape))),
        )
        for name, (dtype, shape) in row.items()
    )
    try:
        traced, segment = trace(Entry(main, 0, live), pool, scope)
        _, graph = next(run_passes(traced, pool, Options(precision="fp16"), backends))
    except (Restart, Error, TypeError, ValueError):  # as a size refuses to be a symbol
        return None
    places = {name: segment.live.get(name) for name in main.outputs}
    is_whole = segment.end == len(main.nodes) and all(type(at) is int for at in places.values())
    if (
        scope.solved
        or not is_whole
        or not all(isinstance(x, Incoming | Table) for x in segment.sources)
    ):
        return None
    sources: dict[Value, Table | str] = {
        x: source.name if isinstance(source, Incoming) else cast(Table, source)
        for x, source in zip(graph.inputs, segment.sources, strict=True)
    }
    try:
        found = PaddingAnalysis(graph, sources, symbol)
    except PaddingShows:
        return None
    outputs = {name: (*found.axes_of(graph.outputs[cast(int, at)]),) for name, at in places.items()}
    read = (x for formula, _ in found.preconditions for x in formula.sources.values())
    tested = tuple(dict.fromkeys(name for name in read if isinstance(name, str)))
    return RequestPadding(
        axes, outputs, frozenset(found.zeroed), scope, found.preconditions, tested
    )
