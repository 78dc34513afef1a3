"""`prepare`, `report` and `save` work for any model that runs, whatever made-up inputs lead to."""

import numpy as np
import onnx
import pytest

from onnx2cudnn import ModelError, Session
from tests.support import assert_close, invoke, onnxruntime_session, parse

COUNTS_UP = """count, y = Loop(limit, go, zero, x) <body = b (int64 i, bool c, int64 k, float[2,6] s) => (bool more, int64 next, float[2,6] t) {
    next = Add(k, two) same = Equal(next, n) more = Not(same) t = Tanh(s) }>"""
FED_TRIPS = """trips = Div(huge, n) y = Loop(trips, "", x) <body = b (int64 i, bool c, float[2,6] s) => (bool more, float[2,6] t) {
    more = Identity(c) t = Tanh(s) }>"""
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(2, 6)
CASES = {
    "a fed Reshape target": (
        parse("float[2,6] x, int64[2] n", "r = Reshape(x, n) y = Softmax(r)"),
        [3, 4],
    ),
    "fed Split sizes": (
        parse("float[2,6] x, int64[2] n", "a, b = Split<axis=1>(x, n) y = Neg(b)"),
        [2, 4],
    ),
    "a loop that ones never end": (
        parse("float[2,6] x, int64 n", COUNTS_UP, limit=(1 << 63) - 1, go=True, zero=0, two=2),
        6,
    ),
    "a trip count that ones make huge": (
        parse("float[2,6] x, int64 n", FED_TRIPS, huge=1 << 60),
        1 << 58,
    ),
    "an index that ones put out of range": (
        parse("float[2,6] x, int64[1] n", "i = Add(n, n) g = Gather(x, i) y = NonZero(g)"),
        [0],
    ),
    "a size that ones make huge": (
        parse("float[2,6] x, int64[2] n", "s = Div(huge, n) y = Tile(x, s)", huge=[1 << 16] * 2),
        [1 << 15, 1 << 16],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_reported_saved_and_opened(device, name, tmp_path):
    model, numbers = CASES[name]
    inputs = {"x": X, "n": np.array(numbers)}
    with Session(model, device=device, precision="fp32") as session:
        assert "host" in [step["backend"] for step in session.report().to_dict()["partitions"]]
        session.save(tmp_path / "m.o2c")
    with Session(tmp_path / "m.o2c", device=device) as opened:
        expected = onnxruntime_session(model).run(None, inputs)
        assert_close([*opened.run(inputs).values()], expected, 1e-5)


def test_the_report_says_where_made_up_inputs_stopped_it(tmp_path):
    onnx.save(CASES["a fed Reshape target"][0], model := tmp_path / "m.onnx")
    assert invoke("compile", model, "-o", tmp_path / "m.o2c", "--device", "cpu").exit_code == 0
    printed = " ".join(invoke("report", tmp_path / "m.o2c", "--device", "cpu").stdout.split())
    assert "the rest is built in a real run" in printed and "cannot be reshaped" in printed


def test_a_fault_that_no_input_could_avoid_is_still_an_error():
    body = """y = Loop(three, "", x) <body = b (int64 i, bool c, float[2,6] s) => (bool more, float[2,6] t) {
        more = Identity(c) t = MatMul(s, s) }>"""
    with pytest.raises(ModelError, match="cannot be multiplied"):
        Session(parse("float[2,6] x", body, three=3), device="cpu").report()


def test_a_loop_of_known_length_is_followed_to_its_end():
    body = """last, rows = Loop(trips, "", x) <body = b (int64 i, bool c, float[6] s) => (bool more, float[6] t, float[6] row) {
        more = Identity(c) t = Tanh(s) row = Neg(s) }> y = Softmax(rows)"""
    report = Session(parse("float[6] x", body, trips=100), device="cpu").report()
    assert [100, 6] in [step.get("shape") for step in report.to_dict()["partitions"]]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_it_is_profiled(name):
    with Session(CASES[name][0], device="cuda") as session:
        assert session.report(profile=True).to_dict()["partitions"]
