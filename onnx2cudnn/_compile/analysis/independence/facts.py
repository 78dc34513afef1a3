"""What the independence analysis knows of each value.

One symbolic size counts the *rows*: a batch's samples, say, or a sequence's tokens. A value is
either `Separable` into those rows, or has a `Dependence` between them.
"""

from __future__ import annotations

import enum
from typing import NamedTuple, TypeAlias

from onnx2cudnn._ir import polynomials
from onnx2cudnn._ir.dims import Dim, symbols_in
from onnx2cudnn._ir.types import Shape


class Rows(NamedTuple):
    """Where a tensor keeps its rows: index `i` of `axis` belongs to row `i // inner % count`.

    So batch x heads has an `inner` of heads, and tokens x batch has one of 1. It is None where the
    axis is one broadcast element, which any grouping suits.
    """

    axis: int
    inner: int | None
    alike: bool = False  # whether all rows hold the same numbers


class Integers(NamedTuple):
    """Each element is `per_row * row + period * count * k + offset`.

    `row` is the number of the element's row. `k` and `offset` follow from that row's data alone,
    with `abs(period * k) <= reach` and `low <= offset <= high`. An index into flattened rows has
    this form.
    """

    low: int
    high: int
    per_row: int = 0
    period: int = 0
    reach: int = 0
    origin: str = ""  # the node that brought in the row's number or the count

    @property
    def is_positional(self) -> bool:
        """Whether it changes with a row's place among the others, or with their count."""
        return bool(self.per_row or self.period)

    @property
    def exactly(self) -> int | None:
        return self.low if self.low == self.high and not self.is_positional else None


class Separable(NamedTuple):
    """Each row's part is what that row alone would give, but for positional `integers`.

    With no `rows`, all rows share the value, as they do a weight.
    """

    rows: Rows | None = None
    integers: Integers | None = None

    @property
    def is_positional(self) -> bool:
        return self.integers is not None and self.integers.is_positional


class Certainty(enum.IntEnum):
    """How sure it is that rows are mixed. Where several dependences meet, the surest stands."""

    UNLESS_UNDONE = enum.auto()  # rows were moved or numbered, which a later node may reverse
    UNKNOWN = enum.auto()
    CERTAIN = enum.auto()


class Dependence(NamedTuple):
    """The node through which one row may affect another, and what that node does."""

    certainty: Certainty
    node: str
    reason: str


Fact: TypeAlias = Separable | Dependence


class NotSeparable(Exception):
    """Raised by a rule whose node makes a `Dependence`."""

    def __init__(self, certainty: Certainty, reason: str) -> None:
        self.certainty, self.reason = certainty, reason


def ratio(dividend: int, divisor: int) -> int | None:
    """The quotient, if the division is exact for every value of the symbols."""
    symbolic = next((x for x in (dividend, divisor) if isinstance(x, Dim)), None)
    if symbolic is None:
        return None if not divisor or dividend % divisor else dividend // divisor
    above, below = (
        x.terms if isinstance(x, Dim) else polynomials.constant(x) for x in (dividend, divisor)
    )
    quotient = polynomials.divide(above, below) if below else None
    return None if quotient is None else symbolic.scope.size(quotient)


class RowCount:
    """The symbol that counts the rows, and how other sizes relate to it."""

    def __init__(self, size: Dim) -> None:
        self.size = size
        (self.symbol,) = size.symbols

    def affects(self, *sizes: object) -> bool:
        return self.symbol in symbols_in(sizes)

    def per_row(self, size: int) -> int | None:
        """`size` for each row, if it is in proportion to their count."""
        share = ratio(size, self.size)
        return None if share is None or self.affects(share) else share

    def axes_of(self, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if self.affects(size)]

    def broadcast_rows(self, shape: Shape) -> Rows | None:
        """The rows of a shared value that is broadcast to `shape`."""
        if not (axes := self.axes_of(shape)):
            return None
        return Rows(axes[0], 1 if shape[axes[0]] == self.size else None, alike=True)
