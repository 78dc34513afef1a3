"""Runs the independence analysis on a model, and says for which sizes its verdict holds."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias, cast

from onnx2cudnn._compile.analysis.independence import rules
from onnx2cudnn._compile.analysis.independence.evaluation import Precondition
from onnx2cudnn._compile.analysis.independence.facts import (
    Certainty,
    Dependence,
    RowCount,
    Rows,
    Separable,
)
from onnx2cudnn._compile.analysis.independence.summaries import ModelTracer
from onnx2cudnn._compile.analysis.independence.tracing import Stopped
from onnx2cudnn._importer.model import Model
from onnx2cudnn._importer.tracing.tracer import Restart
from onnx2cudnn._ir.dims import LARGEST_SYMBOL, Box, Dim, Guard, Scope, Sizes
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._util.errors import Error

Types: TypeAlias = Mapping[str, TensorType]

# The count of rows that decides the trace's guards, unless there can only be fewer.
_TYPICAL_ROWS = 64


class Finding(enum.Enum):
    INDEPENDENT = "independent"
    MIXED = "mixed"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    reason: str = ""  # for any but INDEPENDENT: a clause that starts with the node
    # For INDEPENDENT: the axis of each output that has one position for each row, if any has.
    output_axes: Mapping[str, int | None] = field(default_factory=dict)
    preconditions: tuple[Precondition, ...] = ()
    domain: _Domain | None = None

    def holds_for(self, types: Types) -> bool:
        """Whether it stands for inputs like these too, whatever their count of rows."""
        return self.domain is not None and self.domain.holds(types)

    def admits(self, inputs: Mapping[str, Array]) -> bool:
        """Whether these rows meet the preconditions, and so may lie among others that do."""
        assert self.domain
        sizes = self.domain.sizes_of(inputs)
        return all(each.is_met(sizes, inputs) for each in self.preconditions)


def analyse(model: Model, types: Types, axes: Mapping[str, int], most: int) -> Verdict:
    """Judges the rows that lie along `axes` of those inputs, for any count from 1 to `most`.

    Each row of an independent model's outputs is what that row of the inputs gives alone. Other
    open sizes are symbols at first, so that one verdict serves many. If that shows nothing, they
    are taken as `types` has them, since more arithmetic is then exact.
    """
    general = _Domain(model, types, axes, most, symbolic=True)
    verdict = replace(_judge(model, general), domain=general)
    if verdict.finding is Finding.INDEPENDENT or len(general.scope.symbols) == 1:
        return verdict
    exact = _Domain(model, types, axes, most, symbolic=False)
    second = replace(_judge(model, exact), domain=exact)
    return verdict if second.reason == verdict.reason else second


class _Domain:
    """The input types that one trace stands for. Symbol 0 counts the rows."""

    def __init__(
        self, model: Model, types: Types, axes: Mapping[str, int], most: int, symbolic: bool
    ) -> None:
        self.types, self.axes, self.most = types, axes, most
        self._symbols: dict[tuple[str, int], int] = dict.fromkeys(axes.items(), 0)
        distinct = {("rows", max(2, min(most, _TYPICAL_ROWS))): 0}
        for info in model.inputs if symbolic else ():
            for axis, size in enumerate(types[info.name].shape):
                declared = info.shape[axis] if info.shape else None
                if size and not isinstance(declared, int) and axes.get(info.name) != axis:
                    key = f"{declared or (info.name, axis)!r}", size
                    self._symbols[info.name, axis] = distinct.setdefault(key, len(distinct))
        self.scope = Scope([name for name, _ in distinct], [size for _, size in distinct])

    def symbolic_types(self) -> Iterator[tuple[str, TensorType]]:
        sizes = {at: self.scope.resolved(self.scope.symbols[n]) for at, n in self._symbols.items()}
        for name, (dtype, shape) in self.types.items():
            each = (sizes.get((name, axis), size) for axis, size in enumerate(shape))
            yield name, TensorType(dtype, tuple(each))

    def sizes_of(self, inputs: Mapping[str, Array]) -> Sizes:
        values = {n: inputs[name].shape[axis] for (name, axis), n in self._symbols.items()}
        return Sizes(self.scope, [values[symbol] for symbol in range(len(values))])

    def holds(self, types: Types) -> bool:
        values: dict[int, int] = {}
        for name, (dtype, shape) in self.types.items():
            given = types[name]
            if given.dtype != dtype or len(given.shape) != len(shape):
                return False
            for axis, size in enumerate(given.shape):
                if (symbol := self._symbols.get((name, axis))) is None:
                    if size != shape[axis]:
                        return False
                elif symbol and not 0 < values.setdefault(symbol, size) == size <= LARGEST_SYMBOL:
                    return False
        return self.broken_guard([values[symbol] for symbol in sorted(values)]) is None

    def broken_guard(self, others: list[int]) -> Guard | None:
        """One that fails for some count of rows, where the other symbols have these values."""
        box = Box(self.scope, [(1, self.most), *((size, size) for size in others)])
        for guard in self.scope.guards:
            low, high = box.interval(guard.size)
            if guard.relation is operator.ne and low < 0 < high:
                is_sure = False
            else:
                is_sure = guard.relation(low, 0) and guard.relation(high, 0)
            counts = (Sizes(self.scope, [rows, *others]) for rows in range(1, self.most + 1))
            if not (is_sure or all(guard.relation(each.of(guard.size), 0) for each in counts)):
                return guard
        return None


def _judge(model: Model, domain: _Domain) -> Verdict:
    scope, causes = domain.scope, dict[Guard, str]()
    count = RowCount(cast(Dim, scope.symbols[0]))
    while True:
        tracer = ModelTracer(count, domain.most, causes)
        try:
            outputs = _trace(model, domain, tracer)
            break
        except Stopped as stopped:
            return _dependent(stopped.dependence)
        except Error as error:  # it names its node
            return Verdict(Finding.UNKNOWN, str(error))
        except Restart:
            if pin := scope.pins.get(count.symbol):
                why = f"cannot take any count of rows ({pin.reason})"
                return Verdict(Finding.UNKNOWN, f"{tracer.node} {why}")
            if count.symbol in scope.solved or count.affects(*scope.solved.values()):
                return Verdict(Finding.UNKNOWN, f"{tracer.node} ties another size to the rows")

    facts = {name: tracer.fact_of(y) for name, y in outputs.items()}
    found = [fact for fact in facts.values() if isinstance(fact, Dependence)]
    for name, fact in facts.items():
        if isinstance(fact, Separable) and fact.is_positional:
            reason = rules.use_of_position(fact)
            found.append(Dependence(Certainty.CERTAIN, f"output {name!r}", reason))
    if found:
        return _dependent(min(found, key=lambda x: x.certainty is Certainty.UNKNOWN))
    if guard := domain.broken_guard([*scope.hints.values[1:]]):
        return Verdict(Finding.UNKNOWN, f"{causes[guard]} works otherwise for some counts of rows")
    axes = {}
    for name, y in outputs.items():
        rows = cast(Separable, facts[name]).rows
        axes[name] = rows.axis if rows and y.shape[rows.axis] == count.size else None
    return Verdict(Finding.INDEPENDENT, output_axes=axes, preconditions=(*tracer.preconditions,))


def _trace(model: Model, domain: _Domain, tracer: ModelTracer) -> dict[str, Value]:
    inputs = {}
    for name, type in domain.symbolic_types():
        rows = Rows(domain.axes[name], 1) if name in domain.axes else None
        inputs[name] = tracer.declare(type, Separable(rows))
    tracer.inputs = {x: name for name, x in inputs.items()}
    outputs = tracer.inline(replace(model.main, inputs=tuple(inputs)), [*inputs.values()])
    for name, y in zip(model.main.outputs, outputs, strict=True):
        if not isinstance(y, Value):
            raise Stopped(Dependence(Certainty.UNKNOWN, f"output {name!r}", "is not a tensor"))
    return dict(zip(model.main.outputs, cast(tuple[Value, ...], outputs), strict=True))


def _dependent(dependence: Dependence) -> Verdict:
    finding = Finding.UNKNOWN if dependence.certainty is Certainty.UNKNOWN else Finding.MIXED
    return Verdict(finding, f"{dependence.node} {dependence.reason}")
