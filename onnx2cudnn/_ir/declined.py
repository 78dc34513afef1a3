"""The answer of a rule or a backend that does not apply."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Declined:
    """`reason` is a phrase for the report."""

    reason: str


class NotEightBit(Declined):
    """Why a product of quantised operands stays in floats."""
