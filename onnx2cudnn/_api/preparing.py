"""Builds a model's programs from the shapes of its inputs alone, for `prepare` and `report`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping

from onnx2cudnn._api.inputs import sample_inputs
from onnx2cudnn._api.shapes import GivenDims, GivenShapes, checked_dims, resolve_ranges
from onnx2cudnn._importer.model import Model
from onnx2cudnn._importer.state.spec import Lengths
from onnx2cudnn._ir.dims import Pin
from onnx2cudnn._ir.segment import Signature
from onnx2cudnn._ir.types import FLOAT32, TensorType
from onnx2cudnn._program.domain import DimRef
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.decode.dummies import longest_step
from onnx2cudnn._runtime.dry_run import DummyInputs, RunPath, WarmUp
from onnx2cudnn._runtime.programs.engine import Engine
from onnx2cudnn._runtime.programs.policy import Purpose
from onnx2cudnn._runtime.ranges import Ranges, Shapes, greatest, varies
from onnx2cudnn._runtime.warm_up import warm_up


def ranges_to_prepare(
    engine: Engine,
    shapes: GivenShapes,
    dims: GivenDims,
    notify: Callable[[str], None] | None = None,
) -> Ranges:
    """Checks and completes them. Ranges for a decoder's state need not name its KV caches."""
    ranges = _step_ranges(engine, shapes, dims, notify)
    return ranges if ranges and varies(ranges) else plain_ranges(engine, shapes, dims, notify)


def ranges_to_report(
    engine: Engine,
    shapes: GivenShapes,
    dims: GivenDims,
    notify: Callable[[str], None] | None = None,
) -> Ranges:
    """A decoder's with no KV caches are those of a step, also where no size varies."""
    return _step_ranges(engine, shapes, dims, notify) or plain_ranges(engine, shapes, dims, notify)


def _step_ranges(
    engine: Engine,
    shapes: GivenShapes,
    dims: GivenDims,
    notify: Callable[[str], None] | None = None,
) -> Ranges | None:
    """Those of the inputs that a state is fed. None unless a decoder's KV caches go unnamed."""
    model, decoder = engine.model, engine.decoder
    if not (decoder and isinstance(shapes, Mapping) and decoder.growing.keys().isdisjoint(shapes)):
        return None
    if any(_name_of(model, place) in checked_dims(model, dims) for place in decoder.lengths.past):
        return None
    fed = tuple(x for x in model.inputs if x.name not in decoder.axes or x.name in shapes)
    return resolve_ranges(dataclasses.replace(model, inputs=fed), shapes, dims, notify)


def plain_ranges(
    engine: Engine,
    shapes: GivenShapes,
    dims: GivenDims,
    notify: Callable[[str], None] | None = None,
) -> Ranges:
    """Those of all inputs. Of a decoder's past, new and total tokens, any two will do."""
    model, known = engine.model, checked_dims(engine.model, dims)
    pasts, new, totals = engine.decoder.lengths if engine.decoder else Lengths()
    if pasts and new and totals and (count := known.get(_name_of(model, new))):
        past, total = (_name_of(model, places[0]) for places in (pasts, totals))
        if total and past in known:
            known.setdefault(total, (known[past][0] + count[0], known[past][1] + count[1]))
        elif past and total in known:
            known[past] = max(known[total][0] - count[1], 0), max(known[total][1] - count[0], 0)
    return resolve_ranges(model, shapes, known, notify)


def _name_of(model: Model, place: tuple[str, int]) -> str:
    shape = next(x.shape for x in (*model.inputs, *model.defaulted) if x.name == place[0]) or ()
    return size if place[1] < len(shape) and isinstance(size := shape[place[1]], str) else ""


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
