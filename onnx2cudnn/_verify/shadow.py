"""Finds the step at which a run parts from an exact evaluation of the same program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from onnx2cudnn._api.inputs import flattened
from onnx2cudnn._api.internals import context_of
from onnx2cudnn._api.session import Session
from onnx2cudnn._compile.analysis.tokens import Tokens
from onnx2cudnn._compile.partition.live_rows import packed_values
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.graph import Graph, Value
from onnx2cudnn._ir.types import FLOATS, Array
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._plan.program import Program
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.devices.base import Datum, Tensor
from onnx2cudnn._runtime.dry_run import RunPath, TrackingExecutor
from onnx2cudnn._runtime.programs.variants import Variant
from onnx2cudnn._util.errors import InputError
from onnx2cudnn._verify.comparison import difference, peak
from onnx2cudnn._verify.stepping import exact_results, look_up, stored_results

# Whether a tensor of floats is too far from its exact counterpart.
Check: TypeAlias = Callable[[Array, Array], bool]


@dataclass(frozen=True)
class Reading:
    """How one stored value compared with its exact counterpart."""

    order: int
    program: Program
    step: Step
    value: Value
    error: float
    inherited: float  # the largest error of the step's inputs
    peak: float  # of the exact value
    largest: float  # difference of an element

    @property
    def fault(self) -> Literal["overflow", "drift"]:
        return "overflow" if self.error == math.inf else "drift"


@dataclass(frozen=True)
class Trace:
    run_path: RunPath
    readings: Sequence[Reading]
    outputs: Mapping[str, Array]
    culprits: Mapping[str, Reading | None]  # by output
    decision: Reading | None  # the culprit of the numbers that shapes and branches depended on


class _Shadowed(np.ndarray[Any, Any]):
    """A tensor on its way between segments, with its exact counterpart.

    `culprit` is where its error first passed the tolerance, and then stayed above it.
    """

    exact: Array
    error: float
    culprit: Reading | None

    @staticmethod
    def of(array: Array, exact: Array, error: float, culprit: Reading | None) -> _Shadowed:
        result = np.asarray(array).view(_Shadowed)
        result.exact, result.error, result.culprit = exact, error, culprit
        return result

    # The two things that a loop does to a tensor.

    def __getitem__(self, index: Any) -> Any:
        return self.of(np.asarray(self)[index], self.exact[index], self.error, self.culprit)

    def copy(self, order: Any = "C") -> Any:
        return self.of(np.array(self, order=order), self.exact, self.error, self.culprit)


def _shadowed(tensor: Tensor | Constant) -> _Shadowed:
    """A tensor that no step computed is its own exact counterpart."""
    if isinstance(tensor, _Shadowed):
        return tensor
    array = tensor.array if isinstance(tensor, Constant) else np.asarray(tensor)
    return _Shadowed.of(array, array, 0, None)


def first(readings: Iterable[Reading | None]) -> Reading | None:
    """The earliest overflow, or else the earliest drift."""
    return min(filter(None, readings), key=lambda r: (r.fault == "drift", r.order), default=None)


def trace(session: Session, inputs: Mapping[str, Any], is_wrong: Check) -> Trace:
    """Runs the session's own plans step by step. Branches and shapes follow the device."""
    executor = _ShadowExecutor(context_of(session), is_wrong)
    main, accept = session._model.main, session._dispatcher.accept
    results = session._lock.call(lambda: executor.run(main, accept(inputs)))
    outputs = flattened({info.name: y for info, y in zip(session.outputs, results, strict=True)})
    return Trace(
        executor.run_path,
        executor.readings,
        {name: np.asarray(_shadowed(y)) for name, y in outputs.items()},
        {name: _shadowed(y).culprit for name, y in outputs.items()},
        first(executor.decisions),
    )


class _ShadowExecutor(TrackingExecutor):
    """Runs each step on the device and exactly, and compares. Segments' results go to the host."""

    def __init__(self, context: Context, is_wrong: Check) -> None:
        super().__init__(context, exact=True)
        self._is_wrong = is_wrong
        self.readings: list[Reading] = []
        self.decisions: list[Reading | None] = []

    def read(self, datum: Datum) -> Array:
        if isinstance(datum, _Shadowed):
            self.decisions.append(datum.culprit)
        return super().read(datum)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        rows = [*map(_shadowed, tensors)]
        return _Shadowed.of(
            np.stack([*map(np.asarray, rows)]),
            np.stack([row.exact for row in rows]),
            max(row.error for row in rows),
            first(row.culprit for row in rows),
        )

    def execute(
        self, variant: Variant, inputs: Sequence[Tensor], to_host: bool
    ) -> Sequence[Tensor]:
        program, readings, is_wrong = variant.program, self.readings, self._is_wrong
        assert program
        suspects: dict[Value, Reading | None] = {}
        live = dict(zip(program.inputs, map(_shadowed, inputs), strict=True))
        packed = packed_values(Graph(program.inputs, program.outputs))
        orders: dict[Value, Array] = {}
        results = stored_results(self.context, variant, [*map(np.asarray, inputs)])
        for index, (step, stored) in enumerate(zip(program.steps, results, strict=True)):
            read = _stored_parts(step.partition.inputs, live)
            try:
                exact = exact_results(step.partition, {x: t.exact for x, t in read.items()})
            except InputError:  # an index that suits only the shapes that the device chose
                exact = stored
            inherited = max((t.error for t in read.values()), default=0)
            for y, array in stored.items():
                if y in packed:
                    count = orders[packed[y].order].item(0)
                    array = _with_dead_slots_from(exact[y], array, packed[y].tokens, count)
                orders |= {y: array} if isinstance(y.op, ops.TokenOrder) else {}
                found = difference(array, exact[y])
                measures = found.error, inherited, peak(exact[y]), found.largest
                readings.append(reading := Reading(len(readings), program, step, y, *measures))
                suspects[y] = first([reading, *(t.culprit for t in read.values())])
                wrong = is_wrong(array, exact[y]) if y.dtype in FLOATS else found.error > 0
                live[y] = _Shadowed.of(array, exact[y], found.error, suspects[y] if wrong else None)
            for x in read:
                if program.memory.lifetimes[x.buffer].last == index:
                    del live[x]
        outputs = [_output(y, _stored_parts([y], live)) for y in program.outputs]
        for y, output in zip(program.outputs, outputs, strict=True):
            # A view may pick out or line up the wrong elements of a value that passed as stored.
            if isinstance(output, _Shadowed) and not output.culprit and y.dtype in FLOATS:
                if is_wrong(np.asarray(output), output.exact):
                    output.culprit = first(map(suspects.get, y.parts))
        return outputs


def _with_dead_slots_from(exact: Array, array: Array, tokens: Tokens, count: int) -> Array:
    """Behind the packed tokens lies whatever the arena held, which no output depends on."""
    shape, (row, position) = tokens.split(array.shape)
    indices = np.indices(shape, sparse=True)
    is_live = indices[row] * shape[position] + indices[position] < count
    return np.where(is_live, array.reshape(shape), exact.reshape(shape)).reshape(array.shape)


def _stored_parts(
    values: Iterable[Value], live: Mapping[Value, _Shadowed]
) -> dict[Value, _Shadowed]:
    return {part: live[part] for x in values for part in x.parts if part in live}


def _output(y: Value, parts: Mapping[Value, _Shadowed]) -> Array:
    if not parts:
        return look_up(y, {})
    array = look_up(y, {x: np.asarray(t) for x, t in parts.items()}).astype(y.dtype, order="C")
    exact = look_up(y, {x: t.exact for x, t in parts.items()})
    error, culprit = max(t.error for t in parts.values()), first(t.culprit for t in parts.values())
    return _Shadowed.of(array, exact, error, culprit)
