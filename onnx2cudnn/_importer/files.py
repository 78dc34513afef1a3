"""Reading model files and the tensors in them."""

from __future__ import annotations

import math
import os
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnx2cudnn._errors import InputError, ModelError, UnsupportedError
from onnx2cudnn._ir.types import DTYPES, Array, DType

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_LOOKALIKES = {
    (b"version https://git-lfs",): "is a Git LFS pointer; fetch the file with `git lfs pull`",
    (b"<!doctype", b"<html", b"<?xml"): "is a web page; download the raw file instead",
    (b"pk\x03\x04", b"\x80\x02", b"\x80\x04"): (
        "is an archive or a pickle, such as a PyTorch checkpoint; export it with torch.onnx.export"
    ),
}


def read_model(source: ModelSource) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and the folder that its external data is in."""
    if isinstance(source, onnx.ModelProto):
        return source, None
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "the model"), None
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    path = Path(source)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}; check the path") from None
    return _parse(content, f"'{path}'"), path.absolute().parent


def _parse(content: bytes, subject: str) -> onnx.ModelProto:
    if not content:
        raise ModelError(f"{subject} is empty; download or export it again")
    for starts, diagnosis in _LOOKALIKES.items():
        if content[:256].lstrip().lower().startswith(starts):
            raise ModelError(f"{subject} {diagnosis}")
    try:
        model = onnx.ModelProto.FromString(content)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(f"{subject} is cut off, damaged or not ONNX; get it again") from None
    if not model.HasField("graph"):
        raise ModelError(f"{subject} holds no graph: it is cut off, or not an ONNX model")
    return model


def element_type(code: int) -> DType:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise ModelError(f"{code} is not an ONNX element type")
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    if dtype not in DTYPES:
        name = onnx.TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"element type {name} is not supported")
    return dtype


def read_tensor(tensor: onnx.TensorProto, folder: Path | None) -> Array:
    dtype = element_type(tensor.data_type)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("it has a negative dimension")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _read_external(tensor, dtype, folder)
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelError(f"tensor '{tensor.name}' is damaged: {error}") from None


def read_sparse_tensor(sparse: onnx.SparseTensorProto, folder: Path | None) -> Array:
    values, indices = read_tensor(sparse.values, folder), read_tensor(sparse.indices, folder)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.flat[flat] = values
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"sparse tensor '{sparse.values.name}' is damaged: {error}") from None
    return dense


def read_tensor_file(path: Path) -> Array:
    """Reads an input stored as a `TensorProto`."""
    try:
        return read_tensor(onnx.TensorProto.FromString(path.read_bytes()), path.parent)
    except (DecodeError, ModelError):
        raise InputError(f"'{path}' does not hold an ONNX tensor") from None


def _read_external(tensor: onnx.TensorProto, dtype: DType, folder: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"tensor '{tensor.name}' is stored in '{location}'"
    if folder is None:
        raise ModelError(f"{subject}; give the model by its path, so that the file can be found")
    # Checked as written: the Hugging Face cache links each file to a place outside the folder.
    written = PurePosixPath(location.replace("\\", "/"))
    if written.is_absolute() or ".." in written.parts or ":" in location[:2]:
        raise ModelError(f"{subject}, which is outside the model's folder")
    path, offset, shape = folder / written, int(entries.get("offset", 0)), tuple(tensor.dims)
    size = math.prod(shape) * dtype.itemsize
    if int(entries.get("length", size)) != size:
        raise ValueError(f"its shape needs {size} bytes, and its length is {entries['length']}")
    try:
        if path.stat().st_size < offset + size:
            raise ModelError(f"{subject}, which is cut off before byte {offset + size}")
        # Read and not mapped: a mapping faults if the file is exported again while it is in use.
        return np.fromfile(path, np.uint8, size, offset=offset).view(dtype).reshape(shape)
    except OSError as error:
        raise ModelError(f"{subject}: {error.strerror}; put it beside the model") from None
