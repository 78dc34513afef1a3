"""Ordered steps, and where in the arena their operands lie."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx2cudnn._backends.choice import Step
from onnx2cudnn._ir.constants import (
    Constant,
    Weight,
)
from onnx2cudnn._ir.graph import Graph, Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._runtime.planner import Lifetime, plan_offsets


def stored_bytes(value: Value) -> int:
    return value.size * value.layout.dtype.itemsize


class Program:
    """The arena holds the inputs, every stored value, each step's workspace, and the outputs."""

    def __init__(self, graph: Graph, steps: Sequence[Step]) -> None:
        self.inputs, self.outputs, self.steps = graph.inputs, graph.outputs, steps
        self.lifetimes: dict[Value | Step, Lifetime] = {
            x: Lifetime(stored_bytes(x), 0, 0) for x in graph.inputs
        }
        for index, step in enumerate(steps):
            self._extend(step.partition.inputs, index)
            for y in step.partition.outputs:
                self.lifetimes[y] = Lifetime(stored_bytes(y), index, index)
            if step.workspace_bytes:
                self.lifetimes[step] = Lifetime(step.workspace_bytes, index, index)
        self._extend(graph.outputs, len(steps))
        # A pointwise kernel overwrites an operand that dies with it, which keeps both in the cache.
        buffers = dict(self.lifetimes)
        homes: dict[Value, Value] = {}
        for index, step in enumerate(steps):
            if x := self._overwritable(step, index):
                (y,), home = step.partition.outputs, homes.get(x, x)
                buffers[home] = buffers[home]._replace(last=buffers.pop(y).last)
                homes[y] = home
        offsets, self.arena_bytes = plan_offsets(list(buffers.values()))
        self.offsets = dict(zip(buffers, offsets, strict=True))
        self.offsets |= {y: self.offsets[home] for y, home in homes.items()}

    def _overwritable(self, step: Step, index: int) -> Value | None:
        partition, y = step.partition, step.partition.outputs[0]
        if partition.anchor or step.backend != "kernel":
            return None
        roots = [x.root for x in partition.inputs]
        for x in partition.inputs:
            if x.node and roots.count(x) == 1 and (x.shape, x.layout) == (y.shape, y.layout):
                if self.lifetimes[x].last == index:
                    return x
        return None

    def _extend(self, values: Iterable[Value], last: int) -> None:
        for root in (x.root for x in values if not isinstance(x, Weight)):
            self.lifetimes[root] = Lifetime(*self.lifetimes[root][:2], last)

    def offset(self, value: Value) -> int:
        """Where the first element of `value` is, in bytes."""
        return self.offsets[value.root] + value.layout.offset * value.layout.dtype.itemsize

    def weights(self) -> set[tuple[Constant, Layout]]:
        return {
            (x.constant, step.plan.restaged.get(i, x.layout) if step.plan else x.layout)
            for step in self.steps
            for i, x in enumerate(step.partition.inputs)
            if isinstance(x, Weight)
        }
