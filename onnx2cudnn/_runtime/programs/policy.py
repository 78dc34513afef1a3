"""When a shape is tuned. These functions keep no state."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from onnx2cudnn._backends.effort import EFFORTS, GENERIC, Effort
from onnx2cudnn._ir.options import Tune

# A shape is hot, and worth tuning, once it makes up this many of so many runs.
HOT_RUNS, RECENT_RUNS = 16, 256


class Purpose(Enum):
    """Why a program is asked for."""

    RUN = auto()
    INSPECT = auto()  # to show the program that a run would use
    PREPARE = auto()  # ahead of runs at these very sizes
    PREPARE_RANGE = auto()  # ahead of runs at any sizes in the bucket


class Decision(NamedTuple):
    effort: Effort
    in_bucket: bool  # whether the program serves a bucket of sizes, and not one exact shape


def decide(tune: Tune, fixed_shapes: bool, purpose: Purpose, is_first: bool = False) -> Decision:
    """How to build a shape's program.

    Tuning is for shapes that are prepared, and for the first to come, which for most models is the
    only one. Any other shape runs on its bucket's generic program, until it proves hot.
    """
    if tune == "off":  # results must not depend on the shapes that came before
        specialise = fixed_shapes
    else:
        specialise = is_first or purpose in (Purpose.PREPARE, Purpose.PREPARE_RANGE)
    if not specialise:
        return Decision(GENERIC, in_bucket=True)
    return Decision(EFFORTS[tune], in_bucket=purpose is Purpose.PREPARE_RANGE)


def is_hot(its_runs: Sequence[int]) -> bool:
    """Whether a shape is frequent, given the ordinals of its last runs among its segment's."""
    return len(its_runs) >= HOT_RUNS and its_runs[-1] - its_runs[-HOT_RUNS] < RECENT_RUNS
