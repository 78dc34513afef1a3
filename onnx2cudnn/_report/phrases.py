"""Amounts, shapes and lists as the report words them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

# An object of the report's JSON.
Record: TypeAlias = Mapping[str, Any]


def _in_units(amount: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.2f} {units[-1]}"


def format_bytes(count: float) -> str:
    return _in_units(count, ("B", "kB", "MB", "GB"))


def format_flops(count: float) -> str:
    return _in_units(count, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def format_seconds(seconds: float) -> str:
    return _in_units(seconds * 1e6, ("us", "ms", "s"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def short_types(text: str) -> str:
    """`f16` for `float16`, and so on."""
    return re.sub(r"float8_|(?<=f)loat|(?<=u)int|(?<=i)nt", "", text)


def dimensions(shape: Iterable[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def shapes_of(partition: Record) -> str:
    """Its operands' and its result's, as in `8x384, 384x10 > 8x10`."""
    if "shape" not in partition:
        return "-"
    operands = [*map(dimensions, partition["input_shapes"])]
    if len(operands) > 2:
        operands = [*dict.fromkeys(operands)]
    return f"{some(operands, 3)} > {dimensions(partition['shape'])}".lstrip()


def ops_of(partition: Record) -> str:
    names = partition["ops"]
    return " + ".join(names if len(names) <= 8 else [*names[:6], f"{len(names) - 6} more"])
