"""Outputs that stay on the device, and are inputs of the next run."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from onnx2cudnn import _inputs
from onnx2cudnn._compile.importer.carrying import Carrying, Carryings
from onnx2cudnn._compile.importer.model import Model
from onnx2cudnn._errors import Error, InputError
from onnx2cudnn._runtime.carrier import Carrier


class Owner(Protocol):
    """The session, which takes turns among its states."""

    def _run_state(self, carrier: Carrier, inputs: Mapping[str, Any]) -> dict[str, Any]: ...

    def _close_state(self, carrier: Carrier) -> None: ...


class State:
    """A decoder's cache, or a recurrent network's memory. `Session.state` makes one."""

    __module__ = "onnx2cudnn"

    def __init__(self, session: Owner, carrier: Carrier) -> None:
        self._session, self._lock = session, threading.Lock()
        self._carrier: Carrier | None = carrier

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Takes the inputs that are not carried, and gives such outputs.

        Feeding a carried input sets it. After an error the state is as it was.
        """
        with self._lock:
            return self._session._run_state(self._open(), inputs)

    def reset(self) -> None:
        """Starts again, with any batch size."""
        with self._lock:
            self._open().reset()

    def close(self) -> None:
        """Gives up what it holds. The session keeps one state's memory for the next."""
        with self._lock:
            carrier, self._carrier = self._carrier, None
            if carrier:
                self._session._close_state(carrier)

    def __enter__(self) -> State:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Carrier:
        if self._carrier is None:
            raise Error("the state is closed; make a new one")
        return self._carrier


def check_capacity(capacity: int | None) -> None:
    if capacity is not None and not (isinstance(capacity, int | np.integer) and capacity > 0):
        raise InputError(f"capacity is {capacity!r}; give a positive integer, or None")


def checked_carrying(
    model: Model, carryings: Carryings, carry: Mapping[str, str] | None
) -> Carrying:
    inputs = {info.name: info for info in (*model.inputs, *model.defaulted)}
    if carry is None:
        if carryings.usual:
            return carryings.usual
        raise InputError(
            "no 'present' output pairs with a 'past' input; give carry={output: input}\n"
            f"  inputs: {', '.join(inputs)}\n"
            f"  outputs: {', '.join(model.main.outputs)}"
        )
    if not (isinstance(carry, Mapping) and carry):
        raise InputError("carry must map the names of outputs to the names of inputs")
    outputs = {info.name: info for info in model.outputs}
    for output, name in carry.items():
        _inputs.check_output_name(model, output)
        if name not in inputs:
            raise InputError(f"there is no input {name!r}; there are {', '.join(inputs)}")
        if {outputs[output].kind, inputs[name].kind} != {"tensor"}:
            raise InputError(f"{output!r} cannot be carried to {name!r}: only tensors can")
    if len(set(carry.values())) < len(carry):
        raise InputError("carry gives two outputs to one input")
    return carryings.of(carry)
