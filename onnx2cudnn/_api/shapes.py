"""Completes the shapes that a caller gives, by input or by the name of a dimension."""

from __future__ import annotations

import difflib
import operator
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from onnx2cudnn._api.inputs import check_names, check_shape, describe_shape
from onnx2cudnn._importer.model import Model
from onnx2cudnn._ir.dims import Interval
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn._ir.types import Shape
from onnx2cudnn._report.phrases import some
from onnx2cudnn._util.errors import InputError

Size: TypeAlias = int | tuple[int, int]  # or else its least and greatest
GivenShapes: TypeAlias = Mapping[str, Sequence[Size]]
GivenDims: TypeAlias = Mapping[str, Size]


def resolve_ranges(
    model: Model,
    shapes: GivenShapes,
    dims: GivenDims,
    notify: Callable[[str], None] | None = None,
) -> dict[str, tuple[Interval, ...]]:
    """The least and greatest shape of every input. A named dimension holds wherever it is used."""
    if not isinstance(shapes, Mapping):
        raise InputError("shapes must map names to sizes, as in {'x': (1, 3)}")
    check_names(model, shapes, complete=False)
    least, most = (
        _resolved(
            model,
            {name: _shape_at(end, name, shape) for name, shape in shapes.items()},
            {name: sizes[end] for name, sizes in checked_dims(model, dims).items()},
            None if end else notify,
        )
        for end in (0, 1)
    )
    ranges = {name: tuple(zip(shape, most[name], strict=True)) for name, shape in least.items()}
    for name, axes in ranges.items():
        for low, high in axes:
            if low > high:
                raise InputError(f"a range of {name!r} runs from {low} down to {high}; swap them")
    return ranges


def checked_dims(model: Model, dims: GivenDims) -> dict[str, Interval]:
    if not isinstance(dims, Mapping):
        raise InputError("dims must map names to sizes, as in {'batch': 8}")
    declared = (n for x in (*model.inputs, *model.defaulted) for n in x.shape or ())
    known = [*dict.fromkeys(n for n in declared if isinstance(n, str))]
    for name in (each for each in dims if each not in known):
        close = difflib.get_close_matches(str(name), known, 1)
        names = ", ".join(map(repr, known)) or "none"
        raise InputError(
            f"there is no dimension {name!r}; the inputs have {names}"
            + (f"\n  did you mean {close[0]!r}?" if close else "")
        )
    return {name: _interval(name, size) for name, size in dims.items()}


def _interval(name: str, size: Any) -> Interval:
    with suppress(TypeError, ValueError):
        low, high = map(operator.index, size if isinstance(size, tuple | list) else (size, size))
        if 0 <= low <= high:
            return low, high
    raise InputError(f"dimension {name!r} is {size!r}; give a whole size, or (least, greatest)")


def _shape_at(end: int, name: str, given: Any) -> Shape:
    with suppress(TypeError):
        if any(len(size) != 2 for size in given if isinstance(size, tuple | list)):
            raise InputError(
                f"the shape of {name!r} is {given!r}; give a range as (least, greatest)"
            )
        sizes = (size[end] if isinstance(size, tuple | list) else size for size in given)
        if min(shape := tuple(map(operator.index, sizes)), default=0) >= 0:
            return shape
    raise InputError(
        f"the shape of {name!r} is {given!r}; give whole sizes, none negative, as in (1, 3)"
    )


def _resolved(
    model: Model,
    shapes: Mapping[str, Shape],
    dims: Mapping[str, int],
    notify: Callable[[str], None] | None,
) -> dict[str, Shape]:
    infos, named = [*model.inputs, *(x for x in model.defaulted if x.name in shapes)], dict(dims)
    for info in (x for x in infos if x.name in shapes):
        check_shape(info, shapes[info.name])
        for name, size in zip(info.shape or (), shapes[info.name], strict=False):
            if isinstance(name, str):
                if dims.get(name, size) != size:
                    raise InputError(
                        f"dimension {name!r} is given as {dims[name]}, "
                        f"and as {size} in the shape of {info.name!r}; keep one"
                    )
                named[name] = size
    known = {
        x: [named.get(n) if isinstance(n, str) else n for n in x.shape or ()]
        for x in infos
        if x.name not in shapes
    }
    if lacking := {x: sizes for x, sizes in known.items() if x.shape is None or None in sizes[1:]}:
        raise SizesMissing(lacking)
    if notify and (opened := [repr(x.name) for x, sizes in known.items() if None in sizes]):
        who = f"input {opened[0]} has" if len(opened) == 1 else f"inputs {some(opened, 3)} have"
        notify(f"{who} an open first dimension; using 1 (set it with --shape)")
    found = {x.name: tuple(1 if n is None else n for n in sizes) for x, sizes in known.items()}
    return {x.name: found[x.name] if x.name in found else shapes[x.name] for x in infos}


class SizesMissing(InputError):
    """`lacking` has each such input's sizes, with None for those that are open."""

    def __init__(self, lacking: Mapping[TensorInfo, Sequence[int | None]]) -> None:
        self.lacking, (first, *others) = lacking, lacking
        if others:
            names = some([repr(x.name) for x in lacking], 3)
            problem = f"inputs {names} have open sizes, which must be given"
        else:
            what = "any shape" if first.shape is None else f"shape {describe_shape(first.shape)}"
            problem = f"input {first.name!r} takes {what}, so its size must be given"
        flags = (x for each in lacking.items() for x in _flags(*each, by_name=bool(others)))
        super().__init__(
            f"{problem}\n  add {' '.join(dict.fromkeys(flags))}, or pass shapes or dims in Python"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


def _flags(info: TensorInfo, sizes: Sequence[int | None], by_name: bool) -> list[str]:
    opened = [n for n, size in zip(info.shape or (), sizes, strict=True) if size is None]
    opened = opened[sizes[:1] == [None] :]
    if by_name and opened and None not in opened:
        return [f"--dim {shlex.quote(f'{name}=N')}" for name in opened]
    example = "x".join(str(n if n is not None else "N" if i else 1) for i, n in enumerate(sizes))
    return [f"--shape {info.name}={example or 'NxN'}"]
