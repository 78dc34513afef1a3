"""Sequences and optionals. Tracing resolves them, so that only their tensors reach a program."""

from __future__ import annotations

from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.model import Item
from onnx2cudnn._importer.reading.files import element_type
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir import limits
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn._ir.types import BOOL, INT64, Array, require
from onnx2cudnn._util.errors import InputError


def _position(sequence: list[Value], position: int, past_end: bool = False) -> int:
    last = len(sequence) if past_end else len(sequence) - 1
    if not -len(sequence) <= position <= last:
        raise InputError(f"position {position} is out of range for a sequence of {len(sequence)}")
    return position + len(sequence) if position < 0 else position


@lowers("SequenceEmpty")
def sequence_empty(b: Tracer, *, dtype: int = 1) -> list[Value]:
    element_type(dtype)
    return []


@lowers("SequenceConstruct")
def sequence_construct(b: Tracer, first: Value, *others: Value) -> list[Value]:
    require(all(x.dtype == first.dtype for x in others), "the tensors differ in element type")
    return [first, *others]


@lowers("SequenceLength")
def sequence_length(b: Tracer, sequence: list[Value]) -> Value:
    return b.constant(len(sequence), INT64)


@lowers("SequenceAt")
def sequence_at(b: Tracer, sequence: list[Value], position: int) -> Value:
    return sequence[_position(sequence, position)]


@lowers("SequenceInsert")
def sequence_insert(
    b: Tracer, sequence: list[Value], x: Value, position: int | None = None
) -> list[Value]:
    at = len(sequence) if position is None else _position(sequence, position, past_end=True)
    return sequence_construct(b, *sequence[:at], x, *sequence[at:])


@lowers("SequenceErase")
def sequence_erase(b: Tracer, sequence: list[Value], position: int = -1) -> list[Value]:
    at = _position(sequence, position)
    return sequence[:at] + sequence[at + 1 :]


@lowers("SplitToSequence")
def split_to_sequence(
    b: Tracer, x: Value, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    axis = x.axis(axis)
    if split is not None and split.ndim:
        return b.split(x, axis, split.tolist())
    length, size = x.shape[axis], 1 if split is None else int(split)
    require(size > 0, "the size of a piece must be positive")
    limits.check_primitives(length // size)
    pieces = b.split(x, axis, (min(size, length - start) for start in range(0, length, size)))
    return pieces if keepdims or split is not None else [b.squeeze(y, axis) for y in pieces]


@lowers("ConcatFromSequence")
def concat_from_sequence(b: Tracer, sequence: Item, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, Value):  # a loop that ran as one batch gives its elements stacked
        assert b.node
        producer = b.block.producer(b.node.inputs[0])
        require(producer and producer.op_type == "Loop", "its input must be a sequence")
        if new_axis:
            return b.move_axis(sequence, 0, axis)
        axis, (count, *shape) = b.select(sequence, 0, 0).axis(axis), sequence.shape
        shape[axis] *= count
        return b.reshape(b.move_axis(sequence, 0, axis), shape)
    require(sequence, "the sequence is empty")
    assert sequence
    if new_axis:
        return b.stack(sequence, b.unsqueeze(sequence[0], 0).axis(axis))
    return b.concat(sequence, sequence[0].axis(axis))


@lowers("Optional")
def optional(b: Tracer, x: Item = None, *, type: TensorInfo | None = None) -> Item:
    return x


@lowers("OptionalHasElement")
def optional_has_element(b: Tracer, x: Item = None) -> Value:
    return b.constant(x is not None, BOOL)


@lowers("OptionalGetElement")
def optional_get_element(b: Tracer, x: Item) -> Item:
    if x is None:
        raise InputError("the optional is empty")
    return x
