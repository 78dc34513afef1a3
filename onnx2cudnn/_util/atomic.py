"""Writes a file whole or not at all, and never over one that is being read."""

from __future__ import annotations

import errno
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from onnx2cudnn._util.errors import Error

_DESCRIPTORS = "/proc/self/fd"
_REMEDIES = {
    errno.ENOENT: "make its folder first",
    errno.EISDIR: "name a file in it",
    errno.ENAMETOOLONG: "give it a shorter name",
}


def check_spares(output: Path, sources: Iterable[Path], role: str) -> None:
    """Refuses an output that is one of `sources`, by whatever path or link."""
    for source in sources:
        with suppress(OSError, ValueError):  # what is not there cannot be lost
            if source.is_file() and source.samefile(os.path.realpath(output)):
                raise Error(f"'{output}' is {role}, which is being read; write to another file")


def check_writable(path: Path) -> None:
    """Raises now what `output_file` would raise after the work is done."""
    with _explaining_failure(path):
        if not _is_stream(path):
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()


@contextmanager
def output_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that a user asked for. A link is followed, and a pipe or device is written to."""
    with _explaining_failure(path):
        if _is_stream(path):
            with path.open("wb") as file:
                yield file
        else:
            with replacing(Path(os.path.realpath(path))) as file:
                with suppress(OSError):  # there is no old file, or its file system has no modes
                    os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
                yield file
                file.flush()
                os.fsync(file.fileno())


def _is_stream(path: Path) -> bool:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    except ValueError as error:  # a NUL, or a character that the file system cannot encode
        raise OSError(str(error)) from None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    return not stat.S_ISREG(mode)


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "write to another place")
        raise Error(f"cannot write '{path}': {error.strerror or error}; {remedy}") from None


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
