"""How much effort a shape gets, and when it is captured. These functions keep no state."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from onnx2cudnn._backends.effort import EFFORTS, GENERIC, Effort
from onnx2cudnn._compile.options import Tune

# A shape is hot, and worth tuning, once it makes up this many of so many runs.
HOT_RUNS, RECENT_RUNS = 16, 256


class Demand(Enum):
    """How much a shape matters."""

    FIRST = auto()  # that of the first run, and for most models the only one
    PREPARED = auto()
    IN_RANGE = auto()  # one of a range that is being prepared
    PASSING = auto()


class Policy(NamedTuple):
    best: Effort
    passing: Effort

    def effort_for(self, demand: Demand) -> Effort:
        return self.passing if demand is Demand.PASSING else self.best

    def shares_a_bucket(self, demand: Demand) -> bool:
        """Whether it runs on its bucket's program, and not on one for its own sizes."""
        return demand is Demand.IN_RANGE or self.effort_for(demand) is GENERIC


def policy_for(tune: Tune, fixed_shapes: bool) -> Policy:
    if tune == "off":
        # Results must not depend on the shapes that came before, so all are built alike.
        effort = EFFORTS[tune] if fixed_shapes else GENERIC
        return Policy(effort, effort)
    return Policy(EFFORTS[tune], GENERIC)


def is_hot(its_runs: Sequence[int]) -> bool:
    """Takes the numbers of a shape's last runs, among all the runs of its segment."""
    return len(its_runs) >= HOT_RUNS and its_runs[-1] - its_runs[-HOT_RUNS] < RECENT_RUNS


def eager_runs(effort: Effort) -> int:
    """At least one, as libraries load their kernels when they first launch them."""
    return 1 if effort.specialise else 2


RUNS_UNTIL_CAPTURED = eager_runs(GENERIC) + 1
