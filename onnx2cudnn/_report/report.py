"""What runs at each inference, and why."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from onnx2cudnn._ir.dims import Sizes
from onnx2cudnn._ir.layout import BUFFER_ALIGNMENT
from onnx2cudnn._ir.types import round_up
from onnx2cudnn._report.html import as_html
from onnx2cudnn._report.text import as_text
from onnx2cudnn._runtime.survey import HostStep
from onnx2cudnn._runtime.variants import Variant
from onnx2cudnn._specialise.choice import Step
from onnx2cudnn._specialise.program import Program

_FORMAT = 1


class Report:
    """Prints as a table. `to_dict` gives the same in full, ready for JSON, and `to_html` a page."""

    __module__ = "onnx2cudnn"

    def __init__(
        self,
        parts: Sequence[Program | HostStep],
        precision: str,
        predicted: bool,
        measured: Mapping[Step, Mapping[str, float]] = MappingProxyType({}),
        variants: Collection[Variant] = (),
    ) -> None:
        self._parts, self._precision, self._predicted = parts, precision, predicted
        self._measured = measured
        self._sizes = {x.program: x.sizes for x in variants if x.program and x.sizes}
        self._buckets, self._pins = _buckets(variants), _pins(variants)

    def to_dict(self) -> dict[str, Any]:
        entries = (
            entry
            for part in self._parts
            for entry in _entries(part, self._predicted, self._measured, self._sizes)
        )
        return {
            "format": _FORMAT,
            "precision": self._precision,
            "predicted": self._predicted,
            "buckets": [*map(dict, self._buckets)],
            "pinned": [*map(dict, self._pins)],
            "partitions": [{"id": number, **entry} for number, entry in enumerate(entries)],
            "memory": _memory([part for part in self._parts if isinstance(part, Program)]),
        }

    def to_html(self, title: str = "Partition report") -> str:
        """One page with the graph, the arena and any times. It needs no other file or network."""
        return as_html(self.to_dict(), self._parts, title)

    def __str__(self) -> str:
        return as_text(self.to_dict())


def step_id(parts: Sequence[Program | HostStep], step: Step) -> int:
    """The `id` that a report on `parts` gives to `step`."""
    return [
        s for part in parts for s in (part.steps if isinstance(part, Program) else [part])
    ].index(step)


def _entries(
    part: Program | HostStep,
    predicted: bool,
    measured: Mapping[Step, Mapping[str, float]],
    sizes: Mapping[Program, Sizes],
) -> Iterator[dict[str, Any]]:
    if isinstance(part, HostStep):
        node = part.node
        yield {
            "kind": "control",
            "backend": "host",
            "ops": [node.op_type.lower()],
            "nodes": [node.name],
            "reason": part.reason,
        }
        return
    for step in part.steps:
        nodes, result = step.partition.nodes, step.partition.outputs[-1]
        entry: dict[str, Any] = {
            "kind": step.partition.kind,
            "backend": step.backend,
            "ops": [node.op.name for node in nodes],
            "nodes": list(dict.fromkeys(origin for node in nodes for origin in node.origins)),
            "reason": _reason(step),
            "input_dtypes": _input_dtypes(step),
            "dtype": str(result.layout.dtype),
            "shape": list(sizes[part].shape(result.shape) if part in sizes else result.shape),
            "declined": dict(step.declined),
        }
        if step.serves:
            entry |= {"serves": step.serves, "symbolic_shape": [*map(str, result.shape)]}
        if not predicted:
            entry |= {"engine": step.plan.engine, "workspace_bytes": step.plan.workspace_bytes}
        yield {**entry, **measured.get(step, {})}


def _buckets(variants: Collection[Variant]) -> list[dict[str, Any]]:
    found: dict[tuple[str, int, int], None] = {}
    for variant in variants:
        if (general := variant.general) and (sizes := variant.sizes):
            for symbol in general.used_symbols:
                found[general.scope.names[symbol], *sizes.bucket.ranges[symbol]] = None
    return [{"size": name, "least": least, "most": most} for name, least, most in found]


def _pins(variants: Collection[Variant]) -> list[dict[str, Any]]:
    found = dict.fromkeys(
        (str(n), pin.cause, pin.reason) for x in variants for n, pin in x.pins.items()
    )
    return [{"size": name, "node": cause, "reason": reason} for name, cause, reason in found]


def _input_dtypes(step: Step) -> list[str]:
    """As the main op's operands are stored, or else those of the whole step."""
    partition = step.partition
    anchor = partition.anchor
    operands = anchor.inputs if anchor and not partition.prologue else partition.inputs
    return [str(x.layout.dtype) for x in operands if x in partition.inputs]


def _reason(step: Step) -> str:
    if why := step.partition.why_not_attention:
        return f"not fused as attention: {why}; {step.reason}"
    why = step.partition.why_not_8_bit
    parts = why and f"not in 8 bits: {why}", step.partition.kept, step.reason
    return "; ".join(str(part) for part in parts if part)


def _memory(programs: Sequence[Program]) -> dict[str, int]:
    weights = {weight for program in programs for weight in program.weights()}
    buffers = [lifetime for program in programs for lifetime in program.memory.lifetimes.values()]
    return {
        "weights_bytes": sum(constant.size * layout.dtype.itemsize for constant, layout in weights),
        "arena_bytes": max((program.memory.arena_bytes for program in programs), default=0),
        "unshared_bytes": sum(round_up(buffer.nbytes, BUFFER_ALIGNMENT) for buffer in buffers),
        "workspace_bytes": max(
            (step.plan.workspace_bytes for p in programs for step in p.steps), default=0
        ),
    }
