"""`IOBinding`: where a run takes its inputs from, and where it leaves its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from onnx2cudnn._api.inputs import check_names
from onnx2cudnn._api.session import Session
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._device.driver import check, cu
from onnx2cudnn._device.gpu import Gpu
from onnx2cudnn.ort._exceptions import InvalidArgument, translated
from onnx2cudnn.ort._settings import RunOptions
from onnx2cudnn.ort._value import (
    OrtValue,
    Place,
    Tensor,
    at_address,
    moved,
    overwrite,
    place,
    place_of,
    tensor_type,
    type_of,
)


class _InferenceSession(Protocol):
    """What a binding needs of the `InferenceSession` that made it."""

    _session: Session

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: RunOptions | None,
        on_device: bool,
    ) -> list[Any]: ...


class IOBinding:
    """Inputs are bound by reference: each run reads what they hold then."""

    def __init__(self, session: _InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, Tensor | Place] = {}  # the caller's buffer, or where to make one
        self._outputs: dict[str, OrtValue] = {}

    @translated()
    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        check_names(self._session._session._model, [name], complete=False)
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    @translated()
    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        type, where = tensor_type(element_type, shape), place(device_type, device_id)
        self.bind_ortvalue_input(name, OrtValue(at_address(buffer_ptr, type, where)))

    @translated()
    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With no `buffer_ptr`, each run makes a new output on that device."""
        where = place(device_type, device_id)
        if buffer_ptr is None:
            self._targets[name], self._outputs[name] = where, OrtValue(None)
        elif element_type is None or shape is None:
            raise InvalidArgument("a buffer_ptr needs its element_type and shape")
        else:
            buffer = at_address(buffer_ptr, tensor_type(element_type, shape), where)
            self.bind_ortvalue_output(name, OrtValue(buffer))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name], self._outputs[name] = ortvalue._tensor, ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order that they were bound."""
        return list(self._outputs.values())

    @translated()
    def copy_outputs_to_cpu(self) -> list[Any]:
        return [_copy_on_host(value._content) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._outputs.clear()

    @translated()
    def synchronize_inputs(self) -> None:
        """Waits for all work on the GPUs that hold inputs, whichever stream it is on."""
        _wait_for([x for x in self._inputs.values() if isinstance(x, OrtValue)])

    @translated()
    def synchronize_outputs(self) -> None:
        """The same for outputs. The run's own work is done by the time that it returns."""
        _wait_for(self.get_outputs())

    def _run(self, run_options: RunOptions | None) -> None:
        if not self._targets:
            raise InvalidArgument("no output is bound; call bind_output first")
        on_device = any(isinstance(x, Gpu | DeviceArray) for x in self._targets.values())
        results = self._session._run(list(self._targets), self._inputs, run_options, on_device)
        # Buffers are filled here, as `Session.run` refuses one that is also bound as an input.
        for (name, target), result in zip(self._targets.items(), results, strict=True):
            if target is None or isinstance(target, Gpu):
                self._outputs[name] = OrtValue(moved(result, target))
            elif (made := type_of(OrtValue(result)._tensor)) != (held := type_of(target)):
                raise InvalidArgument(f"output {name!r} is {made}, and its buffer is {held}")
            else:
                overwrite(target, result)


def _copy_on_host(content: Any) -> Any:
    if content is None or isinstance(content, list):
        return content and [_copy_on_host(tensor) for tensor in content]
    return content.numpy() if isinstance(content, DeviceArray) else content.copy()


def _wait_for(values: Sequence[OrtValue]) -> None:
    for gpu in filter(None, {place_of(x._tensor) for x in values if x.is_tensor()}):
        with gpu:
            check(cu.cuCtxSynchronize())
