"""The fast path: where one program was the whole of a run, later runs launch it directly."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx2cudnn._ir.dims import Sizes
from onnx2cudnn._ir.segment import Incoming
from onnx2cudnn._ir.tables import Table
from onnx2cudnn._ir.types import Array
from onnx2cudnn._program.linked import Extent
from onnx2cudnn._runtime.context import Context
from onnx2cudnn._runtime.devices.base import Tensor
from onnx2cudnn._runtime.executable import Executable
from onnx2cudnn._runtime.kv_cache.store import KVCacheStore


class Replay(NamedTuple):
    """A program, and how its inputs and outputs map to the model's. It bypasses the executor."""

    variant: Executable
    # For each of the program's inputs but its KV caches: an input's name, or a key of `tables`.
    sources: Sequence[str | int]
    tables: Mapping[int, Table]  # the inputs that the host computes from sizes
    outputs: Sequence[tuple[str, int]]  # each name, and its position among the program's results
    own_tables: dict[int, Array]  # the `tables` at the variant's sizes

    def tables_at(self, sizes: Sizes) -> dict[int, Array]:
        return {key: table.at(sizes) for key, table in self.tables.items()}

    def repeat(self, context: Context, inputs: dict[Any, Any], to_host: bool) -> dict[str, Tensor]:
        """Runs on inputs of the same names and types as those of the run that it was found in."""
        return self.run(context, inputs | self.own_tables, to_host, self.variant.extent)

    def run(
        self,
        context: Context,
        inputs: Mapping[Any, Any],
        to_host: bool,
        extent: Extent | None,
        store: KVCacheStore | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> dict[str, Tensor]:
        """Runs at any sizes in the program's bucket. `inputs` hold the tables for those too."""
        variant, sources, _, outputs, _ = self
        fed = [inputs[key] for key in sources]
        results = context.binding(variant, store).run(fed, to_host, extent, meanwhile)
        variant.counter.runs += 1
        return {name: results[at] for name, at in outputs}


def find_replay(variant: Executable, outputs: Sequence[str]) -> Replay | None:
    """For a segment that is its whole block. None unless its program alone gives these outputs."""
    segment, program = variant.segment, variant.linked
    if not segment.computes:
        return None
    # An output that is an input, a constant or another output has to be copied for the caller.
    places = {name: at for name in outputs if type(at := segment.live.get(name)) is int}
    if len(set(places.values())) < len(outputs):
        return None
    caches = {cache.position for cache in program.caches}
    sources: list[str | int] = []
    tables: dict[int, Table] = {}
    for source in (x for position, x in enumerate(segment.sources) if position not in caches):
        if type(source) is Table:
            tables[len(sources)] = source
            sources.append(len(sources))
        elif type(source) is Incoming and source.element is None:
            sources.append(source.name)
        else:  # a random seed, or an element of a sequence
            return None
    # What is appended to a KV cache is not among the results.
    results = [(name, at - sum(x < at for x in program.appended)) for name, at in places.items()]
    replay = Replay(variant, sources, tables, results, {})
    return replay._replace(own_tables=replay.tables_at(variant.sizes)) if variant.sizes else replay
