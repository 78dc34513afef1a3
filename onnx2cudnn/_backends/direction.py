"""Turns some steps round, so that they first read what is still in the L2 cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from onnx2cudnn._backends.choice import Step

_CACHED_BYTES = 24 << 20  # about half of Hopper's L2, each half of which holds its own copies


def alternate_directions(steps: Iterable[Step]) -> list[Step]:
    """A step that overflows the cache leaves its end there, and the next one starts at that end."""
    directed, ended_at_back = [], False
    for step in steps:
        if step.plan and step.partition.moved_bytes > _CACHED_BYTES:
            if ended_at_back and step.plan.bind_backwards:
                turned = dataclasses.replace(step.plan, bind=step.plan.bind_backwards)
                step, ended_at_back = dataclasses.replace(step, plan=turned), False
            else:
                ended_at_back = True
        directed.append(step)
    return directed
