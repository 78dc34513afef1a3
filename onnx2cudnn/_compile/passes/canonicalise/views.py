"""Canonicalises a chain of reshapes and transposes, so that it needs at most one copy.

    x  ->  split into factors  ->  transpose  ->  merge

Only merging axes can take a copy. Exporters often merge some on the way and then part them again,
as PyTorch's attention does with the batch and the heads.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from onnx2cudnn._compile.analysis.chains import chain
from onnx2cudnn._compile.analysis.matching import needs_copy
from onnx2cudnn._compile.passes.rewriter import Rewriter, rule
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import known_factor
from onnx2cudnn._ir.graph import Node, Value
from onnx2cudnn._ir.types import Shape

_LONGEST_CHAIN = 6


class Factor(NamedTuple):
    """An axis of the chain's source, or a part of one. Its stride is as in row-major order."""

    stride: int
    size: int

    @property
    def extent(self) -> int:
        return self.stride * self.size


Axes: TypeAlias = list[list[Factor]]  # the factors of each axis, outermost first


@rule("reshape", "transpose")
def shorten_chain(b: Rewriter, node: Node) -> Value | None:
    y, x = node.output, node.inputs[0]
    if isinstance(y.op, ops.Reshape) and isinstance(x.op, ops.Reshape) and b.is_exclusive(x):
        return b.reshape(x, y.shape)
    source, *old = reversed(views_behind(b, y, _LONGEST_CHAIN))
    if len(old) < 3 or not (stages := _follow(old)):
        return None
    ends = {factor.stride for axis in stages[0] for factor in axis}
    *merged, kept = (_merges(axes, ends) for axes in stages)
    factors = [factor for axis in stages[-1] for factor in _coalesced(axis, ends)]
    views = _shortest(source.shape, factors, y.shape)
    if len(views) >= len(old) and kept.issuperset(set().union(*merged)):
        return None
    b.absorb(*old[:-1])
    for view in views:
        source = b.view(view, source)
    return source


@rule("slice")
def slice_before_merging(b: Rewriter, node: Node) -> Value | None:
    """reshape(x)[i]  ->  reshape(x[i]), so that only a piece which needs a copy gets one."""
    op, merged = node.op, node.inputs[0]
    assert isinstance(op, ops.Slice)
    if not needs_copy(merged) or merged.shape[0] != merged.source.shape[0]:
        return None
    if op.shape[0] != 1 or op.shape[1:] != merged.shape[1:] or set(op.steps) != {1}:
        return None
    b.absorb(merged)
    return b.reshape(b.narrow(merged.source, 0, op.starts[0], 1), op.shape)


def factors_of(b: Rewriter, y: Value) -> Axes | None:
    """Which parts of the tensor behind its views make up each of `y`'s axes."""
    _, *views = reversed(views_behind(b, y, _LONGEST_CHAIN))
    return stages[-1] if views and (stages := _follow(views)) else None


def views_behind(b: Rewriter, y: Value, limit: int) -> list[Value]:
    """`y`, and then each source back through the reshapes and transposes that only lead to `y`."""

    def source(x: Value) -> Value | None:
        is_view = isinstance(x.op, ops.Reshape | ops.Transpose)
        return x.source if is_view and (x is y or b.is_exclusive(x)) else None

    return chain(y, source, limit)


def _follow(views: Sequence[Value]) -> list[Axes] | None:
    """The source's axes, and those after each view. None if a reshape cuts across a factor."""
    axes: Axes = []
    stride = 1
    for size in reversed(views[0].source.shape):
        axes.insert(0, [Factor(stride, size)] if size != 1 else [])
        stride *= size
    stages = [axes]
    for view in views:
        if isinstance(view.op, ops.Transpose):
            stages.append([stages[-1][axis] for axis in view.op.permutation])
        elif (regrouped := _regrouped(stages[-1], view.shape)) is not None:
            stages.append(regrouped)
        else:
            return None
    return stages


def _regrouped(axes: Axes, shape: Shape) -> Axes | None:
    """Symbolic sizes are only compared and divided by numbers, so this makes no guard."""
    left = [factor for axis in axes for factor in axis]
    regrouped: Axes = []
    for size in reversed(shape):
        axis: list[Factor] = []
        taken = 1
        while taken != size:
            if not left:
                return None
            factor, lacking = left.pop(), known_factor(size) // known_factor(taken)
            is_more = factor.size != lacking and taken * lacking == size
            if is_more and known_factor(factor.size) % lacking == 0:
                left.append(Factor(factor.stride * lacking, factor.size // lacking))
                factor = Factor(factor.stride, lacking)
            axis.insert(0, factor)
            taken *= factor.size
        regrouped.insert(0, axis)
    return None if left else regrouped


def _merges(axes: Axes, ends: Collection[int]) -> set[tuple[int, int]]:
    """Where factors meet in an axis that did not in the source. Splitting one changes none."""
    pairs = (pair for axis in axes for pair in itertools.pairwise(_coalesced(axis, ends)))
    return {(outer.stride, inner.extent) for outer, inner in pairs}


def _coalesced(axis: Sequence[Factor], ends: Collection[int]) -> list[Factor]:
    """Rejoins neighbouring parts of one of the source's axes, whose strides are `ends`."""
    whole: list[Factor] = []
    for factor in axis:
        if whole and whole[-1].stride == factor.extent and factor.extent not in ends:
            factor = Factor(factor.stride, whole.pop().size * factor.size)
        whole.append(factor)
    return whole


def _shortest(old: Shape, wanted: list[Factor], new: Shape) -> list[ops.View]:
    by_stride = {factor.stride: factor for factor in wanted}
    stored: list[Factor] = []
    while by_stride:
        stored.insert(0, by_stride.pop(stored[0].extent if stored else 1))
    if stored == wanted:
        return [] if old == new else [ops.Reshape(new)]

    split, permutation = tuple(f.size for f in stored), tuple(map(stored.index, wanted))
    moved = ops.Transpose(permutation).permute(split)
    if len(old) == len(new) and (_without_ones(old), _without_ones(new)) == (split, moved):
        ones = (axis for axis, size in enumerate(old) if size == 1)
        others = [axis for axis, size in enumerate(old) if size != 1]
        taken = (others[index] for index in permutation)
        return [ops.Transpose(tuple(next(ones if size == 1 else taken) for size in new))]
    views: list[ops.View] = [] if split == old else [ops.Reshape(split)]
    return [*views, ops.Transpose(permutation), *([] if moved == new else [ops.Reshape(new)])]


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


RULES = [shorten_chain, slice_before_merging]
