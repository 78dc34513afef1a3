"""Where in one arena a program's inputs, stored values and workspaces lie."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx2cudnn._ir.caches import is_cache
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.dims import Box
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT
from onnx2cudnn._ir.types import round_up
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._plan.offsets import Lifetime, plan_offsets
from onnx2cudnn._plan.schedule import End, Schedule

_SMALL_INPUT_BYTES, _MOST_ADJACENT = 32 << 10, 16

# A stored value, or the step whose workspace it is.
Buffer: TypeAlias = Value | Step


def stored_bytes(value: Value, bucket: Box | None) -> int:
    elements = math.prod(map(bucket.most, value.shape)) if bucket else value.size
    return elements * value.layout.dtype.itemsize


@dataclass(frozen=True)
class MemoryPlan:
    lifetimes: Mapping[Buffer, Lifetime]
    offsets: Mapping[Buffer, int]
    arena_bytes: int
    adjacent_bytes: int  # at its start, where small inputs lie for one copy to bring them all


def plan_memory(
    inputs: Sequence[Value], schedule: Schedule, bucket: Box | None, size_table: Value | None
) -> MemoryPlan:
    lifetimes = _lifetimes(inputs, schedule, bucket)
    if size_table:
        lifetimes[size_table] = Lifetime(size_table.type.nbytes, 0, len(schedule.steps))
    # A result that is written over an operand lengthens the life of that operand's place.
    places, owners = dict(lifetimes), {buffer: buffer for buffer in lifetimes}
    for index, step in enumerate(schedule.steps):
        spent = _overwritable_operand(step, bucket)
        if spent and spent not in inputs and lifetimes[spent].last == index:
            (y,) = step.partition.outputs
            owner = owners[y] = owners[spent]
            places[owner] = places[owner]._replace(last=places.pop(y).last)
    adjacent = [size_table] if size_table else []
    adjacent += _small_inputs(inputs, lifetimes) if bucket else []
    leads = [
        0,
        *itertools.accumulate(round_up(places.pop(x).nbytes, BUFFER_ALIGNMENT) for x in adjacent),
    ]
    offsets, arena_bytes = plan_offsets(list(places.values()))
    placed = {x: leads[-1] + offset for x, offset in zip(places, offsets, strict=True)}
    placed |= zip(adjacent, leads, strict=False)
    by_buffer = {x: placed[owner] for x, owner in owners.items()}
    return MemoryPlan(lifetimes, by_buffer, leads[-1] + arena_bytes, leads[-1])


def _small_inputs(inputs: Sequence[Value], lifetimes: Mapping[Buffer, Lifetime]) -> list[Value]:
    small = (x for x in inputs if x in lifetimes and lifetimes[x].nbytes <= _SMALL_INPUT_BYTES)
    return sorted(small, key=lambda x: lifetimes[x].nbytes)[:_MOST_ADJACENT]


def _lifetimes(
    inputs: Sequence[Value], schedule: Schedule, bucket: Box | None
) -> dict[Buffer, Lifetime]:
    """Each buffer's lifetime: from its writer to its last reader in the schedule."""
    last_reads = schedule.last_reads(End.INPUTS)
    lifetimes: dict[Buffer, Lifetime] = {
        x: Lifetime(stored_bytes(x, bucket), 0, last_reads.get(x, 0))
        for x in inputs
        if not is_cache(x)
    }
    for index, step in enumerate(schedule.steps):
        last_reads = schedule.last_reads(step)
        for y in (y.buffer for y in step.partition.outputs if not is_cache(y)):
            life = lifetimes.get(y) or Lifetime(stored_bytes(y, bucket), index, index)
            lifetimes[y] = life._replace(last=max(life.last, last_reads.get(y, index)))
        if step.plan.workspace_bytes:
            lifetimes[step] = Lifetime(step.plan.workspace_bytes, index, index)
    return lifetimes


def _overwritable_operand(step: Step, bucket: Box | None) -> Value | None:
    """A buffer that the step's plan could write its result over."""
    if step.plan.overwritable is None:
        return None
    inputs = step.partition.inputs
    x = inputs[step.plan.overwritable]
    if isinstance(x.root, Weight) or is_cache(x.root) or x.layout.offset:
        return None
    if x.root.home or step.partition.outputs[0].home:
        return None
    read_once = [other.buffer for other in inputs].count(x.root) == 1
    same_size = stored_bytes(x.root, bucket) == stored_bytes(step.partition.outputs[0], bucket)
    return x.root if read_once and same_size else None
