"""Hands attention's operands to its kernels: its heads, its sizes and its score modifications."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2cudnn._backends.kernels.codegen.inlining import InlinedLanes
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.dims import is_symbolic
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import FLOAT32, NARROW_FLOATS

HEADERS = "attention/heads", "attention/softmax", "attention/score_mod"
HOPPER_HEADERS = "codegen/mma", "codegen/hopper", *HEADERS, "attention/ragged"

_POSITION = "batch", "head", "row", "key"
_SHIFT = 8  # elements: the stride of a ragged map's third axis
_LARGEST_QUICK_CAP = 256  # the quick tanh is off by 2e-7 of the cap, however small the score


def heads_of(source: Source, x: Value) -> str:
    qualifier = "" if x in source.partition.outputs else "const "
    strides = ", ".join(map(source.size, x.layout.strides[:3]))
    return f"Heads<{qualifier}{c_type(x.layout.dtype)}>{{{source.pointer(x)}, {strides}}}"


def sizes_of(source: Source, keys: int | None = None) -> str:
    node = source.partition.nodes[-1]
    assert isinstance(node.op, ops.Attention)
    q, k, *_ = node.inputs
    sizes = q.shape[1], q.shape[1] // k.shape[1], q.shape[2], keys or k.shape[2]
    sequences = source.pointer(node.inputs[-1]) if node.op.packed else "nullptr"
    return f"Sizes{{{', '.join(f'int({source.size(size)})' for size in sizes)}, {sequences}}}"


def write_function(
    source: Source,
    name: str,
    expression: ops.Expression,
    operands: Sequence[Value],
    width: int = 1,
    window: int = 0,
) -> str:
    """Writes a lambda that gives the expression at `width` adjacent keys. With no operands, 0."""
    position = ", ".join(f"Index {axis}" for axis in _POSITION)
    with source.block(f"auto {name} = [&](float (&result)[{width}], {position})", "};"):
        lanes, terms = InlinedLanes(source, _POSITION, 3, width), list(operands)
        for op, taken in expression.steps:
            terms.append(term := Node(op, [terms[i] for i in taken]).output)
            lanes.known[term] = lanes.compute(term)
        lanes.assign("result", f"{lanes.get(terms[-1])}[l]" if terms else "0")
        if window:
            lanes.assign("result", f"key + l > row - {source.size(window)} ? result[l] : HIDDEN")
    return name


def score_mod(source: Source, lanes: int = 1) -> str:
    """A `ScoreMod`, as score_mod.cuh has it."""
    node = source.partition.nodes[-1]
    op = node.op
    assert isinstance(op, ops.Attention)
    *_, mask, spans, sinks = op.operands(node.inputs)
    form = {
        "causal": op.causal,
        "capped": op.cap != 0,
        "exact_cap": op.cap > _LARGEST_QUICK_CAP or node.output.layout.dtype == FLOAT32,
        "masked": bool(mask or op.window),
        "mask_lanes": lanes,
        "raw_mask": op.raw_mask,
        "has_spans": op.has_spans,
        "varies_by_query": mask_varies_by_query(node),
        "has_window": op.window > 0,
        "has_sinks": op.has_sinks,
        "packed": op.packed,
        "zeroes_empty_rows": op.empty_rows == "zero",
    }
    source.constants("ScoreForm", form)
    arguments = (
        write_function(source, "mask", op.mask, mask, lanes, op.window),
        write_function(source, "sink", ops.Expression(), [sinks] if sinks else []),
        heads_of(source, spans) if spans else "{}",
        *(source.number(x, FLOAT32) for x in (op.scale, op.cap)),
    )
    return f"score_mod<ScoreForm>({', '.join(arguments)})"


def mask_lanes(source: Source) -> int:
    """How many adjacent keys a mask is computed for at once, by a thread that holds pairs."""
    keys = source.partition.nodes[-1].inputs[1].shape[2]
    return 2 if source.specialised and keys % 2 == 0 else 1


def mask_varies_by_query(node: Node) -> bool:
    assert isinstance(node.op, ops.Attention)
    mask = node.op.operands(node.inputs).mask
    return node.op.window > 0 or any(x.rank and x.shape[2] != 1 for x in mask)


def ragged_heads(source: Source, x: Value, columns: int, rows: int) -> str:
    """A `RaggedHeads`, as ragged.cuh has it, for boxes of so many columns and rows."""
    size, most, pitch = source.size, source.partition.most(x.shape[2]), _pitch(source.partition, x)
    sizes, box = (x.shape[3], most, 1 << 31), (columns, rows, 1)
    map = source.tensor_map(x, TensorMap(sizes, (pitch, _SHIFT), box, origin=-most * pitch))
    numbers = (
        f"{size(most)} - {size(x.shape[2])}",
        f"{size(x.shape[2])} * {size(pitch // _SHIFT)}",
        *(f"{size(stride)} / {_SHIFT}" for stride in x.layout.strides[:2]),
        size(pitch // _SHIFT),
    )
    return f"RaggedHeads{{{map}, {', '.join(f'int({number})' for number in numbers)}}}"


def _pitch(partition: Partition, x: Value) -> int:
    pitch = x.layout.strides[2]
    return (partition.bucket.settled(pitch) if partition.bucket else pitch) or _SHIFT


def why_not_on_wgmma(partition: Partition) -> Declined | None:
    node = partition.nodes[-1]
    assert isinstance(node.op, ops.Attention)
    if node.output.layout.dtype not in NARROW_FLOATS:
        return Declined("it multiplies only 16-bit floats")
    if not node.op.scale > 0:
        return Declined("the scale is not positive")
    if is_symbolic(_pitch(partition, x) for x in (*node.inputs[:3], node.output)):
        return Declined("the distance from one row to the next varies, and TMA needs it fixed")
    return None
