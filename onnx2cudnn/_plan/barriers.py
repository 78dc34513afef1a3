"""Finds the steps that must not overlap the kernels before them.

With programmatic dependent launch, a kernel starts while its predecessor runs, and waits for it
before it reads its results. cuDNN's compiled convolutions wait only for their main operands: they
load a residual as early as a bias. So every library's epilogue is distrusted. A generated kernel
reads its count of live rows before it waits.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._program.kernel import Kernel


def read_early(partition: Partition) -> list[Value]:
    """The inputs that a library may read before it waits: an epilogue's, and attention's mask."""
    mask = partition.nodes[0].inputs[3:] if partition.kind == "attention" else ()
    early = {*mask, *(x for node in partition.epilogue for x in node.inputs)}
    return [x for x in partition.inputs if x in early and not isinstance(x.root, Weight)]


def steps_behind_barriers(steps: Sequence[Step]) -> set[Step]:
    """The steps that would read early what a step in flight has yet to write."""
    found = set()
    in_flight: set[Value] = set()  # the buffers that may be unwritten when the next step starts
    for step in steps:
        live = step.partition.live
        early = [live.number] if live and isinstance(live.number, Value) else []
        early += read_early(step.partition) if step.backend != "kernel" else ()
        if any(x.buffer in in_flight for x in early):
            found.add(step)
            in_flight.clear()
        if not all(isinstance(x, Kernel) and x.admits_early for x in step.plan.routines):
            in_flight.clear()
        in_flight.update(y.buffer for y in step.partition.outputs)
    return found
