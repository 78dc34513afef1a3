"""The public way to run a model."""

from __future__ import annotations

import dataclasses
import functools
import io
import os
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

from onnx2cudnn._api import compiled_model, overflow
from onnx2cudnn._api.dispatch import Dispatcher
from onnx2cudnn._api.inputs import check_count, resolve_ranges, sample_inputs
from onnx2cudnn._api.state import State, check_capacity, checked_spec
from onnx2cudnn._compile.analysis.precision import narrow_dtype, resolve_kept_nodes
from onnx2cudnn._compile.options import Precision, Prefer, Tune
from onnx2cudnn._device import nvtx
from onnx2cudnn._device.budget import Budget
from onnx2cudnn._importer.loading.loader import load_model
from onnx2cudnn._importer.model import TensorInfo
from onnx2cudnn._importer.reading.files import ModelSource
from onnx2cudnn._importer.state.spec import StateSpec
from onnx2cudnn._importer.tracing.segment import Signature
from onnx2cudnn._ir.types import FLOAT32, Shape, TensorType
from onnx2cudnn._plan.selection import Progress
from onnx2cudnn._report.report import Report
from onnx2cudnn._report.subject import Subject
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.decode.state import StateResult, StateRunner
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._runtime.devices.opening import open_device, started_early
from onnx2cudnn._runtime.dry_run import DummyInputs, RunPath, dry_run
from onnx2cudnn._runtime.exchange import exchange_for
from onnx2cudnn._runtime.profile import profile_run
from onnx2cudnn._runtime.programs.engine import Engine, Purpose
from onnx2cudnn._runtime.ranges import Ranges, cover, greatest, varies
from onnx2cudnn._runtime.warm_up import cover_generations, longest_step
from onnx2cudnn._util.atomic import output_file
from onnx2cudnn._util.errors import DeviceError, Error, InputError, ModelError
from onnx2cudnn._util.turns import Turns

P = ParamSpec("P")
R = TypeVar("R")
# For each input, its dimensions: a size, or the least and greatest sizes.
GivenShapes: TypeAlias = Mapping[str, Sequence[int | tuple[int, int]]]

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _explaining_memory_errors(method: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(method)
    def explained(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return method(*arguments, **keywords)
        except MemoryError as error:
            raise Error(f"out of host memory: {error}".removesuffix(": ")) from None

    return explained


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
        memory_limit: The most bytes of device memory that it holds, tuning included.
    """

    __module__ = "onnx2cudnn"

    @nvtx.ranged("open")
    @_explaining_memory_errors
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
        memory_limit: int | None = None,
    ) -> None:
        if memory_limit is not None:
            memory_limit = check_count("memory_limit", memory_limit, "bytes")
        self._memory_limit = memory_limit
        self._origin, self._asked_device = compiled_model.Origin(model), device
        model, stored = self._origin.open()
        given: dict[str, Any] = {
            "precision": precision,
            "tune": tune,
            "prefer": prefer,
            "keep_fp32": keep_fp32,
        }
        self._options = options = dataclasses.replace(
            stored.options, **{name: value for name, value in given.items() if value is not None}
        )
        with started_early(device):
            self._model = load_model(model)
        options = resolve_kept_nodes(options, self._model.main)
        self._device, why_cpu = open_device(device, options, Budget(memory_limit))
        self._engine = Engine(self._model, options, self._device, stored.choices, progress)
        self._context, self._exchange = Context(self._engine), exchange_for(self._device)
        self._dispatcher = Dispatcher(self._context, self._exchange)
        self._turns = Turns()
        self._state: Literal["open", "closed", "forked"] = "open"
        self._watches_for_nan = narrow_dtype(options) is not None
        self._finite_outputs = overflow.finite_outputs(self._model, options.precision)
        _sessions.add(self)

        stored_shapes: list[GivenShapes] = [*stored.shapes, *stored.ranges]
        self._prepared = [*map(self._resolve_stored, stored_shapes)]
        self._default_shapes: Ranges = next(iter(self._prepared), {})
        if notes := [*filter(None, (why_cpu, self._why_rebuilt(stored)))]:
            warnings.warn("\n  ".join(notes), RuntimeWarning, stacklevel=3)
        if selector := self._engine.selector:
            for ranges in self._prepared:
                self.prepare(ranges)
            if stored.choices and not notes and (count := selector.saved.newly_made):
                note = f"{count} of the compiled model's plans no longer held, and got tuned again"
                warnings.warn(f"{note}; save it to keep them", RuntimeWarning, stacklevel=3)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What must be fed. An input that has an initializer may be fed too."""
        return self._model.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._model.outputs

    @property
    def device(self) -> str:
        """Where it runs: "cpu", or "cuda:N"."""
        return self._device.name

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Mapping[str, Any] | None = None,
        stream: Any = None,
        only: Collection[str] | None = None,
    ) -> dict[str, Any]:
        """Runs the model, and gives its outputs in order. They belong to the caller.

        Outputs are NumPy arrays, unless an input is on the GPU or `stream` is given: then they are
        `DeviceArray`s.

        Args:
            inputs: Arrays, or tensors on the GPU, by name.
            outputs: Buffers for some of the outputs, by name. They are filled and returned.
            stream: A CUDA stream. The run follows the work queued on it and precedes what is queued
                later, and `run` does not wait for it. An index out of range is then raised by
                `synchronize`, `close` or a later run.
            only: The names of the outputs to compute and give.
        """
        return self._run(inputs, outputs, stream, only)

    @nvtx.ranged("run")
    @_explaining_memory_errors
    def _run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        stream: Any = None,
        only: Collection[str] | None = None,
        on_device: bool | None = None,
    ) -> dict[str, Any]:
        exchange, context, dispatch = self._exchange, self._context, self._dispatcher.run
        with self._turns.gate:
            pass
        with self._turns.lock:
            self._check_usable()
            with self._device:
                try:
                    if stream is None:
                        results = context.with_room(dispatch, inputs, outputs, on_device, only)
                        exchange.finish()
                    else:
                        handle = exchange.follow(stream)
                        results = context.with_room(dispatch, inputs, outputs, True, only)
                        exchange.hand_off(handle, results.values())
                    if self._watches_for_nan:
                        self._warn_of_nan(inputs, results)
                except BaseException:
                    exchange.abandon()
                    raise
        return results

    def state(self, capacity: int | None = None, carry: Mapping[str, str] | None = None) -> State:
        """Keeps some outputs on the device, and feeds each to an input of the next run.

        Args:
            capacity: The most that a carried tensor may grow to, such as a cache's tokens.
            carry: Input names by output names. The default pairs `present.*` with
                `past_key_values.*`, and `present_*` with `past_*`.
        """
        check_capacity(capacity)
        with self._in_use():
            spec = checked_spec(self._model, self._engine.state_specs, carry)
            return State(self, StateRunner(self._context, spec, capacity))

    @nvtx.ranged("run")
    @_explaining_memory_errors
    def _run_state(self, runner: StateRunner, inputs: Mapping[str, Any]) -> StateResult:
        # `_in_use` is spelled out, as in `_run`, since a generator adds to the time of each token.
        with self._turns.gate:
            pass
        with self._turns.lock:
            self._check_usable()
            with self._device:
                try:
                    advance = self._context.with_room(self._dispatcher.run_state, runner, inputs)
                    self._exchange.finish()
                    if self._watches_for_nan:
                        self._warn_of_nan(inputs, advance.outputs)
                except BaseException:
                    self._exchange.abandon()
                    raise
        return advance

    @_explaining_memory_errors
    def _copy_state(self, runner: StateRunner) -> StateRunner:
        with self._in_use():
            return self._context.with_room(runner.copy)

    def _close_state(self, runner: StateRunner) -> None:
        with self._turns.lock:
            if self._state == "open":
                with self._device:
                    runner.close()

    def synchronize(self) -> None:
        """Waits for the runs that were given a stream, and raises any error that they met."""
        with self._in_use():
            self._exchange.finish()

    @_explaining_memory_errors
    def prepare(self, shapes: GivenShapes | None = None) -> None:
        """Builds and tunes for these input shapes now, so that no later run has to.

        A dimension is a size, or a pair of its least and greatest sizes. If the model cannot take
        a range symbolically, a warning says which node is the cause. Other threads' runs go on.
        """
        ranges, pins = self._resolve_to_prepare(shapes or self._default_shapes), {}
        with self._turns.long_work, self._in_use(), self._turns.shared(self._exchange.abandon):
            if varies(ranges) and (decoder := self._decoder):
                cover_generations(self._context, decoder, ranges, self._made_up)
            elif varies(ranges):
                pins = cover(self._context, ranges, self._made_up)
            else:
                dry_run(self._context, self._made_up(greatest(ranges)), Purpose.PREPARE)
            if ranges not in self._prepared:
                self._prepared.append(ranges)
        for (name, axis), (cause, reason, _) in pins.items():
            warnings.warn(
                f"axis {axis} of input {name!r} is pinned by {cause}: {reason}\n"
                "  what needs that size as a number is compiled for each one when it comes",
                RuntimeWarning,
                stacklevel=3,
            )

    @_explaining_memory_errors
    def report(self, shapes: GivenShapes | None = None, *, profile: bool = False) -> Report:
        """What runs for these input shapes, and why. An open first dimension defaults to 1.

        Given ranges, it shows the bucket of their greatest sizes. With `profile`, each partition is
        timed on the GPU at exact sizes, and set against the card's roofline.
        """
        ranges = self._resolve(shapes)
        if profile and not isinstance(self._device, CudaDevice):
            raise DeviceError("profiling needs a GPU, and this session is on the CPU")
        with self._in_use():
            if profile:
                sample = self._made_up(greatest(ranges)).sample()
                run_path, measured = profile_run(self._context, sample)
            else:
                run_path, measured = self._inspect(ranges), {}
        subject = Subject.of(self._engine, self._origin.file_name, ranges, self._memory_limit)
        return Report(subject, run_path, measured)

    @_explaining_memory_errors
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a compiled model: one file that a session opens with no tuning.

        It is for the shapes that have been given to `prepare`, or else for the model's own.
        `path` may not be the ONNX file that the session was opened from, or its external data.
        """
        self._origin.check_output(Path(path), recompiles=True)
        if not self._prepared:
            self.prepare()
        model, source, _ = self._origin.read()
        with self._in_use():
            selector = self._engine.selector
            choices = selector.saved.bundle() if selector else {}
            shapes = [greatest(each) for each in self._prepared if not varies(each)]
            ranges = [*filter(varies, self._prepared)]
            settings = compiled_model.Settings(self._options, shapes, self._target, choices, ranges)
        with output_file(Path(path)) as file:
            compiled_model.pack(file, model, source, settings)

    def close(self) -> None:
        """Frees the session's memory and plans. Outputs stay valid."""
        with self._turns.long_work, self._turns.lock:
            if self._state != "open":
                return
            self._state = "closed"
            with self._device:
                try:
                    self._exchange.finish()
                finally:
                    self._dispatcher.clear()
                    self._context.close()
                    self._engine.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._state == "closed":
            self._check_usable()
        compiled_model.pack(content := io.BytesIO(), *self._origin.read())
        options = compiled_model.given_options(self._options)
        if self._memory_limit:
            options["memory_limit"] = self._memory_limit
        return functools.partial(Session, device=self._asked_device, **options), (
            content.getvalue(),
        )

    def _check_usable(self) -> None:
        if self._state == "closed":
            raise Error("the session is closed; open a new one")
        if self._state == "forked":
            raise DeviceError("a GPU session does not survive a fork; use the 'spawn' start method")

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._turns.gate:
            pass
        with self._turns.lock:
            self._check_usable()
            with self._device:
                try:
                    yield
                except BaseException:
                    self._exchange.abandon()
                    raise

    @property
    def _target(self) -> str:
        tuning_device = self._device.tuning_device
        return tuning_device.identity if tuning_device else "the CPU"

    def _warn_of_nan(self, inputs: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        output = overflow.spoilt_output(self._exchange, results, self._finite_outputs)
        if output is None:
            return
        feeds = self._dispatcher.accept(inputs, complete=False)
        finite = overflow.are_finite(self._device, feeds.values())
        self._exchange.finish()
        if finite:
            self._watches_for_nan = False
            message = overflow.warning(output, self._options.precision)
            warnings.warn(message, RuntimeWarning, stacklevel=5)

    def _why_rebuilt(self, stored: compiled_model.Settings) -> str | None:
        if stored.target not in (None, self._target):
            return f"the model was compiled for {stored.target}, and is rebuilt for {self._target}"
        if stored.choices and stored.options != self._options:
            return "the model was compiled with other options, and is rebuilt"
        return None

    def _resolve(self, shapes: GivenShapes | None) -> Ranges:
        return resolve_ranges(self._model, shapes or self._default_shapes)

    @property
    def _decoder(self) -> StateSpec | None:
        usual = self._engine.state_specs.usual
        return usual if usual and usual.growing else None

    def _resolve_to_prepare(self, shapes: GivenShapes) -> Ranges:
        """The ranges for a decoder's state need not name its caches."""
        decoder = self._decoder
        if decoder and isinstance(shapes, Mapping) and decoder.growing.keys().isdisjoint(shapes):
            named = [
                x for x in self._model.inputs if x.name not in decoder.axes or x.name in shapes
            ]
            without_caches = dataclasses.replace(self._model, inputs=tuple(named))
            if varies(ranges := resolve_ranges(without_caches, shapes)):
                return ranges
        return resolve_ranges(self._model, shapes)

    def _resolve_stored(self, shapes: GivenShapes) -> Ranges:
        try:
            return self._resolve_to_prepare(shapes)
        except InputError as error:
            raise ModelError(f"the compiled model is damaged: {error}") from None

    def _inspect(self, ranges: Ranges) -> RunPath:
        purpose = Purpose.PREPARE_RANGE if varies(ranges) else Purpose.INSPECT
        shapes = greatest(ranges)
        if varies(ranges) and (decoder := self._decoder):
            shapes = longest_step(decoder, shapes)
        return dry_run(self._context, self._made_up(shapes), purpose)

    def _made_up(self, resolved: Mapping[str, Shape]) -> DummyInputs:
        types: dict[str, Signature] = {}
        for name, shape in resolved.items():
            info = self._dispatcher.accepted[name]
            tensor = TensorType(FLOAT32 if info.dtype is None else info.dtype, shape)
            types[name] = (tensor,) if info.kind == "sequence" else tensor
        return DummyInputs(types, functools.partial(sample_inputs, self._model, resolved))


def _after_fork() -> None:
    for session in _sessions:
        session._turns = Turns()  # the thread that held it is not in the child
        if session._state == "open" and session.device != "cpu":
            session._state = "forked"


os.register_at_fork(after_in_child=_after_fork)
