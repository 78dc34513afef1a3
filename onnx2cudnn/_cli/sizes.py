"""Chooses small sizes that a model accepts, for a command that was given no inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from onnx2cudnn._api import preparing
from onnx2cudnn._api.session import Session
from onnx2cudnn._api.shapes import GivenDims, GivenShapes, SizesMissing
from onnx2cudnn._importer.state.spec import Lengths
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn._ir.types import Shape
from onnx2cudnn._runtime.ranges import Ranges
from onnx2cudnn._util.errors import InputError, ModelError

# Each suits some family of models: text, images that are halved often, frames of sound, a clip.
_SIZES = 32, 64, 224, 256, 512, 16000, 8, 1
_MOST_ELEMENTS = 1 << 24


def accepted_sizes(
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
