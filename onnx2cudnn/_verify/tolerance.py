"""Whether a tensor is near enough to its reference, as a whole and in each element."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context

import numpy as np

from onnx2cudnn._ir.options import Precision
from onnx2cudnn._ir.types import BFLOAT16, FLOAT16, FLOATS, Array
from onnx2cudnn._verify.comparison import Difference, difference

_USUAL: dict[Precision, float] = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
_ATOL_PER_RTOL = 5  # at a scale of 1. Right results of the published models need up to 4.
_NOISE_MARGIN = 8
_SMALLEST_SLICE = 4  # elements; fewer can all be small by chance


def usual_tolerance(precision: Precision, outputs: Mapping[str, Array]) -> float:
    """A model's own 16-bit outputs are no more exact than their type."""
    own = {FLOAT16: _USUAL["fp16"], BFLOAT16: _USUAL["bf16"]}
    return max([_USUAL[precision], *(own.get(y.dtype, 0) for y in outputs.values())])


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    value: float
    reference: float


@dataclass(frozen=True)
class Elements:
    """How single elements compare. `worst`, if any, uses the greatest `share` of its tolerance."""

    wrong: int = 0
    worst: Element | None = None
    share: float = 0
    rtol: float = 0
    passing_atol: float = 0  # together with `rtol`


@dataclass(frozen=True)
class Finding:
    """How a tensor compares. `share` is how much tolerance it, or its worst element, uses."""

    whole: Difference
    elements: Elements
    passed: bool
    share: float


@dataclass(frozen=True)
class Tolerance:
    """The limits on error. `usual` goes with the precision, and the others are the user's."""

    usual: float
    whole: float | None = None
    atol: float | None = None
    rtol: float | None = None

    @property
    def largest_error(self) -> float:
        return self.usual if self.whole is None else self.whole

    @property
    def has_element_limits(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def judge(self, got: Array, expected: Array) -> Finding:
        whole, limit = difference(got, expected), self.largest_error
        elements = Elements() if whole.problem else self._elements(got, expected)
        share = max(float(_share(np.float64(whole.error), limit)), elements.share)
        return Finding(whole, elements, whole.error <= limit and not elements.wrong, share)

    def judge_all(
        self, got: Mapping[str, Array], expected: Mapping[str, Array]
    ) -> dict[str, Finding]:
        """One for each expected output."""
        missing = Difference(math.inf, problem="the model gave no such output")
        absent = Finding(missing, Elements(), passed=False, share=math.inf)
        return {
            name: self.judge(got[name], y) if name in got else absent
            for name, y in expected.items()
        }

    def passing_whole(self, got: Array, expected: Array) -> float:
        """The least `whole` that passes. It counts the limits of elements where it loosens them."""
        needed = difference(got, expected).error
        if needed < math.inf and got.dtype in FLOATS and not self.has_element_limits:
            elements = Tolerance(self.usual)._elements(got, expected)
            if elements.wrong:
                needed = max(needed, self.usual * elements.share * (1 + 1e-9))
        return rounded_up(needed)

    def _elements(self, got: Array, expected: Array) -> Elements:
        with np.errstate(over="ignore", invalid="ignore"):
            gaps, magnitudes = _gaps_and_magnitudes(got, expected)
            if not gaps.any():
                return Elements(rtol=self.rtol or 0)
            atol, rtol = self._limits(gaps, magnitudes, got.dtype in FLOATS)
            beyond_rtol = gaps - rtol * magnitudes
            shares = _share(gaps, atol + rtol * magnitudes)
        at = np.unravel_index(np.where(shares == shares.max(), gaps, -1).argmax(), gaps.shape)
        return Elements(
            wrong=int(np.count_nonzero(beyond_rtol > atol)),
            worst=Element(tuple(map(int, at)), got[at].item(), expected[at].item()),
            share=float(shares[at]),
            rtol=rtol,
            passing_atol=rounded_up(float(beyond_rtol.max(initial=0))),
        )

    def _limits(self, gaps: Array, magnitudes: Array, floats: bool) -> tuple[Array | float, float]:
        """The absolute and the relative one."""
        if floats:
            factor = max(1, self.largest_error / self.usual)
            atol = factor * _usual_atol(gaps, magnitudes, self.usual)
            rtol = max(self.usual, self.largest_error) if self.rtol is None else self.rtol
            return (atol if self.atol is None else self.atol), rtol
        if self.whole is not None and not self.has_element_limits:
            return math.inf, 0  # the user has said what share of the integers may differ
        return self.atol or 0, self.rtol or 0


def _gaps_and_magnitudes(got: Array, expected: Array) -> tuple[Array, Array]:
    """An inf or NaN that is in its right place counts as an exact zero."""
    values, references = got.astype(np.float64), expected.astype(np.float64)
    gaps = np.abs(values - references)
    if got.dtype in FLOATS:
        gaps = np.where(np.isfinite(references), gaps, 0)
    else:  # large integers that differ may be equal as doubles
        gaps = np.where(got != expected, np.fmax(gaps, 1), 0)
    return gaps, np.where(np.isfinite(references), np.abs(references), 0)


def _usual_atol(gaps: Array, magnitudes: Array, rtol: float) -> Array:
    """A small result of large terms carries their rounding. A score among pixel counts does not.

    So an element is allowed more than at a scale of 1 only as far as its row, column and channel
    all hold large values, and the elements that are right show rounding of that size.
    """
    peak = magnitudes.max() or 1.0
    scale = np.asarray(peak)
    for axis, length in enumerate(magnitudes.shape):
        if magnitudes.size >= length * _SMALLEST_SLICE:
            others = tuple(other for other in range(magnitudes.ndim) if other != axis)
            scale = np.minimum(scale, magnitudes.max(others, keepdims=True))
    noise = gaps.max(initial=0, where=gaps <= rtol * magnitudes)
    unit = _ATOL_PER_RTOL * rtol
    earned = np.minimum(unit * scale, _NOISE_MARGIN * noise)
    return np.asarray(np.maximum(earned, unit * min(peak, 1)))


def _share(taken: Array | np.float64, allowed: Array | float) -> Array:
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.nan_to_num(taken / allowed, nan=0, posinf=math.inf)


def rounded_up(number: float) -> float:
    """To two digits."""
    return float(Context(2, ROUND_CEILING).create_decimal(repr(number)))
