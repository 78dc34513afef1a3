"""Finds the programs that serve a request, and makes their report."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from onnx2cudnn._api.preparing import dummy_inputs
from onnx2cudnn._importer.model import Block
from onnx2cudnn._importer.state.spec import StateSpec
from onnx2cudnn._report.report import Report
from onnx2cudnn._report.subject import Subject
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.decode.dummies import dummy_steps, longest_step
from onnx2cudnn._runtime.decode.state import StateRunner
from onnx2cudnn._runtime.devices.cuda import CudaDevice
from onnx2cudnn._runtime.dry_run import DummyInputs, TrackingExecutor, WarmUp
from onnx2cudnn._runtime.executor import entry_of
from onnx2cudnn._runtime.profile import measure
from onnx2cudnn._runtime.programs.policy import Purpose
from onnx2cudnn._runtime.ranges import Ranges, greatest, varies
from onnx2cudnn._util.errors import DeviceError


class Reporter(NamedTuple):
    """Its caller holds the session's lock. A step is rehearsed on KV caches of its own."""

    context: Context
    file_name: str | None
    memory_limit: int | None

    def on_shapes(self, ranges: Ranges, profile: bool) -> Report:
        """At their greatest. If they leave out a decoder's caches, on its longest decode step."""
        context, decoder = self.context, self.context.engine.decoder
        dummies_at = partial(dummy_inputs, context.engine.model)
        if decoder and decoder.growing.keys().isdisjoint(ranges):
            with (
                closing(StateRunner(context, decoder, None)) as runner,
                context.engine.only_looking(),
            ):
                purpose = Purpose.PREPARE_RANGE
                executor = TrackingExecutor(context, purpose, store=runner.store)
                _, step = next(dummy_steps(runner, executor, ranges, dummies_at, only_decode=True))
            return self.on_step(decoder, step, profile, purpose)
        shapes = greatest(ranges)
        shapes = longest_step(decoder, shapes) if decoder and varies(ranges) else shapes
        executor = WarmUp(context, Purpose.PREPARE_RANGE if varies(ranges) else Purpose.INSPECT)
        return self._report(executor, dummies_at(shapes), ranges, profile)

    def on_inputs(self, feeds: dict[str, Any], profile: bool) -> Report:
        inputs = _as_dummies(self.context.engine.model.main, feeds)._replace(are_real=True)
        return self._report(WarmUp(self.context, Purpose.INSPECT), inputs, _shapes(feeds), profile)

    def on_step(
        self,
        spec: StateSpec,
        feeds: dict[str, Any],
        profile: bool,
        purpose: Purpose = Purpose.INSPECT,
    ) -> Report:
        with closing(StateRunner(self.context, spec, None)) as runner:
            executor = WarmUp(self.context, purpose, block=spec.block, store=runner.store)
            inputs = _as_dummies(spec.block, feeds)
            return self._report(executor, inputs, _shapes(feeds), profile, is_step=True)

    def _report(
        self,
        executor: WarmUp,
        inputs: DummyInputs,
        ranges: Ranges,
        profile: bool,
        is_step: bool = False,
    ) -> Report:
        if profile and not isinstance(self.context.device, CudaDevice):
            raise DeviceError("profiling needs a GPU, and this session is on the CPU")
        with self.context.engine.only_looking():
            run_path = executor.dry_run(inputs, always_runs=profile)
        about = self.file_name, ranges, self.memory_limit, inputs.are_real, is_step
        subject = Subject.of(self.context.engine, *about)
        return Report(subject, run_path, measure(executor) if profile else None)


def _as_dummies(block: Block, feeds: dict[str, Any]) -> DummyInputs:
    return DummyInputs(dict(entry_of(block, feeds).live), feeds.copy)


def _shapes(feeds: Mapping[str, Any]) -> Ranges:
    tensors = {name: x[0] if isinstance(x, list) and x else x for name, x in feeds.items()}
    shapes = {name: x.shape for name, x in tensors.items() if hasattr(x, "shape")}
    return {name: tuple((size, size) for size in shape) for name, shape in shapes.items()}
