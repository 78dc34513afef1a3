"""`InferenceSession`, and its description of a model."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from onnx2cudnn._api.inputs import check_output_name
from onnx2cudnn._api.session import Session
from onnx2cudnn._device.array import DeviceArray
from onnx2cudnn._importer.reading.files import ModelSource
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn.ort import _providers
from onnx2cudnn.ort._binding import IOBinding
from onnx2cudnn.ort._exceptions import Fail, InvalidArgument, InvalidGraph, NoSuchFile, translated
from onnx2cudnn.ort._providers import CPU, CUDA, ProviderOptions, Providers
from onnx2cudnn.ort._saving import save_optimized_model
from onnx2cudnn.ort._settings import RunOptions, SessionOptions
from onnx2cudnn.ort._value import OrtValue, moved, type_name


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A `Session` on the device of the first of `providers` that exists here."""

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **others: object,
    ) -> None:
        for name in others:
            if name not in ("disabled_optimizers", "enable_fallback", "read_config_from_model"):
                warnings.warn(f"there is no argument {name!r}; it is ignored", stacklevel=2)
        self._source, self._settings = path_or_bytes, sess_options or SessionOptions()
        if self._settings.enable_profiling:
            warnings.warn("onnx2cudnn writes no file for enable_profiling", stacklevel=2)
        self._open(*_providers.choose(_providers.requested(providers, provider_options)))
        if self._settings.optimized_model_filepath:
            with translated():
                save_optimized_model(self._session._origin, self._settings)

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Opens the model again."""
        self._open(*_providers.choose(_providers.requested(providers, provider_options)))

    def get_providers(self) -> list[str]:
        """Where the model really runs comes first."""
        return [CPU] if self._session.device == "cpu" else [CUDA, CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if self._session.device == "cpu":
            return {CPU: {}}
        device_id = self._session.device.removeprefix("cuda:")
        return {CUDA: self._chosen_options | {"device_id": device_id}, CPU: {}}

    def get_session_options(self) -> SessionOptions:
        return self._settings

    def get_inputs(self) -> list[NodeArg]:
        return self._describe(self._session.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return self._describe(self._session.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._describe(self._session._model.defaulted)

    def get_modelmeta(self) -> ModelMetadata:
        known = self._session._model.metadata
        return ModelMetadata(
            known.producer_name,
            known.graph_name,
            known.domain,
            known.description,
            known.graph_description,
            known.version,
            dict(known.properties),
        )

    @translated()
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as NumPy arrays."""
        return [moved(y, None) for y in self._run(output_names, input_feed, run_options)]

    @translated()
    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """The outputs stay on the GPU if an input is there."""
        return [OrtValue(y) for y in self._run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Later calls `callback(outputs, user_data, error)` on another thread."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        self._worker.submit(work, dict(input_feed)).add_done_callback(lambda done: done.result())

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    @translated()
    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise InvalidArgument("the IOBinding belongs to another session")
        iobinding._run(run_options)

    def disable_fallback(self) -> None:
        """Does nothing: a run that fails is never tried again on the CPU."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The empty name, as no profile is written."""
        return ""

    @functools.cached_property
    def _worker(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1)

    def _open(self, device: str, options: dict[str, str]) -> None:
        source = self._source
        absent = isinstance(source, str | os.PathLike) and not os.path.exists(source)
        with translated(NoSuchFile if absent else InvalidGraph):
            stream = _providers.compute_stream(options)
            arguments = _providers.session_arguments(device, options, self._settings)
            self._session = Session(source, **arguments)
        self._chosen_options, self._stream = options, stream
        self._mirror_private_names()

    def _mirror_private_names(self) -> None:
        """Sets the private attributes of ONNX Runtime's class that other packages read."""
        source, own = self._source, InferenceSession  # a subclass may not be ready to answer yet
        self._model_path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options, self._model_meta = self._settings, own.get_modelmeta(self)
        self._inputs_meta, self._outputs_meta = own.get_inputs(self), own.get_outputs(self)
        self._providers = own.get_providers(self)
        self._provider_options = own.get_provider_options(self)

    def _describe(self, infos: Iterable[TensorInfo]) -> list[NodeArg]:
        described, sizes = [], self._settings._sizes
        for info in infos:
            type = type_name(info.dtype)
            shape = [sizes.get(n, n) if isinstance(n, str) else n for n in info.shape or ()]
            if info.kind == "sequence":
                type, shape = f"seq({type})", []
            elif info.kind == "maps":
                key = "string" if any(isinstance(x, str) for x in info.labels) else "int64"
                type, shape = f"seq(map({key},{type}))", []
            described.append(
                NodeArg(info.name, f"optional({type})" if info.optional else type, shape)
            )
        return described

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: RunOptions | None,
        on_device: bool = False,
    ) -> list[Any]:
        session = self._session
        for name in names or ():
            check_output_name(session._model, name)
        only = names if names and set(names) < set(session._model.main.outputs) else None
        if run_options is not None and run_options.terminate:
            raise Fail("the run was refused, as RunOptions.terminate is set")
        if isinstance(feed, Mapping):
            feed = {name: x._content if isinstance(x, OrtValue) else x for name, x in feed.items()}
            on_device = on_device or DeviceArray in map(type, feed.values())
        if on_device and session.device != "cpu":
            # A bare address does not say which stream wrote to it.
            outputs = session.run(feed, stream=self._stream, only=only)
            session.synchronize()
        else:
            outputs = session.run(feed, only=only)
        return [outputs[name] for name in names or session._model.main.outputs]
