"""The public way to run a model."""

from __future__ import annotations

import dataclasses
import functools
import io
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from onnx2cudnn._api.archive import Archive, Settings, given_options, is_compiled, read_archive
from onnx2cudnn._api.dispatch import Dispatcher
from onnx2cudnn._api.inputs import check_count, with_maps
from onnx2cudnn._api.loading import Loader
from onnx2cudnn._api.lock import SessionLock, out_of_host_memory
from onnx2cudnn._device import nvtx
from onnx2cudnn._device.budget import Budget
from onnx2cudnn._ir.dims import Pin
from onnx2cudnn._ir.interface import Interface, TensorInfo
from onnx2cudnn._ir.options import Padding, Precision, Prefer, Tune
from onnx2cudnn._program.domain import DimRef
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.devices.opening import gpu_kind, open_device, started_early
from onnx2cudnn._runtime.exchange import exchange_for
from onnx2cudnn._runtime.ranges import Ranges, greatest, varies
from onnx2cudnn._runtime.stored.codec import NotStorable
from onnx2cudnn._runtime.stored.programs import StoredPrograms
from onnx2cudnn._util.atomic import output_file
from onnx2cudnn._util.errors import InputError, ModelError
from onnx2cudnn._util.late_import import importing

# A compiled model's programs run with no compiler, so each method imports what it needs of that.
if TYPE_CHECKING:
    from onnx2cudnn._api.compiled_model import Origin
    from onnx2cudnn._api.reporting import Reporter
    from onnx2cudnn._api.shapes import GivenDims, GivenShapes
    from onnx2cudnn._api.state import State
    from onnx2cudnn._importer.model import Model
    from onnx2cudnn._importer.reading.files import ModelSource
    from onnx2cudnn._plan.selection import Progress
    from onnx2cudnn._report.report import Report
    from onnx2cudnn._runtime.programs.engine import Engine

P = ParamSpec("P")
R = TypeVar("R")


def _explaining_memory_errors(method: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(method)
    def explained(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return method(*arguments, **keywords)
        except MemoryError as error:
            raise out_of_host_memory(error) from None

    return explained


class Session:
    """A model, ready to run. Several threads may share it; their runs take turns.

    An option that is not given comes from the compiled model, or else has its default. A session
    pickles as its model, weights included, and its options.

    Args:
        model: A path, the bytes of a model, or an `onnx.ModelProto`. It may be a compiled model.
        device: "cuda" or "cuda:N"; "cpu" for the NumPy executor; or "auto" for the GPU if there
            is one, and otherwise the CPU with a warning. "cpu:a100" plans as for that card.
        precision: How float32 models compute: "fp32", "tf32" (default), "fp16" or "bf16".
        tune: "off" follows heuristics, with the same bits on every run. "quick" (default) and
            "full" time the candidates.
        prefer: "fastest" (default), or "cudnn" to run on cuDNN all that it accepts.
        keep_fp32: The names of ONNX nodes that stay in float32 under "fp16" and "bf16".
        padding: With "skip", the tokens that attention's mask hides are zeros in the outputs, and
            need not be computed. With "exact" (default), they are left out if no output can tell.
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
        padding: Padding | None = None,
        progress: Progress | None = None,
        memory_limit: int | None = None,
    ) -> None:
        if memory_limit is not None:
            memory_limit = check_count("memory_limit", memory_limit, "bytes")
        self._memory_limit, self._asked_device = memory_limit, device
        given: dict[str, Any] = {
            "precision": precision,
            "tune": tune,
            "prefer": prefer,
            "keep_fp32": keep_fp32,
            "padding": padding,
        }
        with started_early(device):
            compiled = read_archive(model) if is_compiled(model) else None
            saved = compiled.settings if compiled else Settings()
            self._options = options = dataclasses.replace(
                saved.options, **{name: value for name, value in given.items() if value is not None}
            )
            self._loader, stored = Loader(model, compiled, options), None
            if (
                compiled
                and options == saved.options
                and compiled.has_programs_for(gpu_kind(device))
            ):
                stored = StoredPrograms(compiled.members)
                self._loader.defer()
            else:
                _ = self._loader.loaded
        self._device, why_cpu = open_device(device, options, Budget(memory_limit), not stored)
        start_engine = functools.partial(self._loader.start_engine, self._device, progress, stored)
        self._context = Context(self._device, start_engine)
        self._exchange = exchange_for(self._device)
        self._dispatcher = Dispatcher(self._context, self._exchange, options, stored)
        self._lock = SessionLock(self._device, self._exchange.abandon)

        self._prepared: list[Ranges] = saved.prepared
        self._default_shapes: Ranges = next(iter(self._prepared), {})
        self._only_stored: list[Ranges] = []  # those that the engine has not built itself
        if compiled and stored:
            self._lock.call(self._context.adopt, stored, compiled.members)
            self._only_stored += self._prepared
            return
        self._prepared = [*map(self._resolve_saved, self._prepared)]
        if notes := [*filter(None, (why_cpu, self._why_rebuilt(compiled) if compiled else None))]:
            warnings.warn("\n  ".join(notes), RuntimeWarning, stacklevel=3)
        if selector := self._engine.selector:
            for ranges in self._prepared:
                self.prepare(ranges)
            if saved.choices and not notes and (count := selector.saved.newly_made):
                note = f"{count} of the compiled model's plans no longer held, and got tuned again"
                warnings.warn(f"{note}; save it to keep them", RuntimeWarning, stacklevel=3)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What must be fed. An input that has an initializer may be fed too."""
        return self._interface.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._interface.outputs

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
        results = self._lock.call(self._dispatcher.run, inputs, outputs, stream, only)
        return with_maps(self._interface, results)

    def state(self, capacity: int | None = None, carry: Mapping[str, str] | None = None) -> State:
        """Keeps some outputs on the device, and feeds each to an input of the next run.

        Args:
            capacity: The most that a carried tensor may grow to, such as a KV cache's tokens.
            carry: Input names by output names. The default pairs `present.*` with
                `past_key_values.*`, and `present_*` with `past_*`.
        """
        with importing:
            from onnx2cudnn._api.state import State, check_capacity, checked_spec
            from onnx2cudnn._api.state_dispatch import StateDispatcher
            from onnx2cudnn._runtime.decode.state import StateRunner
        check_capacity(capacity)

        def opened() -> StateRunner:
            spec = checked_spec(self._model, self._engine.state_specs, carry)
            return StateRunner(self._context, spec, capacity)

        return State(
            self._lock, StateDispatcher(self._dispatcher), self._reporter, self._lock.call(opened)
        )

    def synchronize(self) -> None:
        """Waits for the runs that were given a stream, and raises any error that they met."""
        self._lock.call(self._exchange.finish)

    @_explaining_memory_errors
    def prepare(self, shapes: GivenShapes | None = None, *, dims: GivenDims | None = None) -> None:
        """Builds and tunes for these input shapes now, so that no later run has to.

        A dimension is a size, or a pair of its least and greatest sizes. `dims` gives them by the
        names that the model has for them. If the model cannot take a range symbolically, a warning
        says which node is the cause. Other threads' runs go on.
        """
        with importing:
            from onnx2cudnn._api.preparing import ranges_to_prepare
        ranges = ranges_to_prepare(self._engine, *self._or_default(shapes, dims))
        if ranges in self._only_stored:
            return self._lock.check_usable()
        for (name, axis), (cause, reason, _) in self._build(ranges).items():
            warnings.warn(
                f"axis {axis} of input {name!r} is pinned by {cause}: {reason}\n"
                "  what needs that size as a number is compiled for each one when it comes",
                RuntimeWarning,
                stacklevel=3,
            )

    @_explaining_memory_errors
    def report(
        self,
        shapes: GivenShapes | None = None,
        *,
        dims: GivenDims | None = None,
        inputs: Mapping[str, Any] | None = None,
        profile: bool = False,
    ) -> Report:
        """What serves a request, and why.

        Args:
            shapes: As for `prepare`. An open first dimension defaults to 1. Ranges show the bucket
                of their greatest sizes, and a decoder's with no KV caches show a state's step.
            dims: As for `prepare`.
            inputs: A real request, in place of shapes, for where shapes or branches depend on data.
            profile: Times each partition on the GPU, and sets that against the card's roofline.
        """
        with importing:
            from onnx2cudnn._api.preparing import ranges_to_report
        reporter = self._reporter()
        if inputs is None:
            ranges = ranges_to_report(self._engine, *self._or_default(shapes, dims))
            return self._lock.call(reporter.on_shapes, ranges, profile)
        if shapes or dims:
            raise InputError("inputs have shapes of their own; give them, or shapes and dims")
        if not isinstance(inputs, Mapping):
            raise InputError("inputs must map names to arrays")
        return self._lock.call(lambda: reporter.on_inputs(self._dispatcher.accept(inputs), profile))

    @_explaining_memory_errors
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a compiled model: one file that a session opens with no tuning or compiling.

        It is for the shapes that have been given to `prepare`, or else for the model's own.
        `path` may not be the ONNX file that the session was opened from, or its external data.
        """
        self._save(Path(path))

    def close(self) -> None:
        """Frees the session's memory and plans. Outputs stay valid."""
        self._lock.close(self._release)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._lock.status == "closed":
            self._lock.check_usable()
        with importing:
            from onnx2cudnn._api.compiled_model import pack
        pack(content := io.BytesIO(), *self._origin.read())
        options = given_options(self._options)
        if self._memory_limit:
            options["memory_limit"] = self._memory_limit
        return functools.partial(Session, device=self._asked_device, **options), (
            content.getvalue(),
        )

    def _release(self) -> None:
        try:
            self._exchange.finish()
        finally:
            self._dispatcher.forget_replays()
            self._context.close()

    @property
    def _engine(self) -> Engine:
        if not self._context.started:
            self._lock.check_usable()
        return self._context.engine

    @property
    def _interface(self) -> Interface:
        return self._dispatcher.interface

    @property
    def _model(self) -> Model:
        return self._engine.model

    @property
    def _origin(self) -> Origin:
        _ = self._engine
        return self._loader.origin

    def _build(self, ranges: Ranges) -> Mapping[DimRef, Pin]:
        with importing:
            from onnx2cudnn._api.preparing import prepare

        def prepared() -> Mapping[DimRef, Pin]:
            pins = prepare(self._context, ranges)
            self._dispatcher.forget_replays()  # a shape may now have a better program
            if ranges not in self._prepared:
                self._prepared.append(ranges)
            return pins

        return self._lock.call_between_runs(prepared)

    def _build_stored(self) -> None:
        """Stored programs have no IR, which a report and a new file need. Nothing is tuned."""
        for ranges in self._only_stored:
            self._build(ranges)
        self._only_stored, self._engine.stored = [], None

    def _reporter(self) -> Reporter:
        with importing:
            from onnx2cudnn._api.reporting import Reporter
        self._build_stored()
        return Reporter(self._context, self._origin.file_name, self._memory_limit)

    def _save(self, path: Path) -> str | None:
        """Gives the reason, if the file holds no programs."""
        with importing:
            from onnx2cudnn._api.compiled_model import pack
            from onnx2cudnn._runtime.programs.storing import ProgramWriter
        self._origin.check_output(path, recompiles=True)
        self._build_stored()
        if not self._prepared:
            self.prepare()
        model, source, _ = self._origin.read()
        settings = self._lock.call(self._settings)
        try:
            programs, why_none = self._lock.call(ProgramWriter, self._engine), None
        except NotStorable as error:
            programs, why_none = None, str(error)
        with output_file(path) as file:
            pack(file, model, source, settings, programs)
        return why_none

    def _settings(self) -> Settings:
        selector = self._engine.selector
        choices = selector.saved.bundle() if selector else {}
        shapes = [greatest(each) for each in self._prepared if not varies(each)]
        ranges = [*filter(varies, self._prepared)]
        return Settings(self._options, shapes, self._target, choices, ranges)

    @property
    def _target(self) -> str:
        tuning_device = self._device.tuning_device
        return tuning_device.identity if tuning_device else "the CPU"

    def _why_rebuilt(self, compiled: Archive) -> str | None:
        stored = compiled.settings
        if stored.target not in (None, self._target):
            return f"the model was compiled for {stored.target}, and is rebuilt for {self._target}"
        if stored.choices and stored.options != self._options:
            return "the model was compiled with other options, and is rebuilt"
        return (
            "the model was compiled by another release, and is rebuilt"
            if compiled.programs
            else None
        )

    def _or_default(
        self, shapes: GivenShapes | None, dims: GivenDims | None
    ) -> tuple[GivenShapes, GivenDims]:
        return shapes or ({} if dims else self._default_shapes), dims or {}

    def _resolve_saved(self, shapes: GivenShapes) -> Ranges:
        with importing:
            from onnx2cudnn._api.preparing import ranges_to_prepare
        try:
            return ranges_to_prepare(self._engine, shapes, {})
        except InputError as error:
            raise ModelError(f"the compiled model is damaged: {error}") from None
