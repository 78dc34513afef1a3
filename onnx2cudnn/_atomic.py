"""Writes a file whole, or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from onnx2cudnn._errors import Error

_DESCRIPTORS = "/proc/self/fd"


@contextmanager
def output_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that a user asked for. A link is followed, and a pipe or device is written to."""
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
        else:
            with replacing(Path(os.path.realpath(path))) as file:
                with suppress(OSError):  # there is no old file, or its file system has no modes
                    os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
                yield file
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise Error(f"cannot write '{path}': {error.strerror or error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` if the block ends well.

    Where the file system allows, it has no name until then, so that a kill leaves nothing behind.
    """
    draft = path.parent / f".onnx2cudnn-{os.urandom(8).hex()}.draft"
    try:
        unnamed = _open_unnamed(path.parent)
        with unnamed or draft.open("xb") as file:
            yield file
            file.flush()
            if unnamed:  # given any descriptor, Python calls linkat, which follows the link
                os.link(f"{_DESCRIPTORS}/{file.fileno()}", draft, src_dir_fd=file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _open_unnamed(folder: Path) -> IO[bytes] | None:
    try:
        os.stat(_DESCRIPTORS)
        return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None
