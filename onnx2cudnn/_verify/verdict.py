"""Puts the comparison, the fault and the remedy together, as the JSON in docs/verify.md."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnx2cudnn._compiled import given_options
from onnx2cudnn._inputs import flattened
from onnx2cudnn._ir.types import Array
from onnx2cudnn._options import Precision
from onnx2cudnn._passes.precision import nodes_within
from onnx2cudnn._report.report import Report, step_id
from onnx2cudnn._session import Session
from onnx2cudnn._verify import remedy, shadow
from onnx2cudnn._verify.comparison import differences


@dataclass(frozen=True)
class Case:
    """`model` is the path that `session` was opened from."""

    model: str
    session: Session
    inputs: Mapping[str, Any]
    expected: Mapping[str, Array]
    tolerance: float

    def worst_error(self, outputs: Mapping[str, Array]) -> float:
        return max((d.error for d in differences(outputs, self.expected).values()), default=0)


def settled_outputs(session: Session, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """On a GPU, those of a second run, which is the CUDA graph that serves all later ones."""
    if session.device != "cpu":
        session.run(inputs)
    return flattened(session.run(inputs))


def compare(case: Case, outputs: Mapping[str, Array]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "passed": found.error <= case.tolerance,
            "error": _finite(found.error),
            "largest_difference": _finite(found.largest),
            "passing_tolerance": _finite(found.passing_tolerance),
            "problem": found.problem or None,
        }
        for name, found in differences(outputs, case.expected).items()
    ]


def locate(case: Case, trace: shadow.Trace) -> dict[str, Any]:
    """Blames only what the wrong outputs depend on: a mask, for one, overflows harmlessly."""
    found = differences(trace.outputs, case.expected)
    wrong = [name for name, difference in found.items() if difference.error > case.tolerance]
    if not wrong:
        return {"kind": "unsteady"}
    if not (culprit := shadow.first([*map(trace.culprits.get, wrong), trace.decision])):
        return {"kind": "elsewhere"}
    report = Report(trace.parts, case.session._options.precision, case.session.device == "cpu")
    return {
        "kind": culprit.fault,
        "partition": report.to_dict()["partitions"][step_id(trace.parts, culprit.step)],
        "stored_as": str(culprit.value.layout.dtype),
        "exact_peak": culprit.peak,
        "error": _finite(culprit.error),
        "input_error": _finite(culprit.inherited),
    }


def suggest(
    case: Case, trace: shadow.Trace, announce: Callable[[str], None]
) -> dict[str, Any] | None:
    """Options under which a new session on the same device has passed."""
    options, device = case.session._options, case.session.device
    trials = itertools.count(1)

    @functools.cache
    def error_with(precision: Precision, added: frozenset[str]) -> float:
        announce(f"trial {next(trials)}: {precision}, keeping {len(added)} more in fp32")
        trial = given_options(options)
        trial.update(precision=precision, keep_fp32=added.union(options.keep_fp32))
        with Session(case.model, device=device, **trial) as session:
            return case.worst_error(settled_outputs(session, case.inputs))

    def within(limit: float, added: frozenset[str]) -> bool:
        return error_with(options.precision, added) <= limit

    nodes = [node.name for node in nodes_within(case.session._model.main) if not node.blocks]
    ranked = remedy.suspects(trace.readings, set(nodes).difference(options.keep_fp32))
    # Any change reshuffles the rounding, so a set that only just passes may do so by luck.
    for limit in (case.tolerance / 2, case.tolerance):
        if added := remedy.shortest_remedy(ranked, functools.partial(within, limit)):
            in_order = [name for name in dict.fromkeys(nodes) if name in added]
            return {
                "precision": options.precision,
                "keep_fp32": [*options.keep_fp32, *in_order],
                "error": error_with(options.precision, frozenset(added)),
            }
    if options.precision != "fp32" and (error := error_with("fp32", frozenset())) <= case.tolerance:
        return {"precision": "fp32", "keep_fp32": [], "error": error}
    return None


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
