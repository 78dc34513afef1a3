"""The way from ONNX nodes to partitions. It needs no device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx2cudnn._compile.options import Options, Stage
from onnx2cudnn._compile.partition.groups import join_groups
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._compile.partition.partitioner import partition
from onnx2cudnn._compile.partition.verifier import verify
from onnx2cudnn._compile.passes import run_passes
from onnx2cudnn._device import nvtx
from onnx2cudnn._device.target import Target
from onnx2cudnn._importer.model import Block
from onnx2cudnn._importer.tracer import Answers, Segment, Signature, Tracer
from onnx2cudnn._ir.constants import ConstantPool
from onnx2cudnn._ir.dims import Scope
from onnx2cudnn._ir.graph import Graph


class Entry(NamedTuple):
    """Where a segment starts, and all that is known there. It decides what is compiled."""

    block: Block
    position: int
    live: tuple[tuple[str, Signature], ...]
    answers: Answers = ()
    stop: int | None = None  # the position of a node that the segment may not reach


@dataclass(frozen=True)
class Template:
    segment: Segment
    graph: Graph
    partitions: Sequence[Partition]


@nvtx.ranged("trace")
def trace(entry: Entry, pool: ConstantPool, scope: Scope | None = None) -> tuple[Graph, Segment]:
    block, position, live, answers, stop = entry
    positions = range(position, stop or len(block.nodes))
    return Tracer(pool, scope).trace(block, positions, dict(live), answers)


@nvtx.ranged("compile")
def compile_segment(
    entry: Entry, pool: ConstantPool, options: Options, target: Target, scope: Scope | None = None
) -> Template:
    """`scope` holds the symbols of the entry's sizes, if they have any."""
    traced, segment = trace(entry, pool, scope)
    if scope:
        scope.cause, scope.position = "the passes", None
    *_, (_, graph) = run_passes(traced, pool, options, target)
    partitions = join_groups(graph, partition(graph), options, target)
    verify(graph, partitions)
    return Template(segment, graph, partitions)


def graph_after(
    stage: Stage,
    entry: Entry,
    pool: ConstantPool,
    options: Options,
    target: Target,
    scope: Scope | None = None,
) -> Graph:
    """Stops there, since the layout pass marks values that earlier graphs share."""
    graph, _ = trace(entry, pool, scope)
    if stage == "trace":
        return graph
    return next(found for name, found in run_passes(graph, pool, options, target) if name == stage)
