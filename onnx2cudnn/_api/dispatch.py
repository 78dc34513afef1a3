"""One call of a model: checks what the caller gives, and replays it or gives it to the executor."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Hashable, Mapping
from typing import Any, cast

import numpy as np

from onnx2cudnn._api import overflow
from onnx2cudnn._api.diagnosis import Diagnosis
from onnx2cudnn._api.inputs import (
    check_names,
    check_output_name,
    check_shape,
    chosen_outputs,
    host_array,
    with_maps,
    wrong_type,
)
from onnx2cudnn._compile.analysis.precision import narrow_dtype
from onnx2cudnn._device import nvtx
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._importer.model import Block, TensorInfo
from onnx2cudnn._importer.state.spec import CacheSpec
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.types import DTYPES, FLOATS, TensorType
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.control_flow import Datum
from onnx2cudnn._runtime.decode.mismatch import blame_inputs
from onnx2cudnn._runtime.decode.state import StateResult, StateRunner, zeros
from onnx2cudnn._runtime.devices.base import Tensor
from onnx2cudnn._runtime.exchange import Exchange, tensors_in
from onnx2cudnn._runtime.executor import Executor
from onnx2cudnn._runtime.programs.pruning import PrunedBlocks
from onnx2cudnn._runtime.replay import Replay, find_replay
from onnx2cudnn._util.errors import Error, IndexFault, InputError, ModelError

_MOST_REPLAYS = 64


class Dispatcher:
    """Its caller holds the session's lock."""

    def __init__(self, context: Context, exchange: Exchange) -> None:
        self._context, self._exchange = context, exchange
        self._model = model = context.engine.model
        self._accepted = {info.name: info for info in (*model.inputs, *model.defaulted)}
        self._required = {info.name for info in model.inputs if not info.optional}
        self._replays: dict[Hashable, Replay] = {}  # by the block, and the inputs' types
        self._diagnosis = Diagnosis(model)
        self._pruned = PrunedBlocks(model.main)
        self._watches_for_nan = narrow_dtype(context.engine.options) is not None
        self._finite_outputs = overflow.finite_outputs(model, context.engine.options.precision)

    def forget_replays(self) -> None:
        self._replays.clear()

    @nvtx.ranged("run")
    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        stream: Any = None,
        only: Collection[str] | None = None,
        on_device: bool | None = None,
    ) -> dict[str, Any]:
        """As `Session.run`. Where `on_device` is None, the results go where the inputs are."""
        context, exchange = self._context, self._exchange
        try:
            if stream is None:
                results = context.with_room(self._run, inputs, outputs, on_device, only)
                exchange.finish()
            else:
                handle = exchange.follow(stream)
                results = context.with_room(self._run, inputs, outputs, True, only)
                exchange.hand_off(handle, results.values())
        except (IndexFault, ModelError) as error:
            self._blame(error, inputs, only)
            raise
        if self._watches_for_nan:
            self._warn_of_nan(inputs, results)
        return results

    @nvtx.ranged("run")
    def run_state(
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
        result = self._context.with_room(self._run_state, *arguments)
        self._exchange.finish()
        if self._watches_for_nan:
            self._warn_of_nan(inputs, result.outputs)
        return result._replace(outputs=with_maps(self._model, result.outputs))

    def _blame(self, error: Error, inputs: Mapping[str, Any], only: object) -> None:
        """Raises an `InputError` that names the input at fault, or else returns."""
        device, feeds = self._context.device, self.accept(inputs)
        if not all(isinstance(x, np.ndarray | DeviceArray) for x in feeds.values()):
            return
        device.abandon()
        arrays = {
            name: zeros(x.dtype, x.shape) if x.dtype in FLOATS else device.to_host(x)
            for name, x in cast(dict[str, Tensor], feeds).items()
        }
        block = self._model.main if only is None else self._block_for(only)
        if cause := self._diagnosis.explain(error, block, arrays):
            raise InputError(f"{cause}\n  {error}") from None

    def _warn_of_nan(self, inputs: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        output = overflow.spoilt_output(self._exchange, results, self._finite_outputs)
        if output is None:
            return
        feeds = self.accept(inputs, complete=False)
        finite = overflow.are_finite(self._context.device, feeds.values())
        self._exchange.finish()
        if finite:
            self._watches_for_nan = False
            message = overflow.warning(output, self._context.engine.options.precision)
            warnings.warn(message, RuntimeWarning, stacklevel=5)

    def _run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None,
        on_device: bool | None,
        only: object,
    ) -> dict[str, Any]:
        """Inputs of the names and types that an earlier run took as they were need no checks."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            example = ", ".join(f"{info.name!r}: array" for info in self._model.inputs)
            raise InputError(f"inputs must map names to arrays, as in {{{example}}}")
        given: dict[str, Any] = {}
        block = self._model.main if only is None else self._block_for(only)
        types: list[Hashable] = [block]
        to_host = not on_device
        for name, x in inputs.items():
            if type(x) is np.ndarray:
                types.append((name, x.dtype, x.shape))
            elif borrowed := self._borrow(name, x):
                x, to_host = borrowed, on_device is False
                types.append((name, *borrowed._type))
            else:
                types.append(None)
            given[name] = x
        if outputs is None and (replay := self._replays.get(tuple(types))):
            return replay.repeat(self._context, given, to_host)

        feeds, executor = self.accept(given), Executor(self._context)
        results = self._execute(
            executor, block, feeds, {} if outputs is None else outputs, on_device
        )
        unchanged = None not in types and all(feeds[name] is x for name, x in given.items())
        if unchanged and not outputs and self._context.engine.is_final(executor.last):
            if replay := find_replay(executor.last, block, block.outputs):
                if len(self._replays) == _MOST_REPLAYS:
                    self._replays.clear()
                self._replays[tuple(types)] = replay
        return results

    def _block_for(self, only: object) -> Block:
        return self._pruned.computing(chosen_outputs(self._model, only))

    def _run_state(
        self,
        runner: StateRunner,
        inputs: Mapping[str, Any],
        asked: CacheSpec,
        outputs: Mapping[str, Any] | None,
        on_device: bool,
    ) -> StateResult:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError("inputs must map names to arrays")
        if not self._required >= inputs.keys():
            check_names(self._model, inputs, complete=False)
        fed = {name: self._datum(self._accepted[name], x) for name, x in inputs.items()}
        kinds = set(map(type, fed.values()))
        on_device |= DeviceArray in (
            map(type, tensors_in(fed.values())) if list in kinds else kinds
        )
        if outputs is None:
            return self._advance(runner, fed, asked, on_device)
        buffers = self._accept_buffers(outputs, fed)
        _check_given(buffers.keys(), asked, "carried by the state, or not in `only`")
        result = self._advance(runner, fed, asked, on_device or self._context.device.name != "cpu")
        return result._replace(
            outputs=self._delivered(result.outputs, outputs, buffers, on_device, set())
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

    def _execute(
        self,
        executor: Executor,
        block: Block,
        feeds: dict[str, Datum],
        outputs: Mapping[str, Any],
        on_device: bool | None,
    ) -> dict[str, Any]:
        fed = tensors_in(feeds.values())
        if on_device is None:
            on_device = any(type(x) is DeviceArray for x in fed)
        buffers = self._accept_buffers(outputs, feeds)
        if unwanted := buffers.keys() - block.outputs:
            raise InputError(f"output {min(unwanted)!r} has a buffer, and is not in `only`")
        engine = self._context.engine
        engine.before_run()
        try:
            computed = executor.run(block, feeds, to_host=not on_device and not buffers)
        except (InputError, ModelError) as error:
            if spec := engine.state_specs.usual:
                blame_inputs(error, spec, feeds)
            raise
        engine.after_run()
        results = dict(zip(block.outputs, computed, strict=True))
        return self._delivered(results, outputs, buffers, on_device, set(map(id, fed)))

    def _delivered(
        self,
        results: Mapping[str, Datum],
        outputs: Mapping[str, Any],
        buffers: Mapping[str, Tensor],
        on_device: bool,
        shared: set[int],
    ) -> dict[str, Any]:
        """The results where the caller wants them. `buffers` are its `outputs`, as checked."""
        exchange = self._exchange
        contents = [_content_for(buffer, name, results[name]) for name, buffer in buffers.items()]
        for buffer, content in zip(buffers.values(), contents, strict=True):
            exchange.fill(buffer, content)
        return {
            name: outputs[name] if name in buffers else exchange.hand_over(y, on_device, shared)
            for name, y in results.items()
        }

    def _accept_buffers(
        self, outputs: Mapping[str, Any], feeds: Mapping[str, Datum]
    ) -> dict[str, Tensor]:
        if not isinstance(outputs, Mapping):
            raise InputError("outputs must map names to buffers")
        buffers: dict[str, Tensor] = {}
        if not outputs:
            return buffers
        others = {f"input {name!r}": tensors_in([x]) for name, x in feeds.items()}
        for name, given in outputs.items():
            check_output_name(self._model, name)
            title = f"the buffer for output {name!r}"
            try:
                buffers[name] = self._exchange.buffer(given, others)
            except InputError as error:
                raise InputError(f"{title}: {error}") from None
            others[title] = [buffers[name]]
        return buffers

    def accept(self, inputs: Mapping[str, Any], complete: bool = True) -> dict[str, Datum]:
        """The caller's inputs, checked and converted, in the model's order."""
        if inputs.keys() != self._required:
            check_names(self._model, inputs, complete)
        return {
            name: self._datum(info, inputs.get(name))
            for name, info in self._accepted.items()
            if name in inputs or info.optional
        }

    def _datum(self, info: TensorInfo, given: Any) -> Datum:
        if given is None and info.optional:
            return None
        if info.kind == "tensor":
            is_ready = type(given) is np.ndarray and given.dtype is info.dtype
            tensor = given if is_ready else self._tensor(info, given)
            check_shape(info, tensor.shape)
            return tensor
        if isinstance(given, list | tuple):
            return [self._tensor(info, element) for element in given]
        raise InputError(f"input {info.name!r} is a sequence; give a list of arrays")

    def _tensor(self, info: TensorInfo, given: Any) -> Tensor:
        tensor = None if type(given) is np.ndarray else self._borrow(info.name, given)
        if tensor is None:
            return host_array(info, given)
        if tensor.dtype not in (DTYPES if info.dtype is None else {info.dtype}):
            raise wrong_type(info, tensor.dtype)
        return tensor

    def _borrow(self, name: str, given: Any) -> DeviceArray | None:
        try:
            return self._exchange.borrow(given)
        except InputError as error:
            raise InputError(f"input {name!r}: {error}") from None


def _check_given(names: Collection[str], asked: CacheSpec, why_not: str) -> None:
    if unknown := set(names) - set(asked.given):
        raise InputError(f"output {min(unknown)!r} is {why_not}")


def _content_for(buffer: Tensor, name: str, result: Datum) -> Tensor:
    if result is None or isinstance(result, list):
        raise InputError(f"output {name!r} is not a tensor, so it takes no buffer")
    held, needed = (TensorType(x.dtype, x.shape) for x in (buffer, result))
    if held != needed:
        raise InputError(f"output {name!r} is {needed}, and its buffer is {held}")
    return result.array if isinstance(result, Constant) else result
