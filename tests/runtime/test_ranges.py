"""Ranges of shapes: what `prepare` builds for them, and what a compiled model keeps."""

import json
import warnings

import numpy as np
import onnx
import pytest

from onnx2cudnn import InputError, Session
from tests.runtime.recording import Recorder
from tests.shape_models import DETECTOR, READER, TEXT, line, page, sentences
from tests.support import TOLERANCES, assert_close, invoke, onnxruntime_session

TOKENS = dict.fromkeys(["ids", "mask"], ((1, 2), (5, 12)))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path / "cache"))


def test_a_prepared_request_only_replays_a_graph():
    recorder, random = Recorder(TEXT, precision="fp16"), np.random.default_rng(0)
    recorder.prepare(dict.fromkeys(["ids", "mask"], ((1, 5), (3, 20))))
    used = recorder.device.used_bytes
    for batch in range(1, 6):
        for length in range(3, 21):
            assert recorder.run(**sentences(random, batch, length)).keys() == {"replay", "launch"}
    assert recorder.device.used_bytes == used


def test_memory_stays_flat_past_the_size_of_the_cache():
    recorder, random = Recorder(TEXT, precision="fp16"), np.random.default_rng(0)
    shapes = [(batch, length) for batch in range(1, 33) for length in range(17, 49)]
    used = []
    for _ in range(4):  # a bucket gets its graph on its third run
        events = [recorder.run(**sentences(random, *shape)) for shape in shapes]
        used.append(recorder.device.used_bytes)
    assert len(set(used)) == 1
    assert all(each.keys() == {"replay", "launch"} for each in events)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize(
    ("model", "ranges", "feed", "sizes"),
    [
        (TEXT, TOKENS, sentences, [(1, 5), (2, 12), (2, 9), (1, 8), (3, 30)]),
        (DETECTOR, {"x": (1, 3, (36, 48), (36, 64))}, page, [(36, 36), (48, 64), (40, 52), (8, 8)]),
    ],
    ids=["text", "detector"],
)
def test_results_inside_and_outside_a_range(placement, precision, model, ranges, feed, sizes):
    oracle, random = onnxruntime_session(model), np.random.default_rng(0)
    with Session(model, precision=precision, **placement) as session:
        session.prepare(ranges)
        for inputs in (feed(random, *size) for size in sizes):
            got = [*session.run(inputs).values()]
            assert_close(got, oracle.run(None, inputs), TOLERANCES[precision])


def test_a_pin_is_named_by_prepare_and_by_the_report(placement):
    ranges, inputs = {"x": (1, 8, (5, 16))}, line(np.random.default_rng(0), 11)
    with Session(READER, precision="fp32", **placement) as session:
        with pytest.warns(RuntimeWarning, match="axis 2 of input 'x' is pinned by LSTM_2"):
            session.prepare(ranges)
        report = session.report(ranges)
        got = [*session.run(inputs).values()]
    assert [pin["node"] for pin in report.to_dict()["pinned"]] == ["LSTM_2", "LSTM_4"]
    assert "is pinned by LSTM_2" in str(report)
    assert_close(got, onnxruntime_session(READER).run(None, inputs), TOLERANCES["fp32"])


def test_the_report_shows_symbolic_shapes_and_their_bucket():
    report = Session(TEXT, device="cpu", precision="fp16").report(TOKENS)
    assert report.to_dict()["buckets"] == [
        {"size": "batch", "least": 2, "most": 2},
        {"size": "length", "least": 9, "most": 12},
    ]
    assert {step["serves"] for step in report.to_dict()["partitions"]} == {"prefix", "sized"}
    assert "batch 2..2, length 9..12" in str(report)


def test_a_compiled_model_keeps_its_ranges(placement, tmp_path, monkeypatch):
    inputs, file = sentences(np.random.default_rng(0), 2, 7), tmp_path / "text.o2c"
    with Session(TEXT, precision="fp16", **placement) as session:
        session.prepare(TOKENS)
        session.save(file)
        report = session.report(TOKENS).to_dict()
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path / "empty"))
    with warnings.catch_warnings(action="error"), Session(file, **placement) as session:
        assert session.report().to_dict() == report
        got = [*session.run(inputs).values()]
    assert_close(got, onnxruntime_session(TEXT).run(None, inputs), TOLERANCES["fp16"])


def test_the_commands_take_ranges(tmp_path):
    onnx.save(DETECTOR, path := tmp_path / "detector.onnx")
    file, flags = tmp_path / "detector.o2c", ("--device", "cpu", "--json")
    invoke("compile", path, "-o", file, "--shape", "1x3x8..16x8..32", *flags)
    buckets = json.loads(invoke("report", file, *flags).stdout)["buckets"]
    assert {"size": "width", "least": 25, "most": 32} in buckets
    refused = invoke("run", path, "--shape", "1x3x8..16x8", *flags)
    assert refused.exit_code == 2 and "range" in refused.stderr


@pytest.mark.parametrize(
    ("axis", "message"),
    [((9, 3), "9"), ((-1, 3), "-1"), ((1, 2, 3), "least, greatest"), ((1, 2**20), "buckets")],
)
def test_a_range_that_makes_no_sense(axis, message):
    with pytest.raises(InputError, match=message):
        Session(DETECTOR, device="cpu").prepare({"x": (axis, 3, (4, 256), (4, 256))})
