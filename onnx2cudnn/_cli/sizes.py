"""Completes the sizes on a command line, with small ones that the model accepts if need be."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import click

from onnx2cudnn._api import preparing
from onnx2cudnn._api.session import Session
from onnx2cudnn._api.shapes import GivenDims, GivenShapes, SizesMissing
from onnx2cudnn._cli.by_input import one_shape_each, shapes_by_input
from onnx2cudnn._cli.console import notice
from onnx2cudnn._cli.flags import Dims, Shapes
from onnx2cudnn._importer.state.spec import Lengths
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn._ir.types import Shape
from onnx2cudnn._report.phrases import dimensions, some
from onnx2cudnn._runtime.ranges import Ranges, greatest
from onnx2cudnn._util.errors import InputError, ModelError

# Each suits some family of models: text, images that are halved often, frames of sound, a clip.
_SIZES = 32, 64, 224, 256, 512, 16000, 8, 1
_MOST_ELEMENTS = 1 << 24


def shape_sets(session: Session, shapes: Shapes, dims: Dims) -> list[Ranges]:
    """The first shape of each input, then the second of each, and so on. A lone one is in all."""
    given = shapes_by_input(session._model, shapes)
    count = max(map(len, given.values()), default=1)
    if any(len(each) not in (1, count) for each in given.values()):
        counts = " and ".join(f"{len(each)} for {name!r}" for name, each in given.items())
        raise click.UsageError(
            f"--shape cannot be paired up, with {counts}; give each input one, or {count}"
        )
    sets = (
        {name: each[position] if len(each) > 1 else each[0] for name, each in given.items()}
        for position in range(count)
    )
    return [preparing.ranges_to_prepare(session._engine, each, dims, notice) for each in sets]


def one_shape_set(session: Session, shapes: Shapes, dims: Dims) -> Ranges:
    """With no size given, a compiled model's first shapes apply."""
    given = session._engine, *session._or_default(one_shape_each(session._model, shapes), dims)
    return preparing.ranges_to_report(*given, notice)


def sizes_to_run(session: Session, shapes: Shapes, dims: Dims) -> dict[str, Shape]:
    """Any that are left open are chosen."""
    given = session._or_default(one_shape_each(session._model, shapes), dims)
    try:
        return greatest(preparing.plain_ranges(session._engine, *given, notice))
    except SizesMissing as missing:
        sizes = greatest(_accepted_sizes(session, *given, missing))
        alike = defaultdict(list)
        for info in missing.lacking:
            alike[dimensions(sizes[info.name])].append(repr(info.name))
        chosen = "; ".join(f"{shape} for {some(names, 2)}" for shape, names in alike.items())
        notice(f"open sizes were chosen: {chosen} (set them with --dim or --shape)")
        return sizes


def _accepted_sizes(
    session: Session, shapes: GivenShapes, dims: GivenDims, missing: SizesMissing
) -> Ranges:
    """Fills in the `missing` sizes. Raises that, if no guess suits the model."""
    engine, tried = session._engine, []
    lengths = engine.decoder.lengths if engine.decoder else Lengths()
    known_ranks = all(info.shape is not None for info in missing.lacking)
    for guess in _guesses(missing.lacking, lengths) if known_ranks else ():
        if guess in tried or any(math.prod(x) > _MOST_ELEMENTS for x in guess.values()):
            continue
        tried.append(guess)
        ranges = preparing.plain_ranges(engine, {**shapes, **guess}, dims)
        try:
            if not session._lock.call(preparing.inspect, session._context, ranges).dead_end:
                return ranges
        except (InputError, ModelError):
            continue
    raise missing


def _guesses(
    lacking: Mapping[TensorInfo, Sequence[int | None]], lengths: Lengths
) -> Iterator[dict[str, Shape]]:
    """A batch is 1. An axis that may count channels, or be a state's batch, is tried at 1 and 3."""
    first, new = next(iter(lacking)), lengths.new

    def shapes_with(size: int, channels: int, inner: int) -> dict[str, Shape]:
        named: dict[object, int] = {}

        def size_of(info: TensorInfo, axis: int) -> int:
            assert info.shape
            if (info.name, axis) in lengths.past:  # a decoder takes one token after its cache
                return size - 1
            chosen = size
            if not axis or (info.name, axis) == new:
                chosen = 1
            elif axis == 1 and len(info.shape) > 2:
                chosen = channels if info is first else inner
            return named.setdefault(info.shape[axis] or (info.name, axis), chosen)

        return {
            info.name: tuple(size_of(info, i) if n is None else n for i, n in enumerate(sizes))
            for info, sizes in lacking.items()
        }

    for size in _SIZES:
        for channels, inner in ((size, 1), (size, size), (3, 3), (1, 1)):
            yield shapes_with(size, channels, inner)
