"""One call of a model: checks what the caller gives, and replays it or gives it to the executor."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Hashable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx2cudnn._api import overflow
from onnx2cudnn._api.inputs import (
    check_names,
    check_output_name,
    check_shape,
    chosen_outputs,
    host_array,
    wrong_type,
)
from onnx2cudnn._device import nvtx
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.interface import Interface, TensorInfo
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import DTYPES, TensorType
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.devices.base import Datum, Tensor
from onnx2cudnn._runtime.exchange import Exchange, tensors_in
from onnx2cudnn._runtime.replay import Replay, find_replay
from onnx2cudnn._runtime.signatures import signatures_of
from onnx2cudnn._runtime.stored.programs import StoredPrograms
from onnx2cudnn._util.errors import IndexFault, InputError, ModelError
from onnx2cudnn._util.late_import import importing

if TYPE_CHECKING:
    from onnx2cudnn._api.execution import Execution

_MOST_REPLAYS = 64


class Dispatcher:
    """Its caller holds the session's lock. While `stored` programs serve, it needs no compiler."""

    def __init__(
        self,
        context: Context,
        exchange: Exchange,
        options: Options,
        stored: StoredPrograms | None = None,
    ) -> None:
        self.context, self.exchange, self._stored = context, exchange, stored
        self.interface: Interface = stored.interface if stored else context.engine.model
        model = self.interface
        self._accepted = {info.name: info for info in (*model.inputs, *model.defaulted)}
        self._required = {info.name for info in model.inputs if not info.optional}
        self._replays: dict[Hashable, Replay] = {}  # by the outputs, and the inputs' types
        # Only float16 has so short a range that an infinity is likely to be an overflow.
        self._finite_outputs = model.finite_outputs if options.precision == "fp16" else ()
        self._precision, self._watches_for_nan = (
            options.precision,
            options.is_narrow,
        )

    @cached_property
    def _execution(self) -> Execution:
        with importing:
            from onnx2cudnn._api.execution import Execution
        return Execution(self.context)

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
        context, exchange = self.context, self.exchange
        chosen = None if only is None else chosen_outputs(self.interface, only)
        try:
            if stream is None:
                results = context.with_room(self._run, inputs, outputs, on_device, chosen)
                exchange.finish()
            else:
                handle = exchange.follow(stream)
                results = context.with_room(self._run, inputs, outputs, True, chosen)
                exchange.hand_off(handle, results.values())
        except (IndexFault, ModelError) as error:
            self._execution.blame(error, self.accept(inputs), chosen)
            raise
        self.warn_of_nan(inputs, results)
        return results

    def warn_of_nan(self, inputs: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        if not self._watches_for_nan:
            return
        if (output := overflow.spoilt_output(self.exchange, results, self._finite_outputs)) is None:
            return
        feeds = self.accept(inputs, complete=False)
        finite = overflow.are_finite(self.context.device, feeds.values())
        self.exchange.finish()
        if finite:
            self._watches_for_nan = False
            warnings.warn(overflow.warning(output, self._precision), RuntimeWarning, stacklevel=7)

    def _run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None,
        on_device: bool | None,
        only: frozenset[str] | None,
    ) -> dict[str, Any]:
        """Inputs of the names and types that an earlier run took as they were need no checks."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            example = ", ".join(f"{info.name!r}: array" for info in self.interface.inputs)
            raise InputError(f"inputs must map names to arrays, as in {{{example}}}")
        given: dict[str, Any] = {}
        types: list[Hashable] = [only or ()]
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
            return replay.repeat(self.context, given, to_host)

        feeds, outputs = self.accept(given), {} if outputs is None else outputs
        fed = tensors_in(feeds.values())
        if on_device is None:
            on_device = any(type(x) is DeviceArray for x in fed)
        buffers = self.accept_buffers(outputs, feeds)
        if only and (unwanted := buffers.keys() - only):
            raise InputError(f"output {min(unwanted)!r} has a buffer, and is not in `only`")
        to_host = not on_device and not buffers
        results: Mapping[str, Datum]
        if replay := self._stored_replay(feeds, only):
            results = replay.repeat(self.context, feeds, to_host)
        else:
            results, replay = self._execution.run(feeds, only, to_host)
        unchanged = None not in types and all(feeds[name] is x for name, x in given.items())
        if replay and unchanged and not outputs:
            if len(self._replays) == _MOST_REPLAYS:
                self._replays.clear()
            self._replays[tuple(types)] = replay
        return self.delivered(results, outputs, buffers, on_device, set(map(id, fed)))

    def _stored_replay(
        self, feeds: Mapping[str, Datum], only: frozenset[str] | None
    ) -> Replay | None:
        """Once the engine has started, it chooses between the stored programs and its own."""
        names = self.interface.output_names
        if not self._stored or self.context.started or not (only or {*names}).issuperset(names):
            return None
        found = self._stored.find("run", signatures_of(feeds))
        return find_replay(found[0], names) if found else None

    def delivered(
        self,
        results: Mapping[str, Datum],
        outputs: Mapping[str, Any],
        buffers: Mapping[str, Tensor],
        on_device: bool,
        shared: set[int],
    ) -> dict[str, Any]:
        """The results where the caller wants them. `buffers` are its `outputs`, as checked."""
        exchange = self.exchange
        contents = [_content_for(buffer, name, results[name]) for name, buffer in buffers.items()]
        for buffer, content in zip(buffers.values(), contents, strict=True):
            exchange.fill(buffer, content)
        return {
            name: outputs[name] if name in buffers else exchange.hand_over(y, on_device, shared)
            for name, y in results.items()
        }

    def accept_buffers(
        self, outputs: Mapping[str, Any], feeds: Mapping[str, Datum]
    ) -> dict[str, Tensor]:
        if not isinstance(outputs, Mapping):
            raise InputError("outputs must map names to buffers")
        buffers: dict[str, Tensor] = {}
        if not outputs:
            return buffers
        others = {f"input {name!r}": tensors_in([x]) for name, x in feeds.items()}
        for name, given in outputs.items():
            check_output_name(self.interface, name)
            title = f"the buffer for output {name!r}"
            try:
                buffers[name] = self.exchange.buffer(given, others)
            except InputError as error:
                raise InputError(f"{title}: {error}") from None
            others[title] = [buffers[name]]
        return buffers

    def accept(self, inputs: Mapping[str, Any], complete: bool = True) -> dict[str, Datum]:
        """The caller's inputs, checked and converted, in the model's order."""
        if inputs.keys() != self._required:
            check_names(self.interface, inputs, complete)
        return {
            name: self._datum(info, inputs.get(name))
            for name, info in self._accepted.items()
            if name in inputs or info.optional
        }

    def accept_some(self, inputs: Mapping[str, Any]) -> dict[str, Datum]:
        """Just those that are given, in their own order."""
        if not self._required >= inputs.keys():
            check_names(self.interface, inputs, complete=False)
        return {name: self._datum(self._accepted[name], x) for name, x in inputs.items()}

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
            return self.exchange.borrow(given)
        except InputError as error:
            raise InputError(f"input {name!r}: {error}") from None


def _content_for(buffer: Tensor, name: str, result: Datum) -> Tensor:
    if result is None or isinstance(result, list):
        raise InputError(f"output {name!r} is not a tensor, so it takes no buffer")
    held, needed = (TensorType(x.dtype, x.shape) for x in (buffer, result))
    if held != needed:
        raise InputError(f"output {name!r} is {needed}, and its buffer is {held}")
    return result.array if isinstance(result, Constant) else result
