"""Puts the comparison, the fault and the remedy together, as the JSON in docs/verify.md."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from onnx2cudnn._api.archive import given_options
from onnx2cudnn._api.inputs import flattened
from onnx2cudnn._api.session import Session
from onnx2cudnn._compile.analysis.precision import nodes_within
from onnx2cudnn._ir.options import Precision
from onnx2cudnn._ir.types import Array
from onnx2cudnn._report.partitions import entry_for
from onnx2cudnn._report.subject import Subject
from onnx2cudnn._verify import remedy, shadow
from onnx2cudnn._verify.comparison import difference
from onnx2cudnn._verify.tolerance import Element, Finding, Tolerance


@dataclass(frozen=True)
class Case:
    """What is verified. `model` is the path that `session` was opened from."""

    model: str
    session: Session
    inputs: Mapping[str, Any]
    expected: Mapping[str, Array]
    tolerance: Tolerance

    def findings(self, outputs: Mapping[str, Array]) -> dict[str, Finding]:
        return self.tolerance.judge_all(outputs, self.expected)


def settled_outputs(session: Session, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """On a GPU, those of a second run, which is the CUDA graph that serves all later ones."""
    if session.device != "cpu":
        session.run(inputs)
    return flattened(session.run(inputs))


def compare(case: Case, outputs: Mapping[str, Array]) -> list[dict[str, Any]]:
    rows = []
    for name, found in case.findings(outputs).items():
        whole, elements = found.whole, found.elements
        measured: dict[str, Any] = {
            "error": _finite(whole.error),
            "largest_difference": _finite(whole.largest),
            "passing_tolerance": None,
            "passing_atol": _finite(elements.passing_atol),
            "passing_rtol": elements.rtol,
            "wrong_elements": elements.wrong,
            "worst_element": _element(elements.worst),
        }
        if whole.problem:
            measured = dict.fromkeys(measured)
        else:
            passing = case.tolerance.passing_whole(outputs[name], case.expected[name])
            measured["passing_tolerance"] = _finite(passing)
        problem = whole.problem or None
        rows.append({"name": name, "passed": found.passed, **measured, "problem": problem})
    return rows


def follow(case: Case, outputs: Mapping[str, Array]) -> shadow.Trace:
    """Follows the error of whole tensors where that failed, and else single elements."""
    tolerance, limit = case.tolerance, case.tolerance.largest_error
    by_whole = any(found.whole.error > limit for found in case.findings(outputs).values())

    def is_wrong(array: Array, exact: Array) -> bool:
        if by_whole:
            return difference(array, exact).error > limit
        return not tolerance.judge(array, exact).passed

    return shadow.trace(case.session, case.inputs, is_wrong)


def locate(case: Case, trace: shadow.Trace) -> dict[str, Any]:
    """Blames only what the wrong outputs depend on: a mask, for one, overflows harmlessly."""
    wrong = [name for name, found in case.findings(trace.outputs).items() if not found.passed]
    if not wrong:
        return {"kind": "unsteady"}
    if not (culprit := shadow.first([*map(trace.culprits.get, wrong), trace.decision])):
        return {"kind": "elsewhere"}
    return {
        "kind": culprit.fault,
        "partition": entry_for(
            culprit.step, trace.run_path, Subject.of(case.session._engine, None, {}, None)
        ),
        "stored_as": str(culprit.value.layout.dtype),
        "exact_peak": culprit.peak,
        "error": _finite(culprit.error),
        "input_error": _finite(culprit.inherited),
        "largest_difference": _finite(culprit.largest),
    }


def suggest(
    case: Case, trace: shadow.Trace, announce: Callable[[str], None]
) -> dict[str, Any] | None:
    """Options under which a new session on the same device has passed."""
    options, device = case.session._options, case.session.device
    trials = itertools.count(1)

    @functools.cache
    def findings_with(precision: Precision, added: frozenset[str]) -> list[Finding]:
        announce(f"trial {next(trials)}: {precision}, keeping {len(added)} more in fp32")
        trial = given_options(options)
        trial.update(precision=precision, keep_fp32=added.union(options.keep_fp32))
        with Session(
            case.model, device=device, memory_limit=case.session._memory_limit, **trial
        ) as session:
            return [*case.findings(settled_outputs(session, case.inputs)).values()]

    def within(share: float, added: frozenset[str]) -> bool:
        return all(x.passed and x.share <= share for x in findings_with(options.precision, added))

    nodes = [node.name for node in nodes_within(case.session._model.main) if not node.blocks]
    ranked = remedy.suspects(trace.readings, set(nodes).difference(options.keep_fp32))
    # Any change reshuffles the rounding, so a set that only just passes may do so by luck.
    for share in (0.5, 1):
        if added := remedy.shortest_remedy(ranked, functools.partial(within, share)):
            in_order = [name for name in dict.fromkeys(nodes) if name in added]
            return {
                "precision": options.precision,
                "keep_fp32": [*options.keep_fp32, *in_order],
                "error": _worst_error(findings_with(options.precision, frozenset(added))),
            }
    if options.precision != "fp32":
        findings = findings_with("fp32", frozenset())
        if all(x.passed for x in findings):
            return {"precision": "fp32", "keep_fp32": [], "error": _worst_error(findings)}
    return None


def _worst_error(findings: Iterable[Finding]) -> float:
    return max((found.whole.error for found in findings), default=0)


def _element(element: Element | None) -> dict[str, Any] | None:
    if element is None:
        return None
    return {
        "index": list(element.index),
        "value": element.value,
        "reference": _finite(element.reference),
    }


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
