"""Reads a compiled model's ZIP file, with no compiler. See docs/compiled-models.md."""

from __future__ import annotations

import functools
import hashlib
import io
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onnx2cudnn._ir.dims import Interval
from onnx2cudnn._ir.options import Options
from onnx2cudnn._ir.types import Array, Shape
from onnx2cudnn._program.libraries import VERSIONS
from onnx2cudnn._util.errors import DeviceError, InputError, ModelError
from onnx2cudnn._util.threads import COMPILING, thread_pool

FORMAT = 2
MANIFEST, MODEL, SEAL = "onnx2cudnn.json", "model.onnx", "seal"
_NAME_OFFSET = 30  # of a member's name in its header, after the lengths of that and its extras
_UNSEALED = "target", "choices"  # the fields that stored programs do not depend on
# What zipfile, json and our own checks raise on a damaged file.
_DAMAGE = (
    zipfile.BadZipFile,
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

Source: TypeAlias = str | os.PathLike[str] | bytes


@dataclass(frozen=True)
class Settings:
    """What a compiled model stores. `target` is what `choices` were tuned on, if anything."""

    options: Options = field(default_factory=Options)
    shapes: Sequence[Mapping[str, Shape]] = ()
    target: str | None = None
    choices: Mapping[str, Any] = field(default_factory=dict)
    ranges: Sequence[Mapping[str, Sequence[Interval]]] = ()

    @property
    def prepared(self) -> list[Mapping[str, tuple[Interval, ...]]]:
        """The shapes and then the ranges, all as ranges."""
        exact = ({x: [(n, n) for n in shape] for x, shape in each.items()} for each in self.shapes)
        return [{x: tuple(axes) for x, axes in each.items()} for each in (*exact, *self.ranges)]


def given_options(options: Options) -> dict[str, Any]:
    """The options that a user chooses, as arguments of a session."""
    return asdict(options)


@dataclass(frozen=True)
class Archive:
    """`programs` is the manifest's field, and `checks` are each member's size and CRC."""

    subject: str  # what messages call it
    settings: Settings
    programs: Mapping[str, Any] | None
    checks: Mapping[str, tuple[int, int]]
    members: Mapping[str, Array]

    def without_programs(self) -> Archive:
        kept = {
            x: y for x, y in self.members.items() if not x.startswith(("programs/", "weights/"))
        }
        return replace(self, members=kept)

    def has_programs_for(self, gpu_kind: str | None) -> bool:
        if not (self.programs and str(self.settings.target).startswith(f"{gpu_kind}, ")):
            return False
        try:
            return self.programs == requirements(VERSIONS.keys() & self.programs)
        except DeviceError:  # a library is missing, which opening the device will say
            return False


def requirements(libraries: Iterable[str]) -> dict[str, str]:
    """What programs that call these libraries can be stored for."""
    return {"release": _release()} | {title: VERSIONS[title]() for title in sorted(libraries)}


@functools.cache
def _release() -> str:
    """A digest of the package, since any change may alter what a stored launch means."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".cuh"))):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


def seal(manifest: Mapping[str, Any], members: Iterable[zipfile.ZipInfo]) -> bytes:
    """Ties programs to the model, weights and options that they were built from."""
    fields = {name: x for name, x in manifest.items() if name not in _UNSEALED}
    checks = [
        (x.filename, x.file_size, x.CRC) for x in members if x.filename not in (MANIFEST, SEAL)
    ]
    return hashlib.sha256(json.dumps([fields, sorted(checks)], sort_keys=True).encode()).digest()


@contextmanager
def blaming_damage(subject: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE:
        raise ModelError(f"{subject} is cut off or damaged; copy or compile it again") from None


def read_archive(source: Any, only: Iterable[str] | None = None) -> Archive:
    """Takes what `is_compiled`. Reads its members side by side, and then needs the file no more."""
    opened: io.BytesIO | Path
    if isinstance(source, bytes | bytearray | memoryview):
        subject, opened = "the compiled model", io.BytesIO(source := bytes(source))
    else:
        subject = f"'{(opened := Path(source))}'"
    with blaming_damage(subject), zipfile.ZipFile(opened) as file:
        listed = {member.filename: member for member in file.infolist()}
        # Nothing is compressed, so the members cannot outgrow the file.
        if sum(member.file_size for member in listed.values()) > file.start_dir:
            raise zipfile.BadZipFile
        read = functools.partial(_read_member, source)
        manifest = json.loads(read(listed[MANIFEST]).tobytes())
        if manifest["format"] > FORMAT:
            raise ModelError(
                f"{subject} has format {manifest['format']}, and this release reads up to "
                f"{FORMAT}; upgrade onnx2cudnn"
            )
        if (programs := manifest.get("programs")) is not None or SEAL in listed:
            if read(listed[SEAL]).tobytes() != seal(manifest, listed.values()):
                raise ModelError(f"{subject} was altered after it was compiled; compile it again")
        names = sorted(only or listed.keys() | {MODEL}, key=lambda name: -listed[name].file_size)
        with thread_pool(COMPILING) as threads:
            members = dict(zip(names, threads.map(read, map(listed.get, names)), strict=True))
        checks = {name: (member.file_size, member.CRC) for name, member in listed.items()}
        return Archive(subject, _settings(manifest), programs, checks, members)


def _read_member(source: Source, member: zipfile.ZipInfo) -> Array:
    """As `ZipFile.read`, which would take a lock and make copies."""

    def read(offset: int, size: int) -> Array:
        if isinstance(source, bytes):
            return np.frombuffer(source, np.uint8, size, offset).copy()
        return np.fromfile(source, np.uint8, size, offset=offset)

    lengths = struct.unpack("<2H", read(member.header_offset + _NAME_OFFSET - 4, 4).data)
    content = read(member.header_offset + _NAME_OFFSET + sum(lengths), member.file_size)
    if (content.size, zlib.crc32(content.data)) != (member.file_size, member.CRC):
        raise zipfile.BadZipFile
    content.flags.writeable = False
    return content


def is_compiled(source: object) -> bool:
    size = _NAME_OFFSET + len(MANIFEST)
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
    return start.startswith(b"PK\3\4") and start[_NAME_OFFSET:] == MANIFEST.encode()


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
