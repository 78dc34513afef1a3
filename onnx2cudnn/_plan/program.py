"""Ordered steps, and where their operands lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx2cudnn._ir.constants import Constant, Weight
from onnx2cudnn._ir.dims import Box, Dim, is_symbolic
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._plan.memory import MemoryPlan, plan_memory
from onnx2cudnn._plan.schedule import Schedule, schedule
from onnx2cudnn._program.size_table import table_type


@dataclass(frozen=True, eq=False)
class Program:
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    schedule: Schedule
    memory: MemoryPlan
    bucket: Box | None  # the sizes that it serves, if they are symbolic
    size_table: Value | None  # which starts with `table_sizes`
    table_sizes: Sequence[int]

    @staticmethod
    def of(
        inputs: Sequence[Value],
        steps: Sequence[Step],
        outputs: Sequence[Value],
        bucket: Box | None = None,
    ) -> Program:
        ordered = schedule(inputs, steps, outputs)
        counts = [x.partition.live.number for x in steps if x.partition.live]
        for count in (each for each in counts if isinstance(each, Dim)):
            count.slot()
        sized = bucket and (is_symbolic(counts) or any(step.serves == "sized" for step in steps))
        sizes = tuple(bucket.scope.slots) if bucket and sized else ()
        maps = sum(len(step.plan.sized_maps) for step in steps)
        table = Value(table_type(len(sizes), maps)) if sizes else None
        memory = plan_memory(inputs, ordered, bucket, table)
        return Program(inputs, outputs, ordered, memory, bucket, table, sizes)

    @property
    def steps(self) -> Sequence[Step]:
        return self.schedule.steps

    def weights(self) -> set[tuple[Constant, Layout]]:
        return {
            (root.constant, step.plan.restaged.get(position, root.layout))
            for step in self.steps
            for position, x in enumerate(step.partition.inputs)
            if isinstance(root := x.root, Weight)
        }
