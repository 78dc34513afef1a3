"""Matches the shapes and tensor files on a command line with a model's inputs and outputs."""

from __future__ import annotations

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from onnx2cudnn._api import preparing
from onnx2cudnn._api.inputs import sample_inputs
from onnx2cudnn._api.session import Session
from onnx2cudnn._api.shapes import SizesMissing
from onnx2cudnn._cli.console import notice
from onnx2cudnn._cli.flags import Dims, GivenShape, Shapes
from onnx2cudnn._cli.sizes import accepted_sizes
from onnx2cudnn._cli.tensors import read_file
from onnx2cudnn._importer.model import Model
from onnx2cudnn._ir.types import DTYPES, Array
from onnx2cudnn._report.phrases import dimensions, some
from onnx2cudnn._runtime.ranges import Ranges, greatest
from onnx2cudnn._util.errors import InputError


def shape_sets(session: Session, shapes: Shapes, dims: Dims) -> list[Ranges]:
    """The first shape of each input, then the second of each, and so on. A lone one is in all."""
    given = _shapes_by_input(session._model, shapes)
    count = max(map(len, given.values()), default=1)
    if any(len(each) not in (1, count) for each in given.values()):
        counts = " and ".join(f"{len(each)} for {name!r}" for name, each in given.items())
        raise click.UsageError(
            f"--shape cannot be paired up, with {counts}; give each input one, or {count}"
        )
    sets = (
        {name: each[position] if len(each) > 1 else each[0] for name, each in given.items()}
        for position in range(count)
    )
    return [preparing.ranges_to_prepare(session._engine, each, dims, notice) for each in sets]


def one_shape_set(session: Session, shapes: Shapes, dims: Dims) -> Ranges:
    """With no size given, a compiled model's first shapes apply."""
    given = session._engine, *session._or_default(one_shape_each(session._model, shapes), dims)
    return preparing.ranges_to_report(*given, notice)


def _made_up(session: Session, shapes: Shapes, dims: Dims) -> dict[str, Any]:
    model = session._model
    given = session._or_default(one_shape_each(model, shapes), dims)
    try:
        sizes = greatest(preparing.plain_ranges(session._engine, *given, notice))
    except SizesMissing as missing:
        sizes = greatest(accepted_sizes(session, *given, missing))
        alike = defaultdict(list)
        for info in missing.lacking:
            alike[dimensions(sizes[info.name])].append(repr(info.name))
        chosen = "; ".join(f"{shape} for {some(names, 2)}" for shape, names in alike.items())
        notice(f"open sizes were chosen: {chosen} (set them with --dim or --shape)")
    if samples := sample_inputs(model, sizes):
        notice("no input was given with -i, so seeded random ones are used")
    return samples


def _shapes_by_input(model: Model, shapes: Shapes) -> dict[str, list[GivenShape]]:
    given = defaultdict(list)
    for name, shape in shapes:
        given[name or _only_input(model, "--shape NAME=...")].append(shape)
    return given


def one_shape_each(model: Model, shapes: Shapes) -> dict[str, GivenShape]:
    given = _shapes_by_input(model, shapes)
    for name, each in given.items():
        if len(set(each)) > 1:
            raise click.UsageError(
                f"--shape is given more than once for {name!r}; keep one, "
                "as only `compile` takes several"
            )
    return {name: each[0] for name, each in given.items()}


def gather_inputs(
    session: Session, files: Sequence[str], shapes: Shapes, dims: Dims, output: Path | None = None
) -> dict[str, Any]:
    """Reads `files`, or else makes inputs up. `output` is where the command is going to write."""
    model = session._model
    for flag, sizes in (("--shape", [n for _, x in shapes for n in x]), ("--dim", dims.values())):
        if any(isinstance(size, tuple) for size in sizes):
            raise click.UsageError(
                f"{flag} takes a range only in `compile` and `report`; give one size"
            )
    if not files:
        return _made_up(session, shapes, dims)
    if dims:
        raise click.UsageError("--dim cannot go with -i; drop it, as files have shapes")
    claimed = one_shape_each(model, shapes)
    names = [x.name for x in (*model.inputs, *model.defaulted)]
    inputs: dict[str, Array] = {}
    for argument in files:
        name, path = _split(argument, names)
        content = read_file(path, output)
        if isinstance(content, dict):
            arrays = _members(content, name, path, names, "-i")
        else:
            arrays = {name or _only_input(model, f"-i NAME={argument}"): content}
        _add_new(inputs, arrays, "input")
    for name, shape in claimed.items():
        if name not in inputs or inputs[name].shape != shape:
            raise InputError(
                f"--shape for {name!r} disagrees with -i; drop it, as files have shapes"
            )
    return inputs


def stored_outputs(session: Session, files: Sequence[str]) -> dict[str, Array]:
    names = [info.name for info in session.outputs]
    gives = f"the model gives {', '.join(map(repr, names))}"
    stored: dict[str, Array] = {}
    for argument in files:
        name, path = _split(argument, names)
        content = read_file(path)
        if isinstance(content, dict):
            arrays = _members(content, name, path, names, "-e")
        elif name or len(names) == 1:
            arrays = {name or names[0]: content}
        else:
            raise InputError(f"name the output, as in -e NAME={path}; {gives}")
        _add_new(stored, arrays, "output")
    for name, array in stored.items():
        if name not in names and name.rstrip("0123456789").removesuffix(".") not in names:
            raise InputError(f"there is no output {name!r}; {gives}")
        if array.dtype.newbyteorder("=") not in DTYPES:
            raise InputError(f"the stored output {name!r} has type {array.dtype}; store numbers")
    if not stored:
        raise InputError(f"the stored outputs hold no array; {gives}")
    if unchecked := [n for n in names if n not in stored and f"{n}.0" not in stored]:
        notice(f"not checked, as nothing is stored for it: {', '.join(unchecked)}")
    return stored


def _add_new(known: dict[str, Array], arrays: Mapping[str, Array], role: str) -> None:
    if twice := known.keys() & arrays.keys():
        raise click.UsageError(f"{role} {min(twice)!r} is given twice; keep one")
    known |= arrays


def _only_input(model: Model, form: str) -> str:
    if len(model.inputs) != 1:
        names = ", ".join(repr(x.name) for x in model.inputs) or "none"
        raise InputError(f"name the input, as in {form}; the model takes {names}")
    return model.inputs[0].name


def _split(argument: str, names: Collection[str]) -> tuple[str, Path]:
    """Parses [NAME=]FILE. Both may hold "=", so a known name and an existing file come first."""
    name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default="")
    if not name and "=" in argument and not os.path.exists(argument):
        name = argument.partition("=")[0]
    return name, Path(os.path.expanduser(argument.removeprefix(f"{name}=")))


def _members(
    archive: Mapping[str, Array], name: str, path: Path, names: Sequence[str], flag: str
) -> Mapping[str, Array]:
    """What an .npz gives: all its arrays, or the one for `name`. The model knows `names`."""
    if name and name in archive:
        return {name: archive[name]}
    if name and len(archive) == 1:
        return {name: next(iter(archive.values()))}
    unnamed = [key for key in archive if re.fullmatch(r"arr_\d+", key) and key not in names]
    if unnamed and names:
        keys = ", ".join(f"{each!r}: ..." for each in names[: len(archive)])
        remedy = f"save by name, as in np.savez(file, **{{{keys}}})"
        if len(archive) == 1:
            remedy += f", or give it as {flag} {shlex.quote(f'{names[0]}={path}')}"
        raise InputError(
            f"'{path}' holds {', '.join(unnamed)}, as np.savez calls arrays that are given no name"
            f"\n  {remedy}"
        )
    if name:
        held = ", ".join(map(repr, archive)) or "no array"
        raise InputError(f"'{path}' holds {held}, and no {name!r}; save one under that name")
    return archive
