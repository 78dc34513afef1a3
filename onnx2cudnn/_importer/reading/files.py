"""Reading model files and the tensors in them."""

from __future__ import annotations

import hashlib
import math
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import numpy_helper

from onnx2cudnn._importer.reading.outline import read_outline
from onnx2cudnn._ir import limits
from onnx2cudnn._ir.types import BOOL, DTYPES, SMALL_TYPES, Array, DType, packed_bits
from onnx2cudnn._util.errors import ModelError, UnsupportedError

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto


_TOO_LARGE = 1 << 31  # bytes, for protobuf
_TELLING_BYTES, _COMPARED_BYTES = 256, 1 << 22
# By a pattern for a file's first bytes.
_DOWNLOAD_FAULTS = {
    rb"\Z": "is empty; download or export it again",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<(?!ir_version)[!?a-zA-Z]": "is a web page; download the raw file instead",
}
_OTHER_FORMATS = {
    rb"PK\x03\x04|\x80[\x02-\x05]": (
        "is an archive or a pickle, such as a PyTorch checkpoint; export it with torch.onnx.export"
    ),
    rb'.{4}\x00{4}\{"|GGUF': "holds weights as safetensors or GGUF; export the model to ONNX",
    rb".{4}TFL3|\x89HDF": "is a TensorFlow Lite or Keras model; convert it to ONNX",
    rb"\n.*\x12(\x0bPlaceholder|\x05Const)": (
        "is a TensorFlow graph; convert it to ONNX, as with tf2onnx"
    ),
    rb".{4}ORTM": "is in ONNX Runtime's own format; give the .onnx file that it was made from",
    rb"\x1f\x8b": "is compressed with gzip; unpack it first",
    rb"\x93NUMPY": "is a NumPy array; give the model first, and inputs with -i",
    rb'[\s<{"]*ir_?[vV]ersion': "is ONNX written as text; load and save it as .onnx with `onnx`",
    rb"[\t\n\r -~]+\Z": "is text, such as a server's error message; get the model's own file",
}


class OnnxFile(os.PathLike[str]):
    """A file and its external data. Reading either again gives the same bytes, or an error.

    Contents are compared, as a file's size and times can outlast a change. Nothing is mapped, so a
    change never reaches what has been read.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._given = Path(path)
        try:
            self.path = self._given.absolute()
        except OSError:
            raise ModelError(f"cannot read {self}: the working directory is gone") from None
        self._checksum: object = None
        # The arrays that a model holds as its weights, so keeping them takes no more memory.
        self._ranges: dict[tuple[PurePosixPath, int, int], Array] = {}

    @staticmethod
    def of(path: str | os.PathLike[str]) -> OnnxFile:
        return path if isinstance(path, OnnxFile) else OnnxFile(path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return f"'{self._given}'"

    def confirm(self, checksum: object) -> None:
        """Refuses any checksum but the first that it was given."""
        if self._checksum is None:
            self._checksum = checksum
        elif checksum != self._checksum:
            raise changed(self.path)

    def outline(self) -> bytes:
        """A model's bytes, in which large weights have become external data."""
        if self._checksum is not None and not os.path.isfile(self):
            if os.path.exists(self):
                raise ModelError(f"{self} cannot be read a second time; give a regular file")
            raise changed(self.path)
        try:
            if self.path.stat().st_size >= _TOO_LARGE:
                problem = "is over 2 GB, which no ONNX file can be; save it with external data"
                problem = diagnose(_start_of(self.path), _OTHER_FORMATS) or problem
                raise ModelError(f"{self} {problem}")
            content = read_outline(self.path)
        except OSError as error:
            raise ModelError(f"cannot read {self}: {error.strerror}; check the path") from None
        except ValueError:  # a NUL, as when a model's bytes were decoded to a string
            raise ModelError("that is not a path; give a model's contents as bytes") from None
        self.confirm(hashlib.sha256(content).digest())
        return content

    def resolve(self, location: PurePosixPath) -> Path | None:
        """The file that a tensor's `location` leads to. None if it lies outside the model's folder.

        As in ONNX Runtime, a model that is a link has the folder of its target too. That is where
        the Hugging Face cache keeps the data.
        """
        if location.is_absolute() or ".." in location.parts or ":" in str(location)[:2]:
            return None
        if (named := self.path.parent / location) == self.path:
            return named
        folders = [os.path.realpath(self.path.parent)]
        with suppress(OSError):  # a pipe, or a file in memory, lies in no folder
            folders.append(os.path.dirname(os.path.realpath(self.path, strict=True)))
        target = Path(os.path.realpath(named))
        return target if any(map(target.is_relative_to, folders)) else None

    def read_range(self, location: PurePosixPath, path: Path, offset: int, size: int) -> Array:
        """`path` is what `location` resolves to now."""
        if (first := self._ranges.get(key := (location, offset, size))) is None:
            return self._ranges.setdefault(key, np.fromfile(path, np.uint8, size, offset=offset))
        for start in range(0, size, _COMPARED_BYTES):
            piece = first[start : start + _COMPARED_BYTES]
            now = np.fromfile(path, np.uint8, piece.size, offset=offset + start)
            if not np.array_equal(piece, now):
                raise changed(self.path.parent / location)
        return first

    def data_paths(self, content: Message) -> set[Path]:
        """The files that `content`, which was read from this one, names as external data."""
        external = (x for x in tensors_within(content) if x.data_location == x.EXTERNAL)
        return {self.path.parent / _location(tensor) for tensor in external}


class Unpacked(NamedTuple):
    """A model whose external data has been read, as from an archive."""

    outline: bytes
    data: Mapping[str, Array]  # bytes, by location


DataSource: TypeAlias = OnnxFile | Unpacked | None


def changed(path: Path) -> ModelError:
    return ModelError(f"'{path}' has changed or gone since it was opened; open the model again")


def read_model(source: ModelSource | Unpacked) -> tuple[onnx.ModelProto, DataSource]:
    """The model, and where `read_tensor` finds its weights."""
    if isinstance(source, Unpacked):
        return _parse(source.outline, "the model"), source
    if isinstance(source, onnx.ModelProto):
        return source, None
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "the model"), None
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    file = OnnxFile.of(source)
    return _parse(file.outline(), str(file)), file


def tensors_within(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor in a model, wherever it is nested."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for descriptor, value in message.ListFields():
            if descriptor.message_type:
                for part in (value,) if isinstance(value, Message) else value:
                    yield from tensors_within(part)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_TELLING_BYTES)


def diagnose(content: bytes, formats: Mapping[bytes, str]) -> str | None:
    """What an unreadable file is, if it is what a failed download leaves, or one of `formats`."""
    start, kinds = content[:_TELLING_BYTES], {**_DOWNLOAD_FAULTS, **formats}
    return next((kinds[pattern] for pattern in kinds if re.match(pattern, start, re.S)), None)


def _parse(content: bytes, subject: str) -> onnx.ModelProto:
    try:
        if (model := onnx.ModelProto.FromString(content)).HasField("graph"):
            return model
        problem = "holds no graph: it is cut off, or not an ONNX model"
    except (DecodeError, UnicodeDecodeError):
        problem = "is cut off, damaged or not ONNX; get it again"
    if parse_tensor(content):
        problem = "is an ONNX tensor; give the model first, and inputs with -i"
    raise ModelError(f"{subject} {diagnose(content, _OTHER_FORMATS) or problem}")


def element_type(code: int) -> DType:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise ModelError(f"{code} is not an ONNX element type")
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    if dtype not in DTYPES:
        name = onnx.TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"element type {name} is not supported")
    return dtype


def read_tensor(tensor: onnx.TensorProto, file: DataSource) -> Array:
    dtype = element_type(tensor.data_type)
    with _as_damage_to(tensor):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            array = numpy_helper.to_array(tensor)
        elif dtype in SMALL_TYPES:  # which may be packed
            raw = _read_external(tensor, file).tobytes()
            inline = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw)
            array = numpy_helper.to_array(inline)
        else:
            array = _read_external(tensor, file).view(dtype).reshape(tuple(tensor.dims))
    # Kernels count on a boolean's byte being 0 or 1.
    return np.asarray(array.view(np.uint8) != 0) if dtype == BOOL else array


def external_bytes(tensor: onnx.TensorProto, file: DataSource) -> memoryview:
    with _as_damage_to(tensor):
        return _read_external(tensor, file).data


def embed_data(model: onnx.ModelProto, file: DataSource) -> None:
    """Makes each external tensor hold its own data."""
    for tensor in tensors_within(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = bytes(external_bytes(tensor, file))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")


def point_at(tensor: onnx.TensorProto, location: str, **span: int) -> None:
    """Makes a tensor external. `span` is its offset and length, unless it fills its file."""
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    for key, value in {"location": location, **span}.items():
        tensor.external_data.add(key=key, value=str(value))
    tensor.data_location = onnx.TensorProto.EXTERNAL


@contextmanager
def _as_damage_to(tensor: onnx.TensorProto) -> Iterator[None]:
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("it has a negative dimension")
        limits.check_tensor(tensor.dims)
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelError(f"tensor '{tensor.name}' is damaged: {error}") from None


def read_sparse_tensor(sparse: onnx.SparseTensorProto, file: DataSource) -> Array:
    values, indices = read_tensor(sparse.values, file), read_tensor(sparse.indices, file)
    try:
        limits.check_constant(*sparse.dims)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.flat[flat] = values
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"sparse tensor '{sparse.values.name}' is damaged: {error}") from None
    return dense


def parse_tensor(content: bytes) -> onnx.TensorProto | None:
    """None for another kind of message, which protobuf would read as a tensor with stray fields."""
    try:
        tensor = onnx.TensorProto.FromString(content)
    except (DecodeError, UnicodeDecodeError):
        return None
    is_tensor = tensor.data_type and not tensor.HasField("segment")
    return tensor if is_tensor else None


def _location(tensor: onnx.TensorProto) -> PurePosixPath:
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    # Protobuf gives a string that is not UTF-8 as bytes.
    return PurePosixPath(os.fsdecode(location).replace("\\", "/"))


def _read_external(tensor: onnx.TensorProto, file: DataSource) -> Array:
    entries, location = {e.key: e.value for e in tensor.external_data}, _location(tensor)
    subject = f"tensor '{tensor.name}' is stored in '{entries.get('location', '')}'"
    if isinstance(file, Unpacked):
        return file.data[entries["location"]]
    if file is None:
        raise ModelError(f"{subject}; give the model by its path, so that the file can be found")
    if not (path := file.resolve(location)):
        raise ModelError(
            f"{subject}, which leads outside the model's folder; put the file itself in that folder"
        )
    offset = int(entries.get("offset", 0))
    bits = packed_bits(element_type(tensor.data_type))
    size = -(-math.prod(tensor.dims) * bits // 8)
    if int(entries.get("length", size)) != size:
        raise ValueError(f"its shape needs {size} bytes, and its length is {entries['length']}")
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):  # opening a pipe would block
            raise ModelError(f"{subject}, which is not a regular file")
        if status.st_size < offset + size:
            fault = diagnose(_start_of(path), {}) or f"is cut off before byte {offset + size}"
            raise ModelError(f"{subject}, which {fault}")
        return file.read_range(location, path, offset, size)
    except OSError as error:
        raise ModelError(f"{subject}: {error.strerror}; put it beside the model") from None
