"""Skips the walk, for a model that is one finished program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx2cudnn._importer.model import Block
from onnx2cudnn._importer.tracing.segment import Incoming
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.control_flow import Datum
from onnx2cudnn._runtime.devices.base import Tensor
from onnx2cudnn._runtime.executor import entry_of
from onnx2cudnn._runtime.programs.engine import Engine
from onnx2cudnn._runtime.programs.variants import Variant


class Shortcut(NamedTuple):
    """It serves inputs of the names and types that it was found for."""

    variant: Variant
    sources: Sequence[str]  # the input that each of the program's inputs is
    outputs: Sequence[tuple[str, int]]  # and the program's output that each output is

    def run(
        self, context: Context, inputs: Mapping[str, Tensor], to_host: bool
    ) -> dict[str, Tensor]:
        variant, sources, outputs = self
        fed = [inputs[name] for name in sources]
        results = context.binding(variant).run(fed, to_host, variant.extent)
        variant.counter.runs += 1
        return {name: results[at] for name, at in outputs}


def find_shortcut(engine: Engine, main: Block, feeds: Mapping[str, Datum]) -> Shortcut | None:
    """A way to repeat the run just made on `feeds`, if it needs nothing but its program."""
    variant = engine.cached(entry_of(main, feeds))
    if not variant or not engine.is_final(variant) or variant.segment.end < len(main.nodes):
        return None
    segment = variant.segment
    sources = [x.name for x in segment.sources if type(x) is Incoming and x.element is None]
    places = [(name, at) for name in main.outputs if type(at := segment.live.get(name)) is int]
    distinct = len({at for _, at in places}) == len(main.outputs) > 0
    if not distinct or len(sources) < len(segment.sources):
        return None
    return Shortcut(variant, sources, places)
