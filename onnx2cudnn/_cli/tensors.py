"""Reads a command's inputs from files, or makes them up, and writes its outputs."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx2cudnn import _inputs
from onnx2cudnn._cli.common import notice
from onnx2cudnn._errors import Error, InputError
from onnx2cudnn._importer.files import read_tensor_file
from onnx2cudnn._importer.model import Model
from onnx2cudnn._inputs import flattened as flattened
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


def _read_argument(model: Model, argument: str) -> dict[str, Array]:
    # Both a name and a path may hold "=", so a known name and an existing file come first.
    known = [x.name for x in (*model.inputs, *model.defaulted) if argument.startswith(f"{x.name}=")]
    name = max(known, key=len, default="")
    if not name and "=" in argument and not os.path.exists(argument):
        name = argument.partition("=")[0]
    path = Path(argument.removeprefix(f"{name}=")).expanduser()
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
        if path.suffix.lower() == ".pb":
            return read_tensor_file(path)
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(
            f"cannot read '{path}': {error.strerror or error}; check the path"
        ) from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"'{path}' is not a whole .npy, .npz or .pb file of numbers; write it with np.save"
        ) from None


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Writes an .npz file whole, or not at all. NumPy's format has no bfloat16, so that widens."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        try:
            with zipfile.ZipFile(draft, "w") as archive:
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(
                            member, array.astype(np.float32) if array.dtype == BFLOAT16 else array
                        )
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write '{path}': {error.strerror}") from None
