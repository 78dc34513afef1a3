"""Reads a model file without its weights, which become external data in that same file.

Protobuf would copy every weight three times on its way to an array. This walks just enough of the
wire format to step over them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

from onnx import GraphProto, ModelProto, TensorProto

_SMALLEST_WEIGHT = 1 << 16  # bytes
_MOST_FIELDS = 1 << 16  # beyond which walking them here costs more than it saves
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_TO_TENSORS = ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER
_PLACING = {TensorProto.EXTERNAL_DATA_FIELD_NUMBER, TensorProto.DATA_LOCATION_FIELD_NUMBER}
_PLACED_INSIDE = TensorProto(data_location=TensorProto.DEFAULT).SerializeToString()


class _Irregular(Exception):
    pass


class _Field(NamedTuple):
    number: int
    start: int
    content: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.content


def read_outline(path: Path) -> bytes:
    """Anything unusual gives the whole file instead, for protobuf to judge."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        if size > _SMALLEST_WEIGHT and re.fullmatch(r"[\w .+=,()-]+", path.name):
            try:
                return _outline(file, path.name, 0, size, _TO_TENSORS)
            except _Irregular:
                file.seek(0)
        return file.read()


def _outline(file: BinaryIO, name: str, start: int, end: int, path: Sequence[int]) -> bytes:
    """A message, in which the field numbers of `path` lead to tensors."""
    fields = list(islice(_fields(file, start, end), _MOST_FIELDS))
    if len(fields) == _MOST_FIELDS:
        raise _Irregular
    if not path:
        return _without_data(file, name, start, end, fields)
    parts = []
    for field in fields:
        if field.number == path[0] and field.size >= _SMALLEST_WEIGHT:
            parts.append(_read(file, start, field.start))
            inner = _outline(file, name, field.content, field.end, path[1:])
            parts += [_encoded(field.number << 3 | _SIZED), _encoded(len(inner)), inner]
            start = field.end
    return b"".join([*parts, _read(file, start, end)])


def _without_data(file: BinaryIO, name: str, start: int, end: int, fields: list[_Field]) -> bytes:
    """A tensor, with the place of large raw data standing in for the data."""
    raw = [field for field in fields if field.number == TensorProto.RAW_DATA_FIELD_NUMBER]
    placing = (_read(file, f.start, f.end) for f in fields if f.number in _PLACING)
    if len(raw) > 1 or any(content != _PLACED_INSIDE for content in placing):
        raise _Irregular
    if not raw or (data := raw[0]).size < _SMALLEST_WEIGHT:
        return _read(file, start, end)
    place = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in {"location": name, "offset": data.content, "length": data.size}.items():
        place.external_data.add(key=key, value=str(value))
    # It goes last, as the last of a field's values is the one that counts.
    return _read(file, start, data.start) + _read(file, data.end, end) + place.SerializeToString()


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        file.seek(start)
        number, kind = divmod(_varint(file), 8)
        size = _varint(file) if kind in (_VARINT, _SIZED) else _FIXED_BYTES.get(kind, end)
        content = file.tell()
        field = _Field(number, start, content, content if kind == _VARINT else content + size)
        if not number or field.end > end:
            raise _Irregular
        yield field
        start = field.end


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise _Irregular


def _encoded(number: int) -> bytes:
    rest = number >> 7
    return bytes([number & 0x7F | 0x80]) + _encoded(rest) if rest else bytes([number])
