"""Compiles a segment: traces its ONNX nodes, runs the passes and partitions. It needs no GPU."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from onnx2cudnn._compile.capabilities import Capabilities
from onnx2cudnn._compile.partition import partition_graph
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.quotient import Fusion
from onnx2cudnn._compile.passes import run_passes, with_all_attention_fused
from onnx2cudnn._compile.passes.packing import zero_padding
from onnx2cudnn._device import nvtx
from onnx2cudnn._importer.model import Block
from onnx2cudnn._importer.tracing.tracer import Restart, Tracer
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.dims import Scope
from onnx2cudnn._ir.graph import Graph
from onnx2cudnn._ir.options import Options, Stage
from onnx2cudnn._ir.segment import Answers, Segment, Signature

_NOTHING_TO_SKIP = (
    "padding='skip' changes nothing: the outputs do not follow from self-attention with a mask\n"
    "  attention that reads a KV cache, or lies in a loop or before a shape that depends on data, "
    "does not count"
)


class Backends(Capabilities, Protocol):
    """All that compiling knows of the GPU and its kernels."""

    @property
    def fusions(self) -> Sequence[Fusion]: ...


class Entry(NamedTuple):
    """The key of a segment's compilation: where it starts, and the types that are live there."""

    block: Block
    position: int
    live: tuple[tuple[str, Signature], ...]
    answers: Answers = ()
    stop: int | None = None  # the position of a node that the segment may not reach

    @property
    def signatures(self) -> tuple[tuple[str | int, Signature], ...]:
        return *self.live, *self.answers


@dataclass(frozen=True)
class Template:
    """A compiled segment. `proposals` are groups that a program may run in place of partitions."""

    segment: Segment
    graph: Graph
    partitions: Sequence[Partition]
    proposals: Mapping[Partition, Sequence[Partition]]


@nvtx.ranged("trace")
def trace(entry: Entry, pool: ConstantPool, scope: Scope | None = None) -> tuple[Graph, Segment]:
    block, position, live, answers, stop = entry
    positions = range(position, stop or len(block.nodes))
    return Tracer(pool, scope).trace(block, positions, dict(live), answers)


def _traced_as_asked(
    entry: Entry, pool: ConstantPool, options: Options, scope: Scope | None
) -> tuple[Graph, Segment]:
    """With zeros in the padding of the model's outputs, if the options say so."""
    graph, segment = trace(entry, pool, scope)
    block = entry.block
    if options.padding == "skip" and block.is_main and segment.end == len(block.nodes):
        returned = {at for name in block.outputs if type(at := segment.live.get(name)) is int}
        if zeroed := zero_padding(graph, with_all_attention_fused(graph, pool), pool, returned):
            return zeroed, segment
        warnings.warn(_NOTHING_TO_SKIP, RuntimeWarning, stacklevel=1)
    return graph, segment


@nvtx.ranged("compile")
def compile_segment(
    entry: Entry,
    pool: ConstantPool,
    options: Options,
    backends: Backends,
    scope: Scope | None = None,
) -> Template:
    """Compiles from `entry` to the next node that needs data on the host.

    `scope` holds the symbols of the entry's sizes, if they have any.
    """
    traced, segment = _traced_as_asked(entry, pool, options, scope)
    if scope:
        if scope.adopt_equalities():
            raise Restart
        scope.cause, scope.position = "the passes", None
    *_, (_, graph) = run_passes(traced, pool, options, backends)
    return Template(segment, graph, *partition_graph(graph, backends.fusions))


def graph_after(
    stage: Stage,
    entry: Entry,
    pool: ConstantPool,
    options: Options,
    backends: Backends,
    scope: Scope | None = None,
) -> Graph:
    """The IR after `stage`. No later pass runs, since layout marks values that graphs share."""
    graph, _ = _traced_as_asked(entry, pool, options, scope)
    if stage == "trace":
        return graph
    return next(
        found for name, found in run_passes(graph, pool, options, backends) if name == stage
    )
