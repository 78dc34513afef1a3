"""One call of a state: checks what the caller gives, and replays or executes it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from onnx2cudnn._api.dispatch import Dispatcher
from onnx2cudnn._api.inputs import check_names, chosen_outputs, with_maps
from onnx2cudnn._device import nvtx
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._importer.state.spec import CacheSpec
from onnx2cudnn._runtime.decode.mismatch import blame_inputs
from onnx2cudnn._runtime.decode.state import StateResult, StateRunner
from onnx2cudnn._runtime.devices.base import Datum
from onnx2cudnn._runtime.exchange import tensors_in
from onnx2cudnn._util.errors import InputError, ModelError


class StateDispatcher:
    """Its caller holds the session's lock."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._model = dispatcher, dispatcher.interface
        self._context, self._exchange = dispatcher.context, dispatcher.exchange

    @nvtx.ranged("run")
    def run(
        self,
        runner: StateRunner,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        stream: Any = None,
        only: Collection[str] | None = None,
    ) -> StateResult:
        """One step of a state, which advances only when the caller stores the new checkpoint."""
        asked: CacheSpec = runner.spec
        if only is not None:
            chosen = chosen_outputs(self._model, only)
            _check_given(chosen, asked, "carried by the state")
            asked = self._context.engine.state_specs.giving(asked, chosen)
        if stream is not None:
            self._exchange.follow(stream)
        arguments = runner, inputs, asked, outputs, stream is not None
        result = self._context.with_room(self._run, *arguments)
        self._exchange.finish()
        self._dispatcher.warn_of_nan(inputs, result.outputs)
        return result._replace(outputs=with_maps(self._model, result.outputs))

    def _run(
        self,
        runner: StateRunner,
        inputs: Mapping[str, Any],
        asked: CacheSpec,
        outputs: Mapping[str, Any] | None,
        on_device: bool,
    ) -> StateResult:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError("inputs must map names to arrays")
        fed = self._dispatcher.accept_some(inputs)
        kinds = set(map(type, fed.values()))
        on_device |= DeviceArray in (
            map(type, tensors_in(fed.values())) if list in kinds else kinds
        )
        if outputs is None:
            return self._advance(runner, fed, asked, on_device)
        buffers = self._dispatcher.accept_buffers(outputs, fed)
        _check_given(buffers.keys(), asked, "carried by the state, or not in `only`")
        result = self._advance(runner, fed, asked, on_device or self._context.device.name != "cpu")
        return result._replace(
            outputs=self._dispatcher.delivered(result.outputs, outputs, buffers, on_device, set())
        )

    def _advance(
        self, runner: StateRunner, fed: dict[str, Datum], asked: CacheSpec, on_device: bool
    ) -> StateResult:
        try:
            if result := runner.replay(fed, asked, not on_device):
                return result
            carried = runner.checkpoint.carried
            check_names(self._model, {*fed, *carried, *runner.spec.axes})
            absent = (x.name for x in self._model.inputs if x.optional and x.name not in carried)
            return runner.execute(dict.fromkeys(absent) | fed, asked, self._exchange, on_device)
        except (InputError, ModelError) as error:
            blame_inputs(error, runner.spec, {**runner.checkpoint.carried, **fed})
            raise


def _check_given(names: Collection[str], asked: CacheSpec, why_not: str) -> None:
    if unknown := set(names) - set(asked.given):
        raise InputError(f"output {min(unknown)!r} is {why_not}")
