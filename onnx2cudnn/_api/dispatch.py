"""One call of a model: checks what the caller gives, and finds the shortest way to run it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from onnx2cudnn._api.inputs import (
    check_names,
    check_output_name,
    check_shape,
    chosen_outputs,
    host_array,
    wrong_type,
)
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._importer.model import Block, TensorInfo
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.types import DTYPES, TensorType
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.control_flow import Datum
from onnx2cudnn._runtime.decode.mismatch import blame_inputs
from onnx2cudnn._runtime.decode.state import StateResult, StateRunner
from onnx2cudnn._runtime.devices.base import Tensor
from onnx2cudnn._runtime.exchange import Exchange, tensors_in
from onnx2cudnn._runtime.executor import Executor
from onnx2cudnn._runtime.programs.pruning import PrunedBlocks
from onnx2cudnn._runtime.replay import Shortcut, find_shortcut
from onnx2cudnn._util.errors import InputError, ModelError

_MOST_SHORTCUTS = 64


class Dispatcher:
    def __init__(self, context: Context, exchange: Exchange) -> None:
        self._context, self._exchange, self._executor = context, exchange, Executor(context)
        self._model = model = context.engine.model
        self.accepted = {info.name: info for info in (*model.inputs, *model.defaulted)}
        self._required = {info.name for info in model.inputs if not info.optional}
        self._shortcuts: dict[Hashable, Shortcut] = {}  # by the block, and the inputs' types
        self._pruned = PrunedBlocks(model.main)

    def clear(self) -> None:
        self._shortcuts.clear()

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None,
        on_device: bool | None,
        only: object = None,
    ) -> dict[str, Any]:
        """Where `on_device` is None, the results go where the inputs are.

        Inputs of the names and types that an earlier run took as they were need no checks.
        """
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
        if outputs is None and (shortcut := self._shortcuts.get(tuple(types))):
            return shortcut.run(self._context, given, to_host)

        feeds = self.accept(given)
        results = self._run_checked(block, feeds, {} if outputs is None else outputs, on_device)
        unchanged = None not in types and all(feeds[name] is x for name, x in given.items())
        engine = self._context.engine
        if unchanged and not outputs and (shortcut := find_shortcut(engine, block, feeds)):
            if len(self._shortcuts) == _MOST_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[tuple(types)] = shortcut
        return results

    def _block_for(self, only: object) -> Block:
        return self._pruned.computing(chosen_outputs(self._model, only))

    def run_state(self, runner: StateRunner, inputs: Mapping[str, Any]) -> StateResult:
        """What is carried stays on the device. The other outputs go where `inputs` are."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError("inputs must map names to arrays")
        if not self._required >= inputs.keys():
            check_names(self._model, inputs, complete=False)
        fed = {name: self._datum(self.accepted[name], x) for name, x in inputs.items()}
        kinds = set(map(type, fed.values()))
        on_device = DeviceArray in (map(type, tensors_in(fed.values())) if list in kinds else kinds)
        try:
            if advance := runner.resume(fed, not on_device):
                return advance
            held = runner.checkpoint.held
            check_names(self._model, {*fed, *held, *runner.spec.axes})
            absent = (x.name for x in self._model.inputs if x.optional and x.name not in held)
            return runner.walk(dict.fromkeys(absent) | fed, self._exchange, on_device)
        except (InputError, ModelError) as error:
            blame_inputs(error, runner.spec, {**runner.checkpoint.held, **fed})
            raise

    def _walk(self, block: Block, feeds: dict[str, Datum], to_host: bool) -> dict[str, Datum]:
        engine = self._context.engine
        engine.before_run()
        try:
            computed = self._executor.run(block, feeds, to_host)
        except (InputError, ModelError) as error:
            if decoder := engine.state_specs.usual:
                blame_inputs(error, decoder, feeds)
            raise
        engine.after_run()
        return dict(zip(block.outputs, computed, strict=True))

    def _run_checked(
        self,
        block: Block,
        feeds: dict[str, Datum],
        outputs: Mapping[str, Any],
        on_device: bool | None,
    ) -> dict[str, Any]:
        exchange, fed = self._exchange, tensors_in(feeds.values())
        if on_device is None:
            on_device = any(type(x) is DeviceArray for x in fed)
        buffers = self._accept_buffers(outputs, feeds)
        if unwanted := buffers.keys() - block.outputs:
            raise InputError(f"output {min(unwanted)!r} has a buffer, and is not in `only`")
        results = self._walk(block, feeds, to_host=not on_device and not buffers)
        contents = [_content_for(buffer, name, results[name]) for name, buffer in buffers.items()]
        for buffer, content in zip(buffers.values(), contents, strict=True):
            exchange.fill(buffer, content)
        shared = set(map(id, fed))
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
        if inputs.keys() != self._required:
            check_names(self._model, inputs, complete)
        return {
            name: self._datum(info, inputs.get(name))
            for name, info in self.accepted.items()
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


def _content_for(buffer: Tensor, name: str, result: Datum) -> Tensor:
    if result is None or isinstance(result, list):
        raise InputError(f"output {name!r} is not a tensor, so it takes no buffer")
    held, needed = (TensorType(x.dtype, x.shape) for x in (buffer, result))
    if held != needed:
        raise InputError(f"output {name!r} is {needed}, and its buffer is {held}")
    return result.array if isinstance(result, Constant) else result
