"""Einstein summation, as matrix products from left to right."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from onnx2cudnn._importer.lowerings.registry import lowers
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import Shape, require

# A letter, or the place of an axis in the ellipsis, counted from its end.
Label: TypeAlias = str | int


class _Term(NamedTuple):
    value: Value
    labels: list[Label]

    def sizes(self, labels: Sequence[Label]) -> Shape:
        return tuple(self.value.shape[self.labels.index(label)] for label in labels)

    def arranged(self, b: Tracer, *groups: Sequence[Label]) -> Value:
        """With one axis for each group of labels."""
        moved = b.transpose(self.value, (self.labels.index(x) for group in groups for x in group))
        return b.reshape(moved, (math.prod(self.sizes(group)) for group in groups))


def _labels(text: str, unnamed: int) -> list[Label]:
    require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text), f"'{text}' is not a term")
    before, ellipsis, after = text.partition("...")
    return [*before, *(range(-unnamed, 0) if ellipsis else ()), *after]


def _diagonal(b: Tracer, term: _Term) -> _Term:
    """Takes the diagonal over each label that repeats."""
    x, labels = term
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first, second = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        size, others = x.shape[first], [i for i in range(x.rank) if i not in (first, second)]
        require(size == x.shape[second], f"the axes named '{repeated}' differ in size")
        x = b.transpose(x, (*others, first, second))
        x = b.slice(
            b.reshape(x, (*x.shape[:-2], size * size)), len(others), range(0, size * size, size + 1)
        )
        labels = [*(labels[axis] for axis in others), repeated]
    return _Term(x, labels)


def _summed(b: Tracer, term: _Term, needed: Sequence[Label]) -> _Term:
    """Sums over the labels that are not needed, and drops axes of size 1, which broadcast."""
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed or x.shape[axis] == 1]
    kept = [label for axis, label in enumerate(labels) if axis not in axes]
    return _Term(b.squeeze(b.reduce("sum", x, axes), *axes), kept)


def _contract(b: Tracer, x: _Term, y: _Term, needed: Sequence[Label]) -> _Term:
    x = _summed(b, x, [*needed, *y.labels])
    y = _summed(b, y, [*needed, *x.labels])
    x = _summed(b, x, [*needed, *y.labels])  # y may have lost an axis of size 1
    shared = [label for label in x.labels if label in y.labels]
    require(x.sizes(shared) == y.sizes(shared), "axes with one name differ in size")
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([label for label in t.labels if label not in shared] for t in (x, y))
    left, right = x.arranged(b, batch, rows, inner), y.arranged(b, batch, inner, columns)
    if not batch:
        left, right = b.squeeze(left, 0), b.squeeze(right, 0)
    product = b.matmul(left, right) if inner else b.mul(left, right)
    return _Term(
        b.reshape(product, x.sizes(batch + rows) + y.sizes(columns)), batch + rows + columns
    )


@lowers("Einsum")
def einsum(b: Tracer, *operands: Value, equation: str) -> Value:
    left, arrow, right = "".join(equation.split()).partition("->")
    texts = left.split(",")
    require(len(texts) == len(operands), f"'{equation}' does not have {len(operands)} terms")
    terms = []
    for x, text in zip(operands, texts, strict=True):
        labels = _labels(text, x.rank - len(text.replace(".", "")))
        require(len(labels) == x.rank, f"'{text}' does not name the axes of {x.type}")
        terms.append(_diagonal(b, _Term(x, labels)))
    seen = {label for term in terms for label in term.labels}
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = _labels(right, sum(isinstance(label, int) for label in seen))
    require(len(seen.intersection(wanted)) == len(wanted), f"'{right}' repeats or invents a name")
    result, *later = terms
    while later:
        term = later.pop(0)
        result = _contract(b, result, term, [*wanted, *(x for t in later for x in t.labels)])
    result = _summed(b, result, wanted)
    return result.arranged(b, *([label] if label in result.labels else [] for label in wanted))
