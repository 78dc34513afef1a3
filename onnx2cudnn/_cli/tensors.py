"""Reads and writes files of tensors. NumPy's need no ONNX, which is slow to import."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from onnx2cudnn._ir.types import BFLOAT16, Array
from onnx2cudnn._util.atomic import check_spares, output_file
from onnx2cudnn._util.errors import InputError, ModelError, UnsupportedError

_SAVE_IT = "and write it with np.save"
# By a pattern for the first bytes of a file that could not be read.
_OTHER_FORMATS = {
    rb"PK\x03\x04.*/data\.pkl": f"is from torch.save; load it, call .numpy(), {_SAVE_IT}",
    rb"\x80[\x02-\x05]": f"is a pickle, which could run code; load it yourself, {_SAVE_IT}",
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF.{4}WEBP|II\*\x00|MM\x00\*": (
        f"is an image; decode, resize and scale it as the model expects, {_SAVE_IT}"
    ),
    rb"RIFF.{4}WAVE|fLaC|OggS|ID3": f"is audio; decode it as the model expects, {_SAVE_IT}",
    rb'.{4}\x00{4}\{"|\x89HDF|MATLAB': (
        f"holds safetensors, HDF5 or MATLAB data; load each array, {_SAVE_IT}"
    ),
    rb"\x1f\x8b": "is compressed with gzip; unpack it first",
    rb"\x93NUMPY": f"is cut off or damaged; copy it again, or make the array again {_SAVE_IT}",
    rb"\xff\xfe|\xfe\xff|[^\x00-\x08\x0e-\x1f]+\Z": (
        f"is text; parse it into an array of the right shape and type, {_SAVE_IT}"
    ),
}


def read_file(path: Path, output: Path | None = None) -> Array | dict[str, Array]:
    """One array, or several by name. It refuses what writing to `output` would destroy."""
    if output:
        check_spares(output, [path], "one of the inputs")
    try:
        content = path.read_bytes()  # NumPy needs to seek, which a pipe cannot
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror}; check the path") from None
    if path.suffix.lower() == ".pb":
        return _read_protobuf(content, path, output)
    return _read_numpy(content, path)


def _read_numpy(content: bytes, path: Path) -> Array | dict[str, Array]:
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        arrays = dict(loaded)
        if all(isinstance(member, np.ndarray) for member in arrays.values()):
            return arrays
    except Exception as error:  # NumPy's header parser and zipfile raise a dozen kinds between them
        if str(error).startswith("Object arrays"):
            raise InputError(
                f"'{path}' holds pickled Python objects, such as a dict, which could run code"
                "\n  write a dict of arrays with np.savez(file, **arrays), and one with np.save"
            ) from None
    from onnx2cudnn._importer.reading import files

    if files.parse_tensor(content):
        raise InputError(f"'{path}' is an ONNX tensor; rename it to end in .pb")
    raise _unreadable(content, path)


def _read_protobuf(content: bytes, path: Path, output: Path | None) -> Array:
    from onnx2cudnn._importer.reading import files

    if content.startswith(np.lib.format.MAGIC_PREFIX):
        raise InputError(f"'{path}' is a NumPy array; rename it to end in .npy")
    if content.startswith(b"PK\3\4"):
        _read_numpy(content, path)
        raise InputError(f"'{path}' is an archive of NumPy arrays; rename it to end in .npz")
    if not (tensor := files.parse_tensor(content)):
        raise _unreadable(content, path)
    file = files.OnnxFile(path)
    if output:
        check_spares(output, file.data_paths(tensor), "an input's external data")
    try:
        return files.read_tensor(tensor, file)
    except (ModelError, UnsupportedError) as error:
        raise InputError(f"cannot read '{path}': {error}") from None


def _unreadable(content: bytes, path: Path) -> InputError:
    import onnx
    from google.protobuf.message import DecodeError

    from onnx2cudnn._importer.reading import files

    if fault := files.diagnose(content, _OTHER_FORMATS):
        return InputError(f"'{path}' {fault}")
    problem = f"'{path}' is not a whole .npy, .npz or .pb file of numbers"
    with suppress(DecodeError, UnicodeDecodeError):
        if onnx.ModelProto.FromString(content).graph.node:
            return InputError(f"{problem}, but an ONNX model; give a file of tensors here")
    return InputError(f"{problem}; write it with np.save, or with onnx.save_tensor as .pb")


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Writes an .npz file whole, or not at all. NumPy's format has no bfloat16, so that widens."""
    with output_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(np.float32) if array.dtype == BFLOAT16 else array)
