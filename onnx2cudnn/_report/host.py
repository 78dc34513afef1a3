"""Says what the host does between two programs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx2cudnn._importer.model import OnnxNode
from onnx2cudnn._ir.segment import Incoming
from onnx2cudnn._report.graph import ModelGraph
from onnx2cudnn._report.phrases import some
from onnx2cudnn._report.run import HostStep

_BRANCHES = "then_branch", "else_branch"


def host_entry(step: HostStep, nodes: ModelGraph, are_real: bool) -> dict[str, Any]:
    path = step.question.path
    node = path[-1]
    reason, waits = _answering(step, nodes) if step.after.question else _driving(node, nodes)
    inputs = "these" if are_real else "made-up"
    branches = _BRANCHES if node.op_type == "If" else ()
    if len(taken := [x for x in branches if node.attributes.get(x) in nodes.entered]) == 1:
        reason += f"; on {inputs} inputs it took {taken[0]}, and the other is not shown"
    if step.dead_end:
        problem = " ".join(str(step.dead_end).split())
        reason += f"; the rest is built in a real run, as made-up inputs gave: {problem}"
    return {
        "kind": "control",
        "backend": "host",
        "ops": [str(node.op_type).lower()],
        "node": node.name,
        "nodes": [each.name for each in path],
        "op_types": [str(each.op_type) for each in path],
        "reason": reason,
        "waits": waits,
    }


def _answering(step: HostStep, nodes: ModelGraph) -> tuple[str, bool]:
    """The reason, and whether the numbers come from the GPU."""
    (*_, node), inputs = step.question
    variant, main = step.after.variant, nodes.main
    is_fed = variant.entry.block is main and all(
        isinstance(place, Incoming) and place.name in main.inputs
        for place in variant.segment.questions.values()
    )
    if not inputs:
        return f"the size of what {node.op_type} gives depends on data, so the host reads it", True
    names = some([f"'{name}'" for name in inputs], 2)
    purpose = "to choose the branch" if node.op_type == "If" else f"to set up {node.op_type}"
    return f"the host reads {'the input ' if is_fed else ''}{names} {purpose}", not is_fed


def _driving(node: OnnxNode, nodes: ModelGraph) -> tuple[str, bool]:
    def are_computed(names: Sequence[str]) -> bool:
        return any(x.fate not in ("constant", "input") for x in nodes.producers(node, names))

    if node.op_type == "If":
        reason = "the host chooses the branch, as one holds a loop or a random op"
        return reason, are_computed(node.inputs)
    if node.op_type not in ("Loop", "Scan") and not node.definition:
        return "the host runs its body apart, as that holds a loop or a random op", False
    reason = "the host launches its body for each iteration, and the report counts it once"
    waits = node.op_type == "Loop" and (are_computed(node.inputs[:2]) or _tests_a_condition(node))
    return reason, waits


def _tests_a_condition(loop: OnnxNode) -> bool:
    """Whether the body works out when to stop, rather than hand its condition on."""
    body = loop.attributes["body"]
    writer = body.producer(body.outputs[0]) if body.outputs else None
    return writer is not None and not {*body.inputs[1:2], *body.constants} >= set(writer.reads)
