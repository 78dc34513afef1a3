"""A step at its addresses, as data that any device can carry out."""

from __future__ import annotations

from typing import NamedTuple

from onnx2cudnn._program.plan import Plan

# In place of a tensor's number: memory that is no part of an arena, and stands in for any value.
WHOLE = -1


class Span(NamedTuple):
    """An operand whose first element is at `address`, within `nbytes` from `start`.

    `tensor` numbers the stored value that those bytes must hold. Views of one value share it.
    """

    address: int
    start: int
    nbytes: int
    tensor: int


class Launch(NamedTuple):
    """A plan with its operands' addresses. Those are `reads`, and then `writes`."""

    title: str
    plan: Plan
    reads: tuple[Span, ...]
    writes: tuple[Span, ...]
    workspace: Span
    backwards: bool = False  # whether it works from the end of its tensors to their start
    sizes: Span | None = None  # the table of true sizes, if it reads that
    barrier: bool = False  # whether all earlier work must have ended before it starts
    live: Span | None = None  # the count of its partition's live rows, as an int32
    tensor_maps: int = 0  # the address in `sizes` of its plan's `sized_maps`

    @property
    def addresses(self) -> list[int]:
        return [span.address for span in (*self.reads, *self.writes)]
