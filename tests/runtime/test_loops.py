"""A loop's cost must be linear in its trip count."""

import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from tests import inspection
from tests.runtime.recording import Recorder
from tests.support import assert_close, onnxruntime_session, parse

TRIPS = "s = Shape<end=1>(x) n = Squeeze(s)"


def over_rows(body):
    """`body` makes `row` from `x` and `i`."""
    loop = f"""{TRIPS} y = Loop(n, "") <body = b (int64 i, bool c) => (bool k, float[?] row) {{
        k = Identity(c) {body} }}>"""
    return parse("float[?,8] x", loop, zero=[0], one=[1])


def gathering(body):
    """`body` makes the sequence `more` from `items`, `row` and `i`."""
    loop = f"""{TRIPS} none = SequenceEmpty() rows = SplitToSequence<keepdims=0>(x)
        all = Loop(n, "", none) <body = b (int64 i, bool c, seq(float[8]) items) => (bool k, seq(float[8]) more) {{
            k = Identity(c) element = SequenceAt(rows, i) row = Tanh(element) {body} }}>
        y = ConcatFromSequence<axis=0, new_axis=1>(all)"""
    return parse("float[?,8] x", loop, two=2, nought=0)


# Each has an op or a sequence that keeps it from running as one batch.
LINEAR = {
    "a row": over_rows("r = Gather(x, i) row = Softsign(r)"),
    "a growing slice": over_rows(
        "j = Unsqueeze(i, zero) end = Add(j, one) seen = Slice(x, zero, end) row = ReduceL1<keepdims=0>(seen, zero)"
    ),
    "append": gathering("longer = SequenceInsert(items, row) more = Identity(longer)"),
    "append in a branch": gathering(
        """m = Mod(i, two) even = Equal(m, nought) more = If(even) <
        then_branch = t () => (seq(float[8]) a) { a = SequenceInsert(items, row) },
        else_branch = e () => (seq(float[8]) z) { z = Identity(items) }>"""
    ),
    "append in an inner loop": gathering(
        """more = Loop(two, "", items) <body = inner (int64 j, bool d, seq(float[8]) p) => (bool l, seq(float[8]) q) {
        l = Identity(d) q = SequenceInsert(p, row) }>"""
    ),
}
OTHERS = {
    "prepend": gathering("more = SequenceInsert(items, row, nought)"),
    "append its length": gathering(
        "count = SequenceLength(items) f = Cast<to=1>(count) v = Add(row, f) more = SequenceInsert(items, v)"
    ),
}


@pytest.mark.parametrize("name", [*LINEAR, *OTHERS])
def test_results_as_the_length_and_the_contents_change(placement, name):
    model, random = (LINEAR | OTHERS)[name], np.random.default_rng(0)
    oracle = onnxruntime_session(model)
    with Session(model, precision="fp32", **placement) as session:
        for length in (3, 9, 1, 20):
            x = np.empty((length, 8), np.float32)
            for _ in range(2):  # the same array, with other numbers
                x[...] = random.standard_normal(x.shape)
                assert_close([session.run({"x": x})["y"]], oracle.run(None, {"x": x}), 1e-5)


@pytest.mark.parametrize("name", LINEAR)
def test_more_iterations_build_few_more_programs(name):
    def programs(length):
        with Session(LINEAR[name], device="cpu") as session:
            session.run({"x": np.ones((length, 8), np.float32)})
            return len({variant.linked for variant in inspection.variants(session)})

    assert programs(256) <= programs(64) + 4  # two buckets for each doubling


def test_what_a_body_captures_is_copied_once():
    recorder = Recorder(LINEAR["a row"])
    recorder.run(x=(200, 8))
    assert recorder.device.copied_bytes == 200 * (8 * 4 + 8)  # `x`, and each iteration's number


def test_a_lookup_past_the_end_is_an_error():
    body = """rows = SplitToSequence(x) y = Loop(n, "") <body = b (int64 i, bool c) => (bool k, float[1] row) {
        k = Identity(c) row = SequenceAt(rows, i) }>"""
    session = Session(parse("float[2] x", body, n=3), device="cpu")
    with pytest.raises(InputError, match="position 2 is out of range for a sequence of 2"):
        session.run({"x": np.ones(2, np.float32)})
