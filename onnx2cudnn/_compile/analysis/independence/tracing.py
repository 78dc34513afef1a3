"""Traces a whole model with a symbolic count of rows, and derives a fact for each value.

A run cuts the model into segments wherever the host must read a number. This trace goes on where
the number follows from sizes alone, and stops where it follows from data.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from onnx2cudnn._compile.analysis.independence import integers, rules
from onnx2cudnn._compile.analysis.independence.axes import Opaque
from onnx2cudnn._compile.analysis.independence.evaluation import Formula, Precondition
from onnx2cudnn._compile.analysis.independence.facts import (
    Certainty,
    Dependence,
    Fact,
    Integers,
    NotSeparable,
    RowCount,
    Rows,
    Separable,
)
from onnx2cudnn._importer.model import Item, OnnxNode
from onnx2cudnn._importer.tracing.tracer import Restart, Tracer
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant, ConstantPool
from onnx2cudnn._ir.dims import Guard, Sizes, is_symbolic, symbols_in
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.tables import Table
from onnx2cudnn._ir.types import Array, DType, TensorType, with_axis


class Stopped(Exception):
    """The trace cannot get past a node."""

    def __init__(self, dependence: Dependence) -> None:
        self.dependence = dependence


def _without_bounds(fact: Fact, dtype: DType) -> Fact:
    return Separable(fact.rows, integers.of_type(dtype)) if isinstance(fact, Separable) else fact


class FactTracer(Tracer):
    """A tracer that derives a `Fact` for each value.

    Its facts hold for any count of rows from 1 to `most` that meets the scope's guards.
    """

    def __init__(self, count: RowCount, most: int, causes: dict[Guard, str]) -> None:
        """`causes` receives the node that made each guard."""
        super().__init__(ConstantPool(), count.size.scope)
        self.count, self._most, self._causes = count, most, causes
        self.inputs: dict[Value, str] = {}
        self.preconditions: list[Precondition] = []
        self._facts: dict[Value, Fact] = {}

    def declare(self, type: TensorType, fact: Fact) -> Value:
        """A tensor of which only `fact` and its type are known."""
        if not type.size:
            return self.empty(type)
        self._facts[x := Value(type)] = _without_bounds(fact, type.dtype)
        return x

    def fact_of(self, x: Value) -> Fact:
        if isinstance(x, Constant):
            return Separable(None, integers.of_constant(x))
        return self._facts[x]

    def bound(self, x: Value, low: int, high: int) -> None:
        """Takes bounds from an op's definition, which its primitives do not show."""
        if x in self._facts and isinstance(fact := self._facts[x], Separable):
            self._facts[x] = fact._replace(integers=Integers(low, high))

    def assume_in_own_row(self, index: Value, rows: Rows, span: int) -> bool:
        """True where the host can check that cheaply: from integers among the model's inputs."""
        formula = Formula.of(index, self.tables, self.inputs)
        if not formula or self.inputs.keys().isdisjoint(formula.sources):
            return False
        if not all(integers.of_type(x.dtype) for x in formula.graph.readers):
            return False
        self.preconditions.append(Precondition(formula, rows, span, self.count))
        return True

    def stop(self, reason: str) -> NoReturn:
        raise Stopped(Dependence(Certainty.UNKNOWN, str(self.node), reason))

    def stop_at_condition(self, condition: Value) -> NoReturn:
        """All rows take one way through a branch or loop, so whatever decides it affects all."""
        fact = self.fact_of(condition)
        if isinstance(fact, Dependence) and fact.certainty is Certainty.CERTAIN:
            raise Stopped(fact._replace(reason=f"{fact.reason}, and that decides {self.node}"))
        self.stop("takes a way that depends on data, or on the count of rows")

    def note_guards(self, node: OnnxNode | None) -> None:
        """Names `node` as the cause of the guards that have none yet."""
        for guard in reversed(self.count.size.scope.guards):
            if guard in self._causes:
                break
            self._causes[guard] = str(node)

    def emit_all(self, op: ops.Op, *inputs: Value) -> Sequence[Value]:
        results = super().emit_all(op, *inputs)
        if new := [x for x in results if x.node and x not in self._facts]:
            assert new[0].node and self.node
            fact = rules.derive(new[0].node, self, self.node)
            self._facts[new[0]] = fact
            self._facts |= {x: _without_bounds(fact, x.dtype) for x in new[1:]}
        return results

    def empty(self, type: TensorType) -> Value:
        x = super().empty(type)
        self._facts[x] = Separable(self.count.broadcast_rows(type.shape))
        return x

    def materialised(self, x: Value) -> Value:
        return x  # nothing is compiled, so it need not become a constant

    def pin_sizes(self, items: Sequence[Item]) -> None:
        if self.count.symbol in self.symbols_of(items):
            self.stop("needs the count of rows as an integer, and has no rule of its own")
        super().pin_sizes(items)

    def random_key(self) -> Value:
        key = super().random_key()
        self._facts[key] = Dependence(Certainty.UNKNOWN, str(self.node), "draws random numbers")
        return key

    def input_for(self, signature: Any) -> Value:
        x = super().input_for(signature)
        if isinstance(signature, Table) and x not in self._facts:
            self._facts[x] = self._fact_of_table(signature)
        return x

    def _fact_of_table(self, table: Table) -> Fact:
        count, name, shape = self.count, str(self.node), table.type.shape
        found = integers.of_table(table, count)
        if not count.affects(*table.arguments, *shape):
            return Separable(None, found or integers.of_type(table.type.dtype))
        if table.type.size != 1 and table.is_listing:
            return Dependence(Certainty.UNKNOWN, name, "computes with the count of rows")
        if found is None:
            what = (
                "each row's place among the rows" if count.affects(*shape) else "the count of rows"
            )
            return Dependence(Certainty.UNLESS_UNDONE, name, f"uses {what} as a number")
        rows = Rows(0, count.per_row(shape[0])) if count.affects(*shape) else None
        try:
            rules.check_shape(shape, rows, count)
        except NotSeparable as error:
            return Dependence(error.certainty, name, error.reason)
        return Separable(rows, found._replace(origin=name))

    def known_symbolically(self, *values: Value) -> list[Array]:
        return [*map(self._numbers_in, values)]

    def _numbers_in(self, x: Value) -> Array:
        if isinstance(x, Constant):
            return x.array
        if (elements := self.elements_of(x)) is not None:
            return elements
        if not (formula := Formula.of(x, self.tables, {})):
            if self.node and self.node.op_type == "If":
                self.stop_at_condition(x)
            self.stop("needs a shape or a count that depends on data")
        sizes: list[Hashable] = [size for node in formula.graph.nodes for size in node.op.sizes]
        sizes += [size for leaf in formula.sources for size in self.tables[leaf].arguments]
        if others := symbols_in(sizes) - {self.count.symbol}:
            self.count.size.scope.pin(others, "it computes a shape from the size")
            raise Restart
        if is_symbolic(x.shape) or any(isinstance(n.op, Opaque) for n in formula.graph.nodes):
            self.stop("computes a shape from the count of rows")
        return self._in_terms_of_count(formula)

    def _in_terms_of_count(self, formula: Formula) -> Array:
        """Evaluates arithmetic that does not fold, as on floats, for every count of rows."""
        scope, results = self.count.size.scope, []
        for rows in range(1, max(self._most, 2) + 1):
            values = with_axis(tuple(scope.hints.values), self.count.symbol, rows)
            results.append(formula.at(Sizes(scope, values), {}))
        stacked = np.stack(results)
        if (stacked == stacked[0]).all():
            return results[0]
        with np.errstate(invalid="ignore"):
            whole = stacked.astype(np.int64)
        steps = np.diff(whole, axis=0)
        if (whole != stacked).any() or (steps != steps[0]).any():
            self.stop("needs a number that is not in proportion to the count of rows")
        linear = np.frompyfunc(lambda first, step: first + step * (self.count.size - 1), 2, 1)
        return np.asarray(linear(whole[:1].astype(object), steps[:1].astype(object))).reshape(
            whole.shape[1:]
        )
