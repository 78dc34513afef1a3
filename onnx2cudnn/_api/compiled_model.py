"""Where a model came from, and writing it with all its data as a compiled model."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnx2cudnn._api import archive
from onnx2cudnn._api.archive import Archive, Settings, given_options, is_compiled, read_archive
from onnx2cudnn._api.overwriting import check_output
from onnx2cudnn._importer.reading import files
from onnx2cudnn._runtime.programs.storing import ProgramWriter
from onnx2cudnn._runtime.weights import digest

_SMALLEST_DETACHED = 1 << 16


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

    def open(self, compiled: Archive | None) -> files.ModelSource | files.Unpacked:
        """What to load. From then on `read` gives just what was loaded, or refuses."""
        if not compiled:
            return self._source
        self._compiled = unpack(compiled), compiled.settings
        if isinstance(self._source, files.OnnxFile):
            self._source.confirm(_checksum(compiled))
        else:
            self._source = b""
        return self._compiled[0]

    def read(self) -> tuple[onnx.ModelProto, files.DataSource, Settings]:
        """A model that may be changed, what gives its weights, and its settings."""
        source = self._source
        if not self._compiled:
            source = _copy(source) if isinstance(source, onnx.ModelProto) else source
            return *files.read_model(source), Settings()
        unpacked, settings = self._compiled
        if isinstance(source, files.OnnxFile):
            if not is_compiled(source):
                raise files.changed(source.path)
            source.confirm(_checksum(now := read_archive(source, only=[archive.MODEL])))
            settings = now.settings
        return *files.read_model(unpacked), settings

    def check_output(self, output: Path, recompiles: bool = False) -> None:
        file = self._source
        check_output(output, file if isinstance(file, files.OnnxFile) else None, recompiles)


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def pack(
    file: IO[bytes],
    model: onnx.ModelProto,
    source: files.DataSource,
    settings: Settings,
    programs: ProgramWriter | None = None,
) -> None:
    """Moves large tensors out of `model` into members of their own, so it may pass 2 GB."""
    manifest = {
        "format": archive.FORMAT,
        "options": given_options(settings.options),
        "shapes": settings.shapes,
        "ranges": settings.ranges,
        "target": settings.target,
        "choices": settings.choices,
        "programs": programs and archive.requirements(programs.libraries),
    }
    written: dict[str, str] = {}
    with zipfile.ZipFile(file, "w") as packed:
        packed.writestr(zipfile.ZipInfo(archive.MANIFEST), json.dumps(manifest))
        for number, tensor in enumerate(files.tensors_within(model)):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                content = files.external_bytes(tensor, source)
            elif len(content := memoryview(tensor.raw_data)) < _SMALLEST_DETACHED:
                continue
            packed.writestr(zipfile.ZipInfo(name := f"tensors/{number}"), content)
            files.point_at(tensor, name)
            if programs:
                written[digest(np.frombuffer(content, np.uint8))] = name
        packed.writestr(zipfile.ZipInfo(archive.MODEL), model.SerializeToString())
        if programs:
            for name, member in programs.members(written):
                packed.writestr(zipfile.ZipInfo(name), member)
            packed.writestr(
                zipfile.ZipInfo(archive.SEAL), archive.seal(manifest, packed.infolist())
            )


def unpack(compiled: Archive) -> files.Unpacked:
    data = {}
    with archive.blaming_damage(compiled.subject):
        for tensor in files.tensors_within(model := _outline(compiled)):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                (entry,) = tensor.external_data
                if entry.key != "location":
                    raise zipfile.BadZipFile
                data[entry.value] = compiled.members[entry.value]
    return files.Unpacked(model.SerializeToString(), data)


def _outline(compiled: Archive) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(compiled.members[archive.MODEL].tobytes())
    except DecodeError:
        raise zipfile.BadZipFile from None


def _checksum(compiled: Archive) -> object:
    """Identifies the graph and its weights, which compiling a file again leaves as they are.

    That does change the manifest, and may move a small tensor from a member into the graph.
    """
    weights = []
    with archive.blaming_damage(compiled.subject):
        for tensor in files.tensors_within(graph := _outline(compiled)):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                weights.append(compiled.checks[tensor.external_data[0].value])
            else:
                weights.append((len(content := tensor.raw_data), zlib.crc32(content)))
            files.point_at(tensor, "")
    return hashlib.sha256(graph.SerializeToString()).digest(), weights
