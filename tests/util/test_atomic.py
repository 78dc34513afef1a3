import os
import signal
import subprocess
import sys

import pytest

from onnx2cudnn import Error
from onnx2cudnn._util import atomic
from onnx2cudnn._util.atomic import output_file
from tests.support import ROOT


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_write_leaves_the_old_file(tmp_path, blow):
    (path := tmp_path / "out").write_bytes(b"old")
    script = f"""
import pathlib, signal, sys
from onnx2cudnn._util.atomic import output_file
signal.signal(signal.SIGINT, signal.default_int_handler)
with output_file(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(1 << 20))
    signal.raise_signal({blow})"""
    result = subprocess.run([sys.executable, "-c", script, path], cwd=ROOT, capture_output=True)
    assert (result.returncode, path.read_bytes()) == (-blow, b"old")
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("on this file system a draft has a name, and a kill leaves it behind")
    assert os.listdir(tmp_path) == ["out"]


def test_writing_where_files_must_have_names(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_DESCRIPTORS", str(tmp_path / "absent"))
    with output_file(path := tmp_path / "out") as file:
        file.write(b"old")
    with pytest.raises(KeyboardInterrupt), output_file(path):
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_bytes()) == (["out"], b"old")


def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / "out").touch(0o600)
    with output_file(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("target")
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        for name in ("link", "pipe"):
            with output_file(tmp_path / name) as file:
                file.write(b"new")
        assert pipe.read() == (tmp_path / "target").read_bytes() == b"new"


@pytest.mark.parametrize(
    ("name", "cause"), [("absent/out", "No such file"), (".", "Is a directory")]
)
def test_a_place_that_cannot_be_written(tmp_path, name, cause):
    with pytest.raises(Error, match=f"cannot write .*{cause}"), output_file(tmp_path / name):
        pass
