"""A bounded cache on disk. It is safe between processes, and a failure costs only time."""

from __future__ import annotations

import hashlib
import itertools
import os
from contextlib import suppress
from pathlib import Path

from onnx2cudnn._util.atomic import replacing

_CAPACITY = 1 << 30
_WRITES_BETWEEN_TRIMS = 256
_writes = itertools.count()


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "onnx2cudnn")
    return Path(os.environ.get("ONNX2CUDNN_CACHE_DIR") or default)


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.entry"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def load(key: str) -> bytes | None:
    """The content stored under `key`, unless it is missing or damaged."""
    path = _path(key)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)
    return entry[32:] if entry[:32] == _checksum(key, entry[32:]) else None


def store(key: str, content: bytes) -> None:
    with suppress(OSError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(_path(key)) as file:
            file.write(_checksum(key, content) + content)
        if next(_writes) % _WRITES_BETWEEN_TRIMS == 0:
            trim(_CAPACITY)


def trim(capacity: int) -> None:
    """Removes the entries used longest ago, until the rest take at most `capacity` bytes."""
    entries = []
    for path in (*directory().glob("*.entry"), *directory().glob("*.draft")):
        with suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (capacity := capacity - size) < 0:
            path.unlink(missing_ok=True)
