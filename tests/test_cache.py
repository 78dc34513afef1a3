import os

import pytest

from onnx2cudnn import _cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_damaged_entry_is_a_miss(folder):
    _cache.store("key", b"content")
    assert _cache.load("key") == b"content"
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert _cache.load("key") is None


def test_a_cache_that_cannot_be_written_is_a_miss(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(folder / "file"))
    _cache.store("key", b"content")
    assert _cache.load("key") is None


def test_trimming_keeps_what_was_used_last(folder):
    for key in "abc":
        _cache.store(key, bytes(968))
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    _cache.load("a")
    _cache.trim(1000)
    assert [key for key in "abc" if _cache.load(key)] == ["a"]
