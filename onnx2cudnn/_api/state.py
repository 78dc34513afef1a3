"""Outputs that stay on the device, and are inputs of the next run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from onnx2cudnn._api.inputs import check_output_name
from onnx2cudnn._api.lock import SessionLock
from onnx2cudnn._api.state_dispatch import StateDispatcher
from onnx2cudnn._importer.model import Model
from onnx2cudnn._importer.state.spec import StateSpec, StateSpecs
from onnx2cudnn._importer.state.windows import evicting_nodes
from onnx2cudnn._runtime.decode.state import StateRunner
from onnx2cudnn._util.errors import Error, InputError, UnsupportedError

if TYPE_CHECKING:
    from onnx2cudnn._api.reporting import Reporter
    from onnx2cudnn._report.report import Report


class State:
    """A decoder's KV cache, or a recurrent network's memory. `Session.state` makes one.

    `copy.copy` and `copy.deepcopy` give an independent state of the same session.
    """

    __module__ = "onnx2cudnn"

    def __init__(
        self,
        lock: SessionLock,
        dispatcher: StateDispatcher,
        reporter: Callable[[], Reporter],
        runner: StateRunner,
    ) -> None:
        self._session_lock, self._dispatcher, self._lock = lock, dispatcher, threading.Lock()
        self._reporter = reporter
        self._runner: StateRunner | None = runner

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Mapping[str, Any] | None = None,
        stream: Any = None,
        only: Collection[str] | None = None,
    ) -> dict[str, Any]:
        """Takes the inputs that are not carried, and gives such outputs.

        Feeding a carried input sets it. After an error the state is as it was. The other arguments
        are those of `Session.run`, but it waits even on a `stream`, to learn whether it has failed.
        """
        result = None
        try:
            with self._lock:
                runner = self._open()
                before = runner.checkpoint
                result = self._session_lock.call(
                    self._dispatcher.run, runner, inputs, outputs, stream, only
                )
                runner.checkpoint = result.checkpoint
            return result.outputs
        except BaseException:
            # Ctrl-C can come after the commit too, as the lock is released.
            if result and runner.checkpoint is result.checkpoint:
                runner.checkpoint = before
            raise

    def report(self, *, profile: bool = False) -> Report:
        """The report of the step that it last ran. Neither that nor `profile` changes the state."""
        with self._lock:
            runner = self._open()
            if not (last := runner.last_inputs()):
                raise InputError("the state has no step to report; run it first")
            return self._session_lock.call(self._reporter().on_step, runner.spec, last, profile)

    def reset(self) -> None:
        """Starts again, with any batch size."""
        with self._lock:
            self._open().reset()

    def close(self) -> None:
        """Gives up what it holds. The session keeps one state's memory for the next."""
        with self._lock:
            runner, self._runner = self._runner, None
            if runner:
                self._session_lock.call_if_open(runner.close)

    def __copy__(self) -> State:
        with self._lock:
            runner = self._session_lock.call(self._open().copy)
        return State(self._session_lock, self._dispatcher, self._reporter, runner)

    def __deepcopy__(self, _: object) -> State:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise Error(
            "a state cannot be pickled, since it lies in its session's memory; "
            "copy.copy gives another in this process"
        )

    def __enter__(self) -> State:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> StateRunner:
        if self._runner is None:
            raise Error("the state is closed; make a new one")
        return self._runner


def check_capacity(capacity: int | None) -> None:
    if capacity is not None and not (isinstance(capacity, int | np.integer) and capacity > 0):
        raise InputError(f"capacity is {capacity!r}; give a positive integer, or None")


def checked_spec(
    model: Model, state_specs: StateSpecs, carry: Mapping[str, str] | None
) -> StateSpec:
    spec = _spec_for(model, state_specs, carry)
    if node := next(evicting_nodes(spec.block), None):
        raise UnsupportedError(
            f"{node}: a state can hold a sliding_window_cache only if it is a carried input "
            "with an open length; feed the caches to session.run"
        )
    return spec


def _spec_for(model: Model, state_specs: StateSpecs, carry: Mapping[str, str] | None) -> StateSpec:
    inputs = {info.name: info for info in (*model.inputs, *model.defaulted)}
    if carry is None:
        if state_specs.usual:
            return state_specs.usual
        raise InputError(
            "no 'present' output pairs with a 'past' input; give carry={output: input}\n"
            f"  inputs: {', '.join(inputs)}\n"
            f"  outputs: {', '.join(model.main.outputs)}"
        )
    if not (isinstance(carry, Mapping) and carry):
        raise InputError("carry must map the names of outputs to the names of inputs")
    outputs = {info.name: info for info in model.outputs}
    for output, name in carry.items():
        check_output_name(model, output)
        if name not in inputs:
            raise InputError(f"there is no input {name!r}; there are {', '.join(inputs)}")
        if {outputs[output].kind, inputs[name].kind} != {"tensor"}:
            raise InputError(f"{output!r} cannot be carried to {name!r}: only tensors can")
    if len(set(carry.values())) < len(carry):
        raise InputError("carry gives two outputs to one input")
    return state_specs.of(carry)
