"""The public way to run a model."""

from __future__ import annotations

import dataclasses
import functools
import io
import os
import re
import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from onnx2cudnn import _compiled, _inputs
from onnx2cudnn._backends.selection import Progress
from onnx2cudnn._compiler import compile_graph
from onnx2cudnn._device.array import DeviceArray, borrow, is_on_device
from onnx2cudnn._device.gpu import open_gpu
from onnx2cudnn._errors import DeviceError, Error, InputError
from onnx2cudnn._importer.files import ModelSource
from onnx2cudnn._importer.loader import load_model
from onnx2cudnn._importer.model import TensorInfo
from onnx2cudnn._importer.tracer import Signature
from onnx2cudnn._ir.constants import (
    Constant,
)
from onnx2cudnn._ir.types import (
    FLOAT32,
    TensorType,
)
from onnx2cudnn._options import Options, Precision, Prefer, Tune
from onnx2cudnn._report.report import Report
from onnx2cudnn._runtime.control import Datum
from onnx2cudnn._runtime.cpu import CpuExecutor
from onnx2cudnn._runtime.executor import Executor, Tensor
from onnx2cudnn._runtime.gpu import GpuExecutor
from onnx2cudnn._runtime.runner import Runner


class Session:
    """A model, ready to run. Several threads may share it; their runs take turns.

    An option that is not given comes from the compiled model, or else has its default. A session
    pickles as its model, weights included, and its options.

    Args:
        model: A path, the bytes of a model, or an `onnx.ModelProto`. It may be a compiled model.
        device: "cuda" or "cuda:N"; "cpu" for the NumPy executor; or "auto" for the GPU if there
            is one, and otherwise the CPU with a warning.
        precision: How float32 models compute: "fp32", "tf32" (default), "fp16" or "bf16".
        tune: "off" follows heuristics, with the same bits on every run. "quick" (default) and
            "full" time the candidates.
        prefer: "fastest" (default), or "cudnn" to run on cuDNN all that it accepts.
        keep_fp32: The names of ONNX nodes that stay in float32 under "fp16" and "bf16".
        progress: Called with the number of plans built so far and their total.
    """

    __module__ = "onnx2cudnn"

    def __init__(
        self,
        model: ModelSource,
        *,
        device: str = "auto",
        precision: Precision | None = None,
        tune: Tune | None = None,
        prefer: Prefer | None = None,
        keep_fp32: Collection[str] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._origin, self._device = _compiled.Origin(model), device
        model, stored = _compiled.unpack(model)
        given: dict[str, Any] = {
            "precision": precision,
            "tune": tune,
            "prefer": prefer,
            "keep_fp32": keep_fp32,
        }
        self._options = options = dataclasses.replace(
            stored.options, **{name: value for name, value in given.items() if value is not None}
        )
        self._model = load_model(model)
        self._accepted = {info.name: info for info in (*self._model.inputs, *self._model.defaulted)}
        self._required = {info.name for info in self._model.inputs if not info.optional}
        self._executor = executor = _open_executor(device, options, progress)
        options = executor.options
        build = functools.partial(compile_graph, self._model.pool, options, executor)
        self._runner = Runner(self._model, executor, options, build)
        self._lock = threading.Lock()
        self._process: int | None = os.getpid()  # None once closed

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What must be fed. An input that has an initializer may be fed too."""
        return self._model.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._model.outputs

    @property
    def device(self) -> str:
        """ "cpu", or "cuda:N"."""
        return (
            f"cuda:{self._executor.gpu.ordinal}"
            if isinstance(self._executor, GpuExecutor)
            else "cpu"
        )

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Runs the model, and gives its outputs in order. They belong to the caller.

        Outputs are NumPy arrays, unless an input is on the GPU: then they are `DeviceArray`s.
        """
        self._check_usable()
        executor = self._executor
        with self._lock, executor:
            self._check_usable()
            feeds = self._accept(inputs)
            on_device = any(type(x) is DeviceArray for x in feeds.values())
            results = self._runner.run(self._model.main, feeds, to_host=not on_device)
            shared = {
                id(x) for fed in feeds.values() for x in (fed if type(fed) is list else (fed,))
            }
            outputs = {
                info.name: self._hand_over(result, on_device, shared)
                for info, result in zip(self._model.outputs, results, strict=True)
            }
            executor.finish()
        return outputs

    def prepare(self, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """Builds and tunes for these input shapes now, so that no later run has to."""
        self._plan(shapes, thorough=True)

    def report(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Report:
        """What runs for these input shapes, and why. An open first dimension defaults to 1."""
        return self._plan(shapes, thorough=False)

    def close(self) -> None:
        """Frees the session's memory and plans. Outputs stay valid."""
        if self._process == os.getpid():
            with self._lock, self._executor:
                if self._process is not None:
                    self._process = None
                    self._runner.clear()
                    self._executor.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._process is None:
            raise Error("the session is closed; open a new one")
        _compiled.pack(content := io.BytesIO(), *self._origin.read())
        options = _compiled.given_options(self._options)
        return functools.partial(Session, device=self._device, **options), (content.getvalue(),)

    def _check_usable(self) -> None:
        if self._process is None:
            raise Error("the session is closed; open a new one")
        if isinstance(self._executor, GpuExecutor) and self._process != os.getpid():
            raise DeviceError("a GPU session does not survive a fork; use the 'spawn' start method")

    def _plan(self, shapes: Mapping[str, Sequence[int]] | None, thorough: bool) -> Report:
        resolved = _inputs.resolve_shapes(self._model, shapes or {})
        types: dict[str, Signature] = {}
        for name, shape in resolved.items():
            info = self._accepted[name]
            tensor = TensorType(FLOAT32 if info.dtype is None else info.dtype, shape)
            types[name] = (tensor,) if info.kind == "sequence" else tensor
        self._check_usable()
        with self._lock, self._executor:
            self._check_usable()
            parts = self._runner.plan(
                types, lambda: _inputs.sample_inputs(self._model, resolved), thorough
            )
        return Report(parts, self._options.precision, self._executor.predicts)

    def _accept(self, inputs: Mapping[str, Any]) -> dict[str, Datum]:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            example = ", ".join(f"{info.name!r}: array" for info in self.inputs)
            raise InputError(f"inputs must map names to arrays, as in {{{example}}}")
        if inputs.keys() != self._required:
            _inputs.check_names(self._model, inputs)
        feeds: dict[str, Datum] = {}
        for name, info in self._accepted.items():
            given = inputs.get(name)
            if given is None and info.optional:
                feeds[name] = None
            elif name not in inputs:
                continue
            elif info.kind == "tensor":
                feeds[name] = tensor = self._tensor(info, given)
                _inputs.check_shape(info, tensor.shape)
            elif isinstance(given, list | tuple):
                feeds[name] = [self._tensor(info, element) for element in given]
            else:
                raise InputError(f"input {name!r} is a sequence; give a list of arrays")
        return feeds

    def _tensor(self, info: TensorInfo, given: Any) -> Tensor:
        if type(given) is np.ndarray or not is_on_device(given):
            return _inputs.host_array(info, given)
        if not isinstance(self._executor, GpuExecutor):
            raise InputError(
                f"input {info.name!r} is on a GPU, and the session on the CPU; move one of them"
            )
        try:
            tensor = borrow(given, self._executor.stream)
        except (InputError, BufferError) as error:
            raise InputError(f"input {info.name!r}: {error}") from None
        if info.dtype is not None and tensor.dtype != info.dtype:
            raise _inputs.wrong_type(info, tensor.dtype)
        return tensor

    def _hand_over(self, result: Datum, on_device: bool, shared: set[int]) -> Any:
        """`result` where the caller wants it, copied if anything else refers to it."""
        if result is None or isinstance(result, list):
            return result and [self._hand_over(x, on_device, shared) for x in result]
        if type(result) is (DeviceArray if on_device else np.ndarray) and id(result) not in shared:
            shared.add(id(result))
            return result
        tensor = result.array if isinstance(result, Constant) else result
        if not on_device:
            return self._executor.to_host(tensor).copy()
        assert isinstance(self._executor, GpuExecutor)
        copy = self._executor.allocate(TensorType(tensor.dtype, tensor.shape))
        self._executor.write(copy._address, tensor)
        return copy


def _open_executor(device: str, options: Options, progress: Progress | None) -> Executor:
    if device == "cpu":
        return CpuExecutor(options)
    if not (named := re.fullmatch(r"auto|cuda(?::(\d{1,4}))?", str(device))):
        raise InputError(f"device is {device!r}; choose from 'auto', 'cuda', 'cuda:N', 'cpu'")
    try:
        gpu = open_gpu(int(named[1] or 0))
        options = dataclasses.replace(options, architecture=gpu.architecture)
        executor = GpuExecutor(gpu, options, progress)
    except DeviceError as error:
        if device != "auto":
            raise DeviceError(f"{error}\n  or run without a GPU, with device 'cpu'") from None
        warnings.warn(f"running on the CPU, slowly: {error}", RuntimeWarning, stacklevel=3)
        return CpuExecutor(options)
    if options.precision == "bf16" and gpu.architecture < 80:
        raise DeviceError(f"{gpu.name} has no bfloat16; use precision 'fp16'")
    return executor
