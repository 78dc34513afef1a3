"""Prepares every bucket that ranges of input shapes touch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from onnx2cudnn._compile.generalise import DimRef, SymbolicTemplate
from onnx2cudnn._compile.pipeline import Entry
from onnx2cudnn._ir.dims import Interval, Pin, Sizes, rung_of
from onnx2cudnn._ir.types import Shape
from onnx2cudnn._plan.planner import MOST_BUCKETS
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.dry_run import DummyInputs, WarmUp, dry_run
from onnx2cudnn._runtime.programs.engine import Purpose
from onnx2cudnn._runtime.programs.policy import eager_runs
from onnx2cudnn._util.errors import InputError, ModelError

Ranges = Mapping[str, tuple[Interval, ...]]
Shapes = Mapping[str, Shape]


def greatest(ranges: Ranges) -> dict[str, Shape]:
    return {name: tuple(high for _, high in axes) for name, axes in ranges.items()}


def varies(ranges: Ranges) -> bool:
    return any(low != high for axes in ranges.values() for low, high in axes)


def cover(
    context: Context, ranges: Ranges, request_at: Callable[[Shapes], DummyInputs]
) -> dict[DimRef, Pin]:
    """Gives what pinned any size that varies. That is compiled for each size as it comes."""
    engine, templates = context.engine, context.engine.templates

    def entry_at(shapes: Shapes) -> Entry:
        return Entry(engine.model.main, 0, tuple(request_at(shapes).types.items()))

    fit = templates.fit(largest := entry_at(greatest(ranges)), ())
    pins = {n: pin for n, pin in fit.pins.items() if len(set(ranges[str(n.owner)][n.place])) > 1}
    if templates.set_apart(largest, pins):
        fit = templates.fit(largest, ())
    corners = list(_corners(fit.template, ranges)) if fit.template else [(greatest(ranges),) * 2]
    context.with_room(engine.choose_ahead, [entry_at(top) for top, _ in corners])
    # A later segment has symbols only for sizes that it has seen vary, so each gets a second turn.
    is_one_segment = fit.template and fit.template.compiled.segment.end == len(largest.block.nodes)
    for top, bottom in corners * (1 if is_one_segment else 2):
        run_path = dry_run(context, request_at(top), Purpose.PREPARE_RANGE)
        if bottom != top:  # a guard may divide a bucket between two templates
            with suppress(ModelError):  # not every size in a range need suit the model
                dry_run(context, request_at(bottom), Purpose.PREPARE_RANGE)
        if engine.selector:  # so that no request has to bind, capture or grow the staging memory
            effort = next(iter(run_path.variants.values())).effort
            warm_up, sample = WarmUp(context, Purpose.PREPARE_RANGE), request_at(top).sample()
            for _ in range(eager_runs(effort) + 1):
                warm_up.walk(sample, to_host=top == corners[0][0])
    return pins


def _corners(template: SymbolicTemplate, ranges: Ranges) -> Iterator[tuple[Shapes, Shapes]]:
    """The greatest and least shapes of each bucket. The largest is first, and sizes the arena."""
    scope = template.scope
    spans = [(size, size) for size in scope.hints.values]
    for (name, axis), symbol in template.symbols.items():
        if symbol not in scope.solved:
            spans[symbol] = ranges[str(name)][axis]
    ladders = [list(rungs(*span)) for span in spans]
    check_bucket_count(math.prod(map(len, ladders)))

    def shapes_at(values: tuple[int, ...]) -> Shapes:
        sizes = Sizes(scope, values)

        def size_of(number: DimRef) -> int:
            if number not in template.symbols:
                return template.fixed[number]
            return sizes.of(scope.resolved(scope.symbols[template.symbols[number]]))

        return {
            name: tuple(size_of(DimRef(name, axis)) for axis in range(len(axes)))
            for name, axes in ranges.items()
        }

    for bucket in itertools.product(*ladders):
        least, most = zip(*bucket, strict=True)
        yield shapes_at(most), shapes_at(least)


def check_bucket_count(count: int) -> None:
    if count > MOST_BUCKETS:
        raise InputError(
            f"these ranges span {count:,} buckets, and the limit is {MOST_BUCKETS:,}; narrow them"
        )


def rungs(low: int, high: int, rung_of: Callable[[int], Interval] = rung_of) -> Iterator[Interval]:
    """From the top down. A size of 0 is compiled apart."""
    while high >= low:
        start = max(rung_of(high)[0], low) if high else 0
        yield start, high
        high = start - 1
