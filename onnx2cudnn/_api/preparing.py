"""Builds a model's programs from the shapes of its inputs alone, for `prepare` and `report`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from onnx2cudnn._api.inputs import resolve_ranges, sample_inputs
from onnx2cudnn._compile.generalise import DimRef
from onnx2cudnn._importer.model import Model
from onnx2cudnn._importer.tracing.segment import Signature
from onnx2cudnn._ir.dims import Pin
from onnx2cudnn._ir.types import FLOAT32, TensorType
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.decode.dummies import longest_step
from onnx2cudnn._runtime.dry_run import DummyInputs, RunPath, WarmUp
from onnx2cudnn._runtime.programs.engine import Engine
from onnx2cudnn._runtime.programs.policy import Purpose
from onnx2cudnn._runtime.ranges import Ranges, Shapes, greatest, varies
from onnx2cudnn._runtime.warm_up import warm_up

# For each input, its dimensions: a size, or the least and greatest sizes.
GivenShapes: TypeAlias = Mapping[str, Sequence[int | tuple[int, int]]]


def ranges_to_prepare(engine: Engine, shapes: GivenShapes) -> Ranges:
    """Checks and completes `shapes`. Ranges for a decoder's state need not name its KV caches."""
    model, decoder = engine.model, engine.decoder
    if decoder and isinstance(shapes, Mapping) and decoder.growing.keys().isdisjoint(shapes):
        named = [x for x in model.inputs if x.name not in decoder.axes or x.name in shapes]
        without_caches = dataclasses.replace(model, inputs=tuple(named))
        if varies(ranges := resolve_ranges(without_caches, shapes)):
            return ranges
    return resolve_ranges(model, shapes)


def prepare(context: Context, ranges: Ranges) -> Mapping[DimRef, Pin]:
    """Builds and tunes the programs for `ranges`, and gives what pinned any size that varies."""
    dummies_at = functools.partial(dummy_inputs, context.engine.model)
    if varies(ranges):
        return warm_up(context, ranges, dummies_at)
    WarmUp(context, Purpose.PREPARE).dry_run(dummies_at(greatest(ranges)))
    return {}


def inspect(context: Context, ranges: Ranges) -> RunPath:
    """The programs of a run at the greatest sizes in `ranges`."""
    purpose = Purpose.PREPARE_RANGE if varies(ranges) else Purpose.INSPECT
    shapes = greatest(ranges)
    if varies(ranges) and (decoder := context.engine.decoder):
        shapes = longest_step(decoder, shapes)
    return WarmUp(context, purpose).dry_run(dummy_inputs(context.engine.model, shapes))


def dummy_inputs(model: Model, shapes: Shapes) -> DummyInputs:
    infos = {info.name: info for info in (*model.inputs, *model.defaulted)}
    types: dict[str, Signature] = {}
    for name, shape in shapes.items():
        info = infos[name]
        tensor = TensorType(FLOAT32 if info.dtype is None else info.dtype, shape)
        types[name] = (tensor,) if info.kind == "sequence" else tensor
    return DummyInputs(types, functools.partial(sample_inputs, model, shapes))
