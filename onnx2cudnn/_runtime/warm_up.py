"""Warms up each bucket of ranges of shapes, so that no request has to compile or build a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from onnx2cudnn._importer.model import Block
from onnx2cudnn._importer.state.spec import StateSpec
from onnx2cudnn._ir.dims import Pin
from onnx2cudnn._program.domain import DimRef
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.decode.dummies import dummy_steps
from onnx2cudnn._runtime.decode.state import StateRunner
from onnx2cudnn._runtime.dry_run import DummyInputs, TrackingExecutor, WarmUp
from onnx2cudnn._runtime.executable import MOST_EAGER_RUNS
from onnx2cudnn._runtime.executor import entry_of
from onnx2cudnn._runtime.kv_cache.store import KVCacheStore
from onnx2cudnn._runtime.programs.policy import Purpose
from onnx2cudnn._runtime.ranges import Ranges, Shapes, bucket_corners, greatest
from onnx2cudnn._util.errors import Error, InputError, ModelError

_UNSUITED = ModelError, InputError  # not every size in a range need suit the model


class _Corner(NamedTuple):
    """Inputs at one end of a bucket. Both ends count, as a guard may split it between templates."""

    inputs: DummyInputs
    allowed_errors: tuple[type[Error], ...] = ()


def warm_up(
    context: Context, ranges: Ranges, dummies_at: Callable[[Shapes], DummyInputs]
) -> Mapping[DimRef, Pin]:
    """Gives the pins, which say why a size that varies is compiled for each value as it comes."""
    engine, main = context.engine, context.engine.model.main
    if engine.decoder:
        _warm_up_decoder(context, engine.decoder, ranges, dummies_at)
        return {}
    largest = dummies_at(greatest(ranges)).entry(main)
    _, template, _, pinned = engine.templates.match(largest, ())
    pins = {x: pin for x, pin in pinned.items() if len(set(ranges[str(x.owner)][x.place])) > 1}
    if engine.templates.isolate(largest, pins):
        template = engine.templates.match(largest, ()).template
    corners = []
    for top, bottom in bucket_corners(template, ranges) if template else [(greatest(ranges),) * 2]:
        corners.append(_Corner(dummies_at(top)))
        if bottom != top:
            corners.append(_Corner(dummies_at(bottom), _UNSUITED))
    _warm_up(context, main, corners)
    return pins


def _warm_up_decoder(
    context: Context, spec: StateSpec, ranges: Ranges, dummies_at: Callable[[Shapes], DummyInputs]
) -> None:
    """Warms up what a state needs. If `ranges` names the KV caches, also what plain runs need."""

    def corners(block: Block, steps: Sequence[dict[str, Any]]) -> list[_Corner]:
        dummies = (DummyInputs(dict(entry_of(block, x).live), x.copy) for x in steps)
        return [_Corner(each, _UNSUITED) for each in dummies]

    main = context.engine.model.main
    with closing(StateRunner(context, spec, None)) as runner:
        executor = TrackingExecutor(context, Purpose.PREPARE_RANGE, store=runner.store)
        steps = list(dummy_steps(runner, executor, ranges, dummies_at))
        if not spec.growing.keys().isdisjoint(ranges):
            _warm_up(context, main, corners(main, [plain for plain, _ in steps]))
        _warm_up(context, spec.block, corners(spec.block, [x for _, x in steps]), runner.store)


def _warm_up(
    context: Context, block: Block, corners: Sequence[_Corner], store: KVCacheStore | None = None
) -> None:
    """The largest corner comes first, so that the arena is allocated once."""
    engine, entries = context.engine, []
    for corner in corners:
        with suppress(*corner.allowed_errors):
            engine.templates.match(entry := corner.inputs.entry(block), ())
            entries.append(entry)
    context.with_room(engine.build_ahead, entries)
    # Twice, since a later segment has symbols only for the sizes that it has seen vary.
    for index, corner in enumerate([*corners, *corners]):
        executor = WarmUp(context, Purpose.PREPARE_RANGE, block=block, store=store)
        with suppress(*corner.allowed_errors):
            executor.dry_run(corner.inputs)
            # The largest goes to the host in any case, which grows the staging memory.
            if engine.selector and (index == 0 or not executor.has_graphs):
                sample = corner.inputs.sample()
                for _ in range(MOST_EAGER_RUNS + 1):
                    executor.try_run(sample, to_host=index == 0)
                    if executor.has_graphs:
                        break
