"""The report's entry for each partition."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from onnx2cudnn._backends import cudnn
from onnx2cudnn._backends.cudnn.plans import spelling_of
from onnx2cudnn._backends.cudnn.translation import Translation, spellings
from onnx2cudnn._backends.effort import GENERIC
from onnx2cudnn._backends.family import Request
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._plan.prefix import at_capacity
from onnx2cudnn._report.copies import cause_of_copy
from onnx2cudnn._report.host import host_entry
from onnx2cudnn._report.phrases import dimensions, format_bytes
from onnx2cudnn._report.run import HostStep, Run
from onnx2cudnn._report.scores import stored_mask, why_not_attention
from onnx2cudnn._report.stretch import Stretch
from onnx2cudnn._report.subject import Subject
from onnx2cudnn._runtime.dry_run import RunPath
from onnx2cudnn._runtime.profile import count_bytes, count_flops

Measured: TypeAlias = Mapping[Step, Mapping[str, float]]

_ENDS, _IS_OUTPUT = "ends here: ", "its result is an output"
# Compiling knows one norm, whose axes differ. A user knows these.
_NORMS = {
    "InstanceNormalization": "instancenorm",
    "GroupNormalization": "groupnorm",
    "com.microsoft.GroupNorm": "groupnorm",
    "com.microsoft.SkipGroupNorm": "groupnorm",
}


def entries(run: Run, subject: Subject, measured: Measured) -> list[dict[str, Any]]:
    def unnumbered() -> Iterator[dict[str, Any]]:
        for part in run.parts:
            if isinstance(part, HostStep):
                yield host_entry(part, run.nodes, subject.has_real_inputs)
            else:
                for step in part.program.steps:
                    yield {**_entry(step, part, subject), **measured.get(step, {})}

    return [{"id": number, **entry} for number, entry in enumerate(unnumbered())]


def entry_for(step: Step, run_path: RunPath, subject: Subject) -> dict[str, Any]:
    stretch = next(each for each in Run(run_path, step).stretches if step in each.program.steps)
    number = stretch.first_id + stretch.program.steps.index(step)
    return {"id": number, **_entry(step, stretch, subject)}


def _entry(step: Step, stretch: Stretch, subject: Subject) -> dict[str, Any]:
    partition, sizes = step.partition, stretch.variant.sizes
    result = max(reversed(partition.outputs), key=lambda y: math.prod(stretch.shape(y)))
    operands = _main_operands(partition)
    names = list(dict.fromkeys(name for node in partition.nodes for name in node.origins))
    leading = partition.anchor or next((x for x in partition.nodes if x.origins), None)
    cause = cause_of_copy(partition, stretch)
    known_by = cause.node if cause else leading and stretch.origin(leading)
    if is_nameless := not (known_by or names):  # as the passes made it, such as attention's mask
        known_by = stretch.first_user(result)
    exact = partition.with_sizes(sizes.of) if sizes else partition
    is_norm = leading and partition.kind == leading.op.name == "layernorm"
    entry: dict[str, Any] = {
        "kind": _op_name(leading, stretch) if leading and is_norm else partition.kind,
        "backend": step.backend,
        "ops": [_op_name(node, stretch) for node in partition.nodes],
        "node": known_by.name if known_by else next(iter(names), None),
        "nodes": names,
        "op_types": [stretch.named[x].op_type if x in stretch.named else "" for x in names],
        "reason": _reason(step, stretch),
        "input_dtypes": [str(x.layout.dtype) for x in operands],
        "input_shapes": [list(stretch.shape(x)) for x in operands],
        "dtype": str(result.layout.dtype),
        "shape": list(stretch.shape(result)),
        "flops": count_flops(exact),
        "bytes": count_bytes(exact),
        "helper": cause.helper if cause else is_nameless,
        "declined": dict(step.declined),
    }
    if cause:
        entry["why_copied"] = cause.reason
    if why := why_not_attention(partition, stretch):
        entry["why_not_attention"] = re.sub("^that ", "fused attention ", why)
    if why := _why_large(step, stretch):
        entry["why_large"] = why
    if why := _why_wider(partition):
        entry["why_wider"] = why
    if step.serves:
        entry |= {"serves": step.serves, "symbolic_shape": [*map(str, result.shape)]}
    if not subject.predicted:
        entry |= {"engine": step.plan.engine, "workspace_bytes": step.plan.workspace_bytes}
    return entry | _as_cudnn_graph(step, stretch, subject)


def _as_cudnn_graph(step: Step, stretch: Stretch, subject: Subject) -> dict[str, Any]:
    """The operations that cuDNN gets, or would get, for the partition."""
    bucket = stretch.program.bucket
    partition = at_capacity(step.partition, bucket) if bucket else step.partition
    if not partition or partition.group not in (None, cudnn.FUSED.group) or partition.kind == "rnn":
        return {}
    request = Request(partition, subject.target, subject.options, GENERIC)
    if cudnn.FUSED.supports(request):
        return {}
    graph = Translation(partition, spelling_of(step.plan) or spellings(request)[0]).graph
    return {"cudnn_graph": [op.name for op in graph._operations]}


def _why_large(step: Step, stretch: Stretch) -> str | None:
    """Says what it stores or reads that is out of proportion to the model's other tensors."""
    partition = step.partition

    def described(x: Value) -> str:
        nbytes = math.prod(stretch.shape(x)) * x.layout.dtype.itemsize
        return f"{dimensions(stretch.shape(x))}, {format_bytes(nbytes)}"

    if mask := stored_mask(partition):
        return f"its mask is stored for each query and key: {described(mask)}"
    if why_not_attention(partition, stretch):
        return f"its weights are stored for each query and key: {described(partition.outputs[-1])}"
    if (giant := stretch.giant) and giant in (y.buffer for y in partition.outputs):
        return f"its result dwarfs every other tensor: {described(giant)}"
    return None


def _main_operands(partition: Partition) -> list[Value]:
    """Those of the main op, where it reads them from memory, or else those of the whole step."""
    anchor = partition.anchor
    operands = anchor.inputs if anchor and not partition.prologue else partition.inputs
    return [x for x in operands if x in partition.inputs]


def _op_name(node: Node, stretch: Stretch) -> str:
    if node.op.name != "layernorm" or not (origin := stretch.origin(node)):
        return node.op.name
    name = _NORMS.get(origin.op_type, "layernorm")
    return (
        "groupnorm"
        if name == "instancenorm" and _groups_channels(node.inputs[0], stretch)
        else name
    )


def _groups_channels(x: Value, stretch: Stretch) -> bool:
    """PyTorch exports a group norm as an instance norm of its input, reshaped into groups."""
    if not isinstance(x.op, ops.Reshape) or min(x.rank, x.source.rank) < 2:
        return False
    (batch, groups, *_), (source_batch, channels, *_) = map(stretch.shape, (x, x.source))
    return batch == source_batch and channels > groups and not channels % groups


def _why_wider(partition: Partition) -> str:
    """Why its product has more bits than the session's precision, or than its operands."""
    why = partition.why_not_8_bit
    return "; ".join(str(x) for x in (why and f"not in 8 bits: {why}", partition.kept) if x)


def _reason(step: Step, stretch: Stretch) -> str:
    partition = step.partition
    own, ends, ending = step.reason.partition(_ENDS)
    readers = [reader for y in partition.outputs for reader, _ in stretch.reads_of(y)]
    if ending == _IS_OUTPUT:
        ending = _why_given_out(partition, stretch)
    reason = _renamed(own, partition.nodes, stretch) + ends + _renamed(ending, readers, stretch)
    why = why_not_attention(partition, stretch)
    first = f"not fused as attention: {why}" if why else _why_wider(partition)
    return "; ".join(filter(None, (first, reason)))


def _renamed(reason: str, nodes: Sequence[Node], stretch: Stretch) -> str:
    norm = next((node for node in nodes if node.op.name == "layernorm"), None)
    return reason.replace("layernorm", _op_name(norm, stretch)) if norm else reason


def _why_given_out(partition: Partition, stretch: Stretch) -> str:
    """Compiling sees one segment, to which all that leaves it is an output."""
    roles = {role for y in partition.outputs for role in stretch.roles_of(y)}
    if "output" in roles:
        return _IS_OUTPUT
    if "host" in roles:
        return "the host reads its result"
    variant = stretch.variant
    if variant.segment.end == len(variant.entry.block.nodes):
        return "its result leaves the body"
    return "its result is read in a later segment"
