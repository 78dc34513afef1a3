"""The arena's buffers by name, and how much of it is in use at each partition."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT
from onnx2cudnn._ir.types import round_up
from onnx2cudnn._report.flow import Flow
from onnx2cudnn._report.phrases import Record
from onnx2cudnn._report.run import Run
from onnx2cudnn._report.stretch import Stretch


def memory(run: Run) -> dict[str, int]:
    programs = [stretch.program for stretch in run.stretches]
    weights = {weight for program in programs for weight in program.weights()}
    lives = [lifetime for program in programs for lifetime in program.memory.lifetimes.values()]
    return {
        "weights_bytes": sum(constant.size * layout.dtype.itemsize for constant, layout in weights),
        "arena_bytes": max((program.memory.arena_bytes for program in programs), default=0),
        "unshared_bytes": sum(round_up(life.nbytes, BUFFER_ALIGNMENT) for life in lives),
        "workspace_bytes": max(
            (step.plan.workspace_bytes for p in programs for step in p.steps), default=0
        ),
    }


def buffers(run: Run) -> list[dict[str, Any]]:
    """Each lives from its `first` partition to its `last`. An earlier segment may be its `writer`.

    One that is `in_place` is written over an operand, and takes no room while both live.
    """
    flow = Flow(run)
    return [each for part in run.stretches if part.program.steps for each in _own(part, flow)]


def bytes_in_use(every: Sequence[Record], count: int) -> list[int]:
    """At each of `count` partitions."""
    changes = [0] * (count + 1)
    for buffer in every:
        changes[buffer["first"] + 1 if buffer["in_place"] else buffer["first"]] += buffer["bytes"]
        changes[buffer["last"] + 1] -= buffer["bytes"]
    return list(itertools.accumulate(changes[:count]))


def peak(every: Sequence[Record], count: int) -> dict[str, Any] | None:
    if not every:
        return None
    in_use = bytes_in_use(every, count)
    at = in_use.index(max(in_use))
    tensors = [
        {"name": x["name"], "bytes": x["bytes"], "in_place": x["in_place"] and x["first"] == at}
        for x in sorted(every, key=lambda x: -x["bytes"])
        if x["first"] <= at <= x["last"]
    ]
    return {"partition": at, "bytes": in_use[at], "tensors": tensors}


def _own(stretch: Stretch, flow: Flow) -> list[dict[str, Any]]:
    plan, start, steps = stretch.program.memory, stretch.first_id, len(stretch.program.steps)
    ending = {
        (plan.offsets[x], life.last)
        for x, life in plan.lifetimes.items()
        if life.nbytes and life.first < life.last
    }
    found = []
    for owner, life in plan.lifetimes.items():
        name, role, offset = "workspace", "workspace", plan.offsets[owner]
        writer: int | None = start + life.first
        if isinstance(owner, Value):
            name, role = stretch.name_of(owner), "result" if owner.node else "input"
            writer = writer if owner.node else max(flow.writers(stretch, owner), default=None)
        found.append(
            {
                "name": name,
                "role": role,
                "writer": writer,
                "offset": offset,
                "bytes": life.nbytes,
                "first": start + life.first,
                "last": start + min(life.last, steps - 1),
                "in_place": (offset, life.first) in ending,
            }
        )
    return found
