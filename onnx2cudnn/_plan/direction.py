"""Reverses the order of tiles in alternate steps, so that each starts on what is still in L2."""

from __future__ import annotations

from onnx2cudnn._device.target import Target
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._plan.program import Program

# Each half of the L2 holds its own copies, and a little goes to other data.
_USABLE_SHARE = 0.48


def reversed_steps(program: Program, target: Target) -> set[Step]:
    """The steps that take their tiles backwards.

    A step that overflows the cache leaves its end there, and the next one starts at that end.
    """
    cached_bytes = target.l2_bytes * _USABLE_SHARE
    turned, ended_at_back = set(), False
    for step in program.steps:
        moved = step.partition.moved_bytes
        if (program.bucket.most(moved) if program.bucket else moved) <= cached_bytes:
            continue
        if starts_at_back := ended_at_back and step.plan.is_reversible:
            turned.add(step)
        comes_back = any(kernel.turned for kernel in step.plan.kernels)
        ended_at_back = starts_at_back if comes_back else not starts_at_back
    return turned
