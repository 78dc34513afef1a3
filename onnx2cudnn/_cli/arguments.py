"""Matches the shapes and tensor files on a command line with a model's inputs and outputs."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from onnx2cudnn._api.inputs import sample_inputs
from onnx2cudnn._api.session import Session
from onnx2cudnn._cli.by_input import one_shape_each, only_input
from onnx2cudnn._cli.console import notice
from onnx2cudnn._cli.flags import Dims, Shapes
from onnx2cudnn._cli.tensors import read_file
from onnx2cudnn._ir.types import DTYPES, Array
from onnx2cudnn._runtime.ranges import greatest
from onnx2cudnn._util.errors import InputError


def _made_up(session: Session, shapes: Shapes, dims: Dims) -> dict[str, Any]:
    if session._only_stored and not (shapes or dims):
        sizes = greatest(session._default_shapes)
    else:
        from onnx2cudnn._cli.sizes import sizes_to_run  # which imports the compiler

        sizes = sizes_to_run(session, shapes, dims)
    if samples := sample_inputs(session._interface, sizes):
        notice("no input was given with -i, so seeded random ones are used")
    return samples


def gather_inputs(
    session: Session, files: Sequence[str], shapes: Shapes, dims: Dims, output: Path | None = None
) -> dict[str, Any]:
    """Reads `files`, or else makes inputs up. `output` is where the command is going to write."""
    model = session._interface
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
            arrays = {name or only_input(model, f"-i NAME={argument}"): content}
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
