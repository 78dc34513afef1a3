"""Reads a command's inputs from files, or makes them up, and writes its outputs."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx2cudnn import _inputs
from onnx2cudnn._atomic import output_file
from onnx2cudnn._cli.common import notice
from onnx2cudnn._errors import InputError
from onnx2cudnn._importer.files import download_fault, parse_tensor
from onnx2cudnn._importer.model import Model
from onnx2cudnn._ir.types import BFLOAT16, Array, Shape


def resolve_shapes(model: Model, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    named = {
        name or _only_input(model, "--shape NAME=..."): shape for name, shape in shapes.items()
    }
    return _inputs.resolve_shapes(model, named, notice)


def gather_inputs(
    model: Model, files: Sequence[str], shapes: Mapping[str, Shape]
) -> dict[str, Any]:
    if not files:
        samples = _inputs.sample_inputs(model, resolve_shapes(model, shapes))
        if samples:
            notice("no input was given with -i, so seeded random ones are used")
        return samples
    inputs: dict[str, Array] = {}
    for argument in files:
        for name, array in _read_argument(model, argument).items():
            if name in inputs:
                raise InputError(f"input {name!r} is given twice")
            inputs[name] = array
    for name, shape in shapes.items():
        array_name = name or _only_input(model, "--shape NAME=...")
        if array_name not in inputs or inputs[array_name].shape != shape:
            raise InputError(
                f"--shape for {array_name!r} disagrees with -i; drop it, as files have shapes"
            )
    return inputs


def _only_input(model: Model, form: str) -> str:
    if len(model.inputs) != 1:
        names = ", ".join(repr(x.name) for x in model.inputs) or "none"
        raise InputError(f"name the input, as in {form}; the model takes {names}")
    return model.inputs[0].name


def split_argument(argument: str, names: Iterable[str]) -> tuple[str, Path]:
    """Parses [NAME=]FILE. Both may hold "=", so a known name and an existing file come first."""
    name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default="")
    if not name and "=" in argument and not os.path.exists(argument):
        name = argument.partition("=")[0]
    return name, Path(os.path.expanduser(argument.removeprefix(f"{name}=")))


def _read_argument(model: Model, argument: str) -> dict[str, Array]:
    name, path = split_argument(argument, (x.name for x in (*model.inputs, *model.defaulted)))
    content = read_file(path)
    if not isinstance(content, dict):
        return {name or _only_input(model, f"-i NAME={argument}"): content}
    if not name:
        return content
    if name in content or len(content) == 1:
        return {name: content.get(name, next(iter(content.values())))}
    raise InputError(f"'{path}' holds {', '.join(map(repr, content))}, and no {name!r}")


def read_file(path: Path) -> Array | dict[str, Array]:
    try:
        content = path.read_bytes()  # NumPy needs to seek, which a pipe cannot
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror}; check the path") from None
    if path.suffix.lower() == ".pb":
        return parse_tensor(content, path)
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        arrays = dict(loaded)
        if all(isinstance(member, np.ndarray) for member in arrays.values()):
            return arrays
    except Exception:  # NumPy's header parser and zipfile raise a dozen kinds between them
        pass
    if fault := download_fault(content):
        raise InputError(f"'{path}' {fault}")
    raise InputError(
        f"'{path}' is not a whole .npy, .npz or .pb file of numbers; write it with np.save"
    )


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Writes an .npz file whole, or not at all. NumPy's format has no bfloat16, so that widens."""
    with output_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(np.float32) if array.dtype == BFLOAT16 else array)
