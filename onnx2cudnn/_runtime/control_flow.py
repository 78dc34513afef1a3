"""Loop, Scan and the nodes that hold them, which the host drives one iteration at a time."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np

from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._importer.analysis.loop_sequences import loop_body
from onnx2cudnn._importer.model import Block, OnnxNode, type_of
from onnx2cudnn._importer.tracing.empty_loops import empty_output
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.types import INT64, Array, TensorType
from onnx2cudnn._runtime.devices.base import Datum, Tensor
from onnx2cudnn._util.errors import InputError, ModelError

# What a name stands for while a model runs.

_TRUE, _TRUE_VECTOR = Constant.of(np.array(True)), Constant.of(np.array([True]))


class Host(Protocol):
    """What a loop needs of the executor."""

    def run(self, block: Block, live: dict[str, Datum]) -> list[Datum]: ...

    def read(self, datum: Datum) -> Array: ...

    def stack(self, tensors: Sequence[Tensor]) -> Tensor: ...

    def may_repeat(self) -> bool:
        """Whether a loop whose length depends on data may go on past its first iteration."""


def run_stepwise(host: Host, node: OnnxNode, scope: Mapping[str, Datum]) -> list[Datum]:
    """Runs a node of control flow. `scope` holds everything that it and its blocks read."""
    driver, inputs = _Driver(host, node, scope), [scope.get(name) for name in node.inputs]
    if node.op_type == "Loop":
        results = driver.loop(*inputs)
    elif node.op_type == "Scan":
        results = driver.scan(inputs)
    elif node.op_type == "If":
        taken = "then_branch" if driver.number(inputs[0]) else "else_branch"
        results = driver.call(node.attributes[taken], ())
    elif node.definition:
        results = driver.call(node.definition(tuple(map(type_of, inputs))), inputs)
    else:
        results = driver.call(node.attributes["body"], inputs)
    driver.require(not any(node.outputs[len(results) :]), "it names too many outputs")
    return results


def _varying(datum: Datum) -> Datum:
    """A constant as data, so that the body is not compiled again for each value that it takes."""
    if isinstance(datum, list):
        return [x.array if isinstance(x, Constant) else x for x in datum]
    return datum.array if isinstance(datum, Constant) else datum


def _row(x: Tensor, index: int) -> Tensor:
    if not isinstance(x, DeviceArray):
        return x[index, ...]
    each = TensorType(x.dtype, x.shape[1:])
    return DeviceArray(x._gpu, x._address + index * each.nbytes, each, x)


# Programs are cached by their block's identity, so each is kept while it has any.
_axis_movers: WeakValueDictionary[tuple[str, int, int], Block] = WeakValueDictionary()


def _axis_mover(name: str, source: int, target: int) -> Block:
    node = OnnxNode(
        name,
        "Transpose",
        ("x",),
        ("y",),
        {},
        lambda b, _, items: [b.move_axis(items[0], source, target)],
    )
    block = Block(node.inputs, node.outputs, (node,), {})
    return _axis_movers.setdefault((name, source, target), block)


class _Driver:
    """Runs one node of control flow."""

    def __init__(self, host: Host, node: OnnxNode, scope: Mapping[str, Datum]) -> None:
        self._host, self._node, self._scope = host, node, dict(scope)

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise ModelError(f"{self._node}: {problem}")

    def number(self, datum: Datum) -> Any:
        array = self._host.read(datum)
        self.require(array.size == 1, f"expected one number, not shape {list(array.shape)}")
        return array.item()

    def call(self, block: Block, arguments: Sequence[Datum]) -> list[Datum]:
        live = {name: self._scope[name] for name in block.captures}
        live.update(
            zip(block.inputs, itertools.chain(arguments, itertools.repeat(None)), strict=False)
        )
        return self._host.run(block, live)

    def loop(self, trips: Datum = None, condition: Datum = None, *state: Datum) -> list[Datum]:
        body, carried = self._node.attributes["body"], len(state)
        fits = len(body.inputs) == 2 + carried and len(body.outputs) > carried
        self.require(fits, "its body does not take and give the values that it carries")
        steps: list[list[Datum]] = []
        most = None if trips is None else self.number(trips)
        self.require(not isinstance(most, float), "its trip count must be an integer")
        # A body takes these two as scalars or as vectors of one, whichever it declares.
        counter, flag = body.declared_inputs[:2]
        counter_shape, true = (1,) if counter.shape else (), _TRUE_VECTOR if flag.shape else _TRUE
        block, lookups, appended = loop_body(body)
        # The body appends to an empty sequence each time, and the elements are gathered here.
        gathered = {i: [*x] for i, x in enumerate(state) if i in appended and isinstance(x, list)}
        for index in itertools.count() if most is None else range(most):
            if condition is not None and not self.number(condition):
                break
            data_decides = not all(isinstance(x, Constant | None) for x in (trips, condition))
            if index and data_decides and not self._host.may_repeat():
                break
            self._scope.update((node.outputs[0], self._element(node, index)) for node in lookups)
            given = ([] if i in gathered else _varying(x) for i, x in enumerate(state))
            arguments: list[Datum] = [np.full(counter_shape, index, INT64), true, *given]
            condition, *results = self.call(block, arguments)
            state = tuple(results[:carried])
            steps.append(results[carried:])
            for i, elements in gathered.items():
                self._extend(elements, state[i])
        state = tuple(self._detached(gathered.get(i, x)) for i, x in enumerate(state))
        if not steps:
            arguments = [np.zeros(counter_shape, INT64), true, *state]
            return [*state, *self._no_rows(body, arguments, 1 + carried)]
        return [*state, *map(self._stack, zip(*steps, strict=True))]

    def _element(self, lookup: OnnxNode, index: int) -> Datum:
        if not isinstance(sequence := self._scope[lookup.inputs[0]], list):
            raise ModelError(f"{lookup}: its first input must be a sequence")
        if index >= len(sequence):
            raise InputError(
                f"{lookup}: position {index} is out of range for a sequence of {len(sequence)}"
            )
        return _varying(sequence[index])

    def _extend(self, elements: list[Tensor | Constant], new: Datum) -> None:
        assert isinstance(new, list)
        alike = len({x.dtype for x in (*elements[:1], *new)}) <= 1
        self.require(alike, "the tensors of a sequence differ in element type")
        elements += new

    def scan(self, inputs: list[Datum]) -> list[Datum]:
        attributes = self._node.attributes
        body, scanned = attributes["body"], attributes["num_scan_inputs"]
        carried, batched = len(body.inputs) - scanned, len(inputs) == len(body.inputs) + 1
        fits = scanned > 0 and 0 <= carried <= len(body.outputs)
        self.require(
            fits and (batched or len(inputs) == len(body.inputs)),
            "its body does not suit its inputs",
        )
        if batched:
            return self._scan_batch(inputs[0], [*map(self._tensor, inputs[1:])], carried)
        axes = self._each("scan_input_axes", scanned)
        rows = [self._move_axis(x, axis, 0) for x, axis in zip(inputs[carried:], axes, strict=True)]
        state, outputs = self._scan_rows(inputs[:carried], rows, "scan_input_directions")
        axes = self._each("scan_output_axes", len(outputs))
        return [
            *state,
            *(self._move_axis(y, 0, axis) for y, axis in zip(outputs, axes, strict=True)),
        ]

    def _scan_rows(
        self,
        state: Sequence[Datum],
        inputs: Sequence[Tensor],
        directions: str,
        length: int | None = None,
    ) -> tuple[Sequence[Datum], list[Tensor]]:
        """Scans first axes, or the first `length` rows of them, after which outputs are zero."""
        body, carried = self._node.attributes["body"], len(state)
        self.require(all(x.shape for x in inputs), "a scalar cannot be scanned")
        self.require(len({x.shape[0] for x in inputs}) == 1, "its inputs differ in length")
        whole = inputs[0].shape[0]
        length = whole if length is None else length
        if not 0 <= length <= whole:
            raise InputError(f"{self._node}: length {length} is out of range for {whole} steps")
        backwards = list(zip(inputs, self._each(directions, len(inputs)), strict=True))
        steps = []
        for step in range(length):
            rows = [_row(x, length - 1 - step if back else step) for x, back in backwards]
            results = self.call(body, [*map(_varying, state), *rows])
            state = results[:carried]
            steps.append(results[carried:])
        state = [*map(self._detached, state)]
        if not steps:  # one step on zeros shows the types of the outputs
            rows = [np.zeros(x.shape[1:], x.dtype) for x in inputs]
            examples = map(self._tensor, self.call(body, [*state, *rows])[carried:])
            return state, [np.zeros((whole, *y.shape), y.dtype) for y in examples]
        if length < whole:
            zeros: list[Datum] = [np.zeros(y.shape, y.dtype) for y in map(self._tensor, steps[0])]
            steps += [zeros] * (whole - length)
        columns = zip(
            zip(*steps, strict=True),
            self._each("scan_output_directions", len(steps[0])),
            strict=True,
        )
        return state, [self._stack(column[::-1] if back else column) for column, back in columns]

    def _scan_batch(self, lengths: Datum, inputs: list[Tensor], carried: int) -> list[Datum]:
        """The Scan of opset 8, whose operands all have a batch axis."""
        sizes = {x.shape[:1] for x in inputs}
        self.require(
            len(sizes) == 1 and inputs[0].shape[:1] > (0,),
            "its inputs need one batch size, above 0",
        )
        batch = inputs[0].shape[0]
        counts = [None] * batch if lengths is None else self._host.read(lengths).ravel().tolist()
        self.require(len(counts) == batch, "there must be one length for each sample")
        self.require(float not in map(type, counts), "its lengths must be integers")
        samples = []
        for sample, length in enumerate(counts):
            rows = [_row(x, sample) for x in inputs]
            state, outputs = self._scan_rows(rows[:carried], rows[carried:], "directions", length)
            samples.append([*state, *outputs])
        return [*map(self._stack, zip(*samples, strict=True))]

    def _detached(self, datum: Any) -> Any:
        """Copies what a body may return without owning: a constant, or a row of an input."""
        if isinstance(datum, list):
            return [*map(self._detached, datum)]
        if isinstance(datum, DeviceArray) and isinstance(datum._owner, DeviceArray):
            return _row(self._stack([datum]), 0)
        return datum.copy() if isinstance(datum, np.ndarray) else datum

    def _each(self, attribute: str, count: int) -> Sequence[int]:
        values: Sequence[int] = self._node.attributes.get(attribute, (0,) * count)
        self.require(len(values) == count, f"{attribute} must have {count} entries")
        return values

    def _tensor(self, datum: Datum) -> Tensor:
        if datum is None or isinstance(datum, list):
            raise ModelError(f"{self._node}: only tensors can be scanned or stacked")
        return datum.array if isinstance(datum, Constant) else datum

    def _move_axis(self, datum: Datum, source: int, target: int) -> Tensor:
        x = self._tensor(datum)
        self.require(x.shape, "a scalar cannot be scanned")
        if source == target:
            return x
        return self._tensor(self.call(_axis_mover(self._node.name, source, target), [x])[0])

    def _stack(self, column: Sequence[Datum]) -> Tensor:
        tensors = [*map(self._tensor, column)]
        alike = len({(x.dtype, x.shape) for x in tensors}) == 1
        self.require(alike, "an output changes its shape or type from one iteration to the next")
        return self._host.stack(tensors)

    def _no_rows(self, body: Block, arguments: Sequence[Datum], first: int) -> list[Tensor]:
        """The outputs from `first` on of a loop that never ran."""
        live = {name: self._scope[name] for name in body.captures}
        live.update(zip(body.inputs, arguments, strict=True))
        known = {name: x if isinstance(x, Constant) else type_of(x) for name, x in live.items()}
        types = (empty_output(body, i, known) for i in range(first, len(body.outputs)))
        return [np.empty(shape, dtype) for dtype, shape in types]
