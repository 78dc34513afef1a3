import os
import resource
import subprocess
import sys

import pytest

from onnx2cudnn._device.nvrtc import compile_cubin
from onnx2cudnn._util import disk_cache
from tests.support import ROOT


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_damaged_entry_is_a_miss(folder):
    disk_cache.store("key", b"content")
    assert disk_cache.load("key") == b"content"
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert disk_cache.load("key") is None


def test_a_cache_that_cannot_be_written_is_a_miss(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(folder / "file"))
    disk_cache.store("key", b"content")
    assert disk_cache.load("key") is None


def test_trimming_keeps_what_was_used_last(folder):
    for key in "abc":
        disk_cache.store(key, bytes(968))
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    disk_cache.load("a")
    disk_cache.trim(1000)
    assert [key for key in "abc" if disk_cache.load(key)] == ["a"]


def test_a_full_disk_leaves_the_old_entry(folder):
    disk_cache.store("key", b"old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        disk_cache.store("key", bytes(100_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (disk_cache.load("key"), len(os.listdir(folder))) == (b"old", 1)


@pytest.mark.skipif(os.getuid() == 0, reason="root may write anywhere")
def test_a_read_only_cache_is_still_read(folder):
    disk_cache.store("key", b"old")
    folder.chmod(0o500)
    disk_cache.store("key", b"new")
    folder.chmod(0o700)
    assert disk_cache.load("key") == b"old"


@pytest.mark.parametrize("damage", [b"", b"\0" * 5000, "another entry", "a folder"])
def test_a_kernel_compiles_past_any_damage(folder, damage):
    source = 'extern "C" __global__ void run() {}'
    cubin = compile_cubin(source, 90)
    (entry,) = folder.iterdir()
    entry.unlink()
    if damage == "a folder":
        entry.mkdir()
    elif damage == "another entry":
        disk_cache.store("other", b"content")
        next(folder.iterdir()).rename(entry)
    else:
        entry.write_bytes(damage)
    assert compile_cubin(source, 90) == cubin


def test_racing_processes_read_whole_entries_or_none(folder):
    script = """
import sys
from onnx2cudnn._util import disk_cache
sys.stdin.read()
for turn in range(200):
    disk_cache.store("key", sys.argv[1].encode() * 100_000)
    assert disk_cache.load("key") in (None, *(letter.encode() * 100_000 for letter in "abc"))
    if turn % 16 == 0:
        disk_cache.trim(0)"""
    command = [sys.executable, "-c", script]
    racers = [subprocess.Popen([*command, x], cwd=ROOT, stdin=subprocess.PIPE) for x in "abc"]
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert len(os.listdir(folder)) <= 1
