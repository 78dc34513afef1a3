"""A model with all its data and its settings in one ZIP file. See docs/compiled-models.md."""

from __future__ import annotations

import hashlib
import io
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnx2cudnn._compile.options import Options
from onnx2cudnn._importer.reading import files
from onnx2cudnn._ir.dims import Interval
from onnx2cudnn._ir.types import Array, Shape
from onnx2cudnn._util.atomic import check_spares, check_writable
from onnx2cudnn._util.errors import InputError, ModelError

_FORMAT = 1
_MANIFEST, _MODEL = "onnx2cudnn.json", "model.onnx"
_NAME_OFFSET = 30  # of the first member's name in a ZIP file
_SMALLEST_DETACHED = 1 << 16
# What zipfile, json, protobuf and our own checks raise on a damaged file.
_DAMAGE = (
    zipfile.BadZipFile,
    DecodeError,
    InputError,
    struct.error,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class Settings:
    """What a compiled model stores. `target` is what `choices` were tuned on, if anything."""

    options: Options = field(default_factory=Options)
    shapes: Sequence[Mapping[str, Shape]] = ()
    target: str | None = None
    choices: Mapping[str, Any] = field(default_factory=dict)
    ranges: Sequence[Mapping[str, Sequence[Interval]]] = ()


def given_options(options: Options) -> dict[str, Any]:
    """The options that a user chooses, as arguments of a session."""
    return asdict(options)


class Origin:
    """Where a session's model came from, so that it can be read again to be stored or sent."""

    _source: files.ModelSource
    # Its weights are the arrays that the session holds, so keeping them takes no more memory.
    _compiled: tuple[files.Unpacked, Settings] | None

    def __init__(self, source: files.ModelSource) -> None:
        self._source, self._compiled = source, None
        if isinstance(source, onnx.ModelProto):
            self._source = _copy(source)  # the caller may go on to change theirs
        elif isinstance(source, bytearray | memoryview):
            self._source = bytes(source)
        elif isinstance(source, str | os.PathLike):
            self._source = files.OnnxFile(source)

    @property
    def file_name(self) -> str | None:
        return self._source.path.name if isinstance(self._source, files.OnnxFile) else None

    def open(self) -> tuple[files.ModelSource | files.Unpacked, Settings]:
        """What to load. From then on `read` gives just what was loaded, or refuses."""
        source, settings = unpack(self._source)
        if isinstance(source, files.Unpacked):
            self._compiled = source, settings
            if isinstance(self._source, bytes):
                self._source = b""
        return source, settings

    def read(self) -> tuple[onnx.ModelProto, files.DataSource, Settings]:
        """A model that may be changed, what gives its weights, and its settings."""
        source = self._source
        if not self._compiled:
            source = _copy(source) if isinstance(source, onnx.ModelProto) else source
            return *files.read_model(source), Settings()
        unpacked, settings = self._compiled
        if isinstance(source, files.OnnxFile):
            if not _is_compiled(source):
                raise files.changed(source.path)
            with _opened(source) as (_, _, settings):
                pass
        return *files.read_model(unpacked), settings

    def check_output(self, output: Path, recompiles: bool = False) -> None:
        """Refuses a place that cannot be written, or that holds the model or its weights.

        A compiled model may replace itself if the writer `recompiles` it, which loses nothing.
        """
        file = self._source
        if isinstance(file, files.OnnxFile) and os.path.isfile(file):
            compiled = _is_compiled(file)
            if not (compiled and recompiles):
                check_spares(output, [file.path], "the model itself")
            if not compiled:
                data = file.data_paths(files.read_model(file)[0])
                check_spares(output, data, "the model's external data")
        check_writable(output)


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def pack(
    file: IO[bytes], model: onnx.ModelProto, source: files.DataSource, settings: Settings
) -> None:
    """Moves large tensors out of `model` into members of their own, so it may pass 2 GB."""
    manifest = {
        "format": _FORMAT,
        "options": given_options(settings.options),
        "shapes": settings.shapes,
        "ranges": settings.ranges,
        "target": settings.target,
        "choices": settings.choices,
    }
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest))
        for number, tensor in enumerate(files.tensors_within(model)):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                content = files.external_bytes(tensor, source)
            elif len(content := memoryview(tensor.raw_data)) < _SMALLEST_DETACHED:
                continue
            archive.writestr(zipfile.ZipInfo(name := f"tensors/{number}"), content)
            files.point_at(tensor, name)
        archive.writestr(zipfile.ZipInfo(_MODEL), model.SerializeToString())


def unpack(source: files.ModelSource) -> tuple[files.ModelSource | files.Unpacked, Settings]:
    """The model in a compiled file, and its settings. Any other source passes through."""
    if isinstance(source, onnx.ModelProto) or not _is_compiled(source):
        return source, Settings()
    data: dict[str, Array] = {}
    with _opened(source) as (archive, model, settings):
        for tensor in files.tensors_within(model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                (entry,) = tensor.external_data
                if entry.key != "location":
                    raise zipfile.BadZipFile
                if entry.value not in data:
                    data[entry.value] = np.frombuffer(_member(archive, entry.value), np.uint8)
    return files.Unpacked(model.SerializeToString(), data), settings


@contextmanager
def _opened(
    source: str | os.PathLike[str] | bytes,
) -> Iterator[tuple[zipfile.ZipFile, onnx.ModelProto, Settings]]:
    """A compiled file, its model without the weights, and its settings."""
    file = files.OnnxFile.of(source) if isinstance(source, str | os.PathLike) else None
    subject = file or "the compiled model"
    try:
        with zipfile.ZipFile(file or io.BytesIO(source)) as archive:  # type: ignore[arg-type]
            manifest = json.loads(_member(archive, _MANIFEST))
            if manifest["format"] > _FORMAT:
                raise ModelError(
                    f"{subject} has format {manifest['format']}, and this release reads up to "
                    f"{_FORMAT}; upgrade onnx2cudnn"
                )
            model = onnx.ModelProto.FromString(_member(archive, _MODEL))
            if file:
                file.confirm(_checksum(archive, model))
            yield archive, model, _settings(manifest)
    except _DAMAGE:
        raise ModelError(f"{subject} is cut off or damaged; copy or compile it again") from None


def _checksum(archive: zipfile.ZipFile, model: onnx.ModelProto) -> object:
    """Identifies the graph and its weights, which compiling a file again leaves as they are.

    That does change the manifest, and may move a small tensor from a member into the graph.
    """
    graph, weights = _copy(model), []
    for tensor in files.tensors_within(graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            member = archive.getinfo(tensor.external_data[0].value)
            weights.append((member.file_size, member.CRC))
        else:
            weights.append((len(content := tensor.raw_data), zlib.crc32(content)))
        files.point_at(tensor, "")
    return hashlib.sha256(graph.SerializeToString()).digest(), weights


def _is_compiled(source: files.ModelSource) -> bool:
    size = _NAME_OFFSET + len(_MANIFEST)
    if isinstance(source, bytes | bytearray | memoryview):
        start = bytes(source[:size])
    elif isinstance(source, str | os.PathLike) and os.path.isfile(source):
        try:
            with open(source, "rb") as file:
                start = file.read(size)
        except OSError:  # the importer says why
            return False
    else:
        return False
    return start.startswith(b"PK\3\4") and start[_NAME_OFFSET:] == _MANIFEST.encode()


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Reading checks the CRC. Nothing is compressed, so no member outgrows the file."""
    member = archive.getinfo(name)
    if member.compress_type != zipfile.ZIP_STORED or member.compress_size > archive.start_dir:
        raise zipfile.BadZipFile
    return archive.read(member)


def _settings(manifest: Mapping[str, Any]) -> Settings:
    shapes = [
        {name: tuple(map(int, shape)) for name, shape in each.items()}
        for each in manifest["shapes"]
    ]
    options, choices = Options(**manifest["options"]), dict(manifest["choices"])
    ranges = [
        {name: [(int(low), int(high)) for low, high in axes] for name, axes in each.items()}
        for each in manifest.get("ranges", ())  # the first release had none
    ]
    return Settings(options, shapes, manifest["target"], choices, ranges)
