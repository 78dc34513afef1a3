"""Ordered steps, and where in the arena their operands lie."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx2cudnn._backends.choice import Step
from onnx2cudnn._ir.constants import Constant, Weight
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

        buffers, owners = dict(self.lifetimes), {x: x for x in self.lifetimes}
        for index, step in enumerate(steps):
            if spent := self._spent_operand(step, index):
                (y,) = step.partition.outputs
                owner = owners[y] = owners[spent]
                buffers[owner] = Lifetime(*buffers[owner][:2], buffers.pop(y)[2])
        offsets, self.arena_bytes = plan_offsets(list(buffers.values()))
        placed = dict(zip(buffers, offsets, strict=True))
        self.offsets = {x: placed[owner] for x, owner in owners.items()}

    def _spent_operand(self, step: Step, index: int) -> Value | None:
        """A buffer that nothing needs after this step, and that its plan can write over."""
        if not step.plan or step.plan.overwritable is None:
            return None
        inputs = step.partition.inputs
        x = inputs[step.plan.overwritable]
        if isinstance(x, Weight) or x.root in self.inputs or x.layout.offset:
            return None
        alone = sum(other.root is x.root for other in inputs) == 1
        whole = stored_bytes(x.root) == stored_bytes(step.partition.outputs[0])
        return x.root if alone and whole and self.lifetimes[x.root][2] == index else None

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
