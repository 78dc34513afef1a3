"""Nothing of a session outlives it, and its own caches stay bounded."""

import gc
import itertools
from collections import Counter

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._api.internals import context_of
from onnx2cudnn._importer.model import Block
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import Scope
from onnx2cudnn._runtime.programs import templates, variants
from tests.support import assert_close, parse

LOOP = """y = Loop(trips, "", x) <body = b (int64 i, bool go, float[n,16] a) => (bool on, r)
    <float[1] gain = {2}> { on = Identity(go) r = Mul(a, gain) }>"""
SCAN = """y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1],
    body = b (float[n] column) => (float[n] r) { r = Relu(column) }>"""
MODELS = {
    "layers": parse("float[n,16] x", "h = MatMul(x, w) y = Softmax(h)", weights="float[16,16] w"),
    "expand": parse("float[n,16] x", "s = Shape(x) y = Expand(w, s)", weights="float[1,16] w"),
    "loop": parse("float[n,16] x", LOOP, trips=2),
    "scan": parse("float[n,16] x", SCAN),
    "dft": parse("float[n,16] x", "c = Unsqueeze(x, last) y = DFT(c)", last=[2]),
    "resize": parse("float[n,16] x", 'y = Resize<mode="linear">(x, "", s)', s=[2.0, 1.0]),
}


def census():
    while gc.collect():  # a weak dictionary lets go of its value a collection after its key
        pass
    return Counter(type(x) for x in gc.get_objects() if type(x) in (Block, Constant, Scope))


def rows(count):
    return {"x": np.random.default_rng(count).standard_normal((count, 16), "f")}


@pytest.mark.parametrize("name", MODELS)
def test_nothing_outlives_a_session(placement, name):
    before = census()
    with Session(MODELS[name], tune="off", **placement) as session:
        for count in (3, 5):
            session.run(rows(count))
        assert census() - before
    del session
    assert not census() - before


def many_outputs(count):
    names = [f"y{i}" for i in range(count)]
    body = " ".join(f"{y} = Add(x, {y}_shift)" for y in names)
    shifts = {f"{y}_shift": float(i + 1) for i, y in enumerate(names)}
    choices = [each for n in range(1, count) for each in itertools.combinations(names, n)]
    return parse("float[n,16] x", body, " ".join(names), **shifts), choices


def test_each_of_many_choices_of_outputs_compiles_once(placement):
    model, choices = many_outputs(7)
    with Session(model, tune="off", **placement) as session:
        for count, only in itertools.product((3, 4), choices[:70]):
            got = session.run(inputs := rows(count), only=only)
            assert_close([got[y] for y in only], [inputs["x"] + (int(y[1]) + 1) for y in only], 0)
        assert context_of(session).engine.templates.compiled == 70


def test_a_choice_of_outputs_is_forgotten_with_its_programs(monkeypatch):
    monkeypatch.setattr(variants, "_MOST_OF_A_KIND", 4)
    monkeypatch.setattr(templates, "_MOST_FORMS", 4)
    model, choices = many_outputs(5)
    before, buffers = census(), {"y0": np.empty((3, 16), "f")}  # with a buffer, no replay is kept
    with Session(model, device="cpu", tune="off") as session:
        for only in (each for each in choices if "y0" in each):
            session.run(rows(3), only=only, outputs=buffers)
        held = census() - before
    assert (held[Block], held[Scope]) == (1 + 4, 4)
