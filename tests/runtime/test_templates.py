"""How often a model is compiled as its shapes change. Every result is checked."""

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._runtime.programs import engine
from tests import inspection
from tests.shape_models import DETECTOR, READER, TEXT, line, page, sentences
from tests.support import TOLERANCES, assert_close, onnxruntime_session, parse


@pytest.fixture
def exact_compilations(monkeypatch):
    """The op types of each segment that gets compiled for exact sizes."""
    segments, compile_segment = [], engine.compile_segment

    def counted(entry, *arguments):
        template = compile_segment(entry, *arguments)
        nodes = entry.block.nodes[entry.position : template.segment.end]
        segments.append([node.op_type for node in nodes])
        return template

    monkeypatch.setattr(engine, "compile_segment", counted)
    return segments


def run_all(session, model, requests, precision="fp32"):
    oracle = onnxruntime_session(model)
    for inputs in requests:
        got = [*session.run(inputs).values()]
        assert_close(got, oracle.run(None, inputs), TOLERANCES[precision])


@pytest.mark.parametrize(
    ("model", "feed", "sizes"),
    [
        (TEXT, sentences, [(batch, n) for batch in range(1, 7) for n in range(1, 41)]),
        (DETECTOR, page, [(4 * h, 4 * w) for h in range(1, 16) for w in range(1, 16)]),
    ],
    ids=["text", "detector"],
)
def test_hundreds_of_shapes_share_one_template(placement, exact_compilations, model, feed, sizes):
    random = np.random.default_rng(0)
    requests = (feed(random, *size) for size in random.permutation(sizes))
    with Session(model, precision="fp32", **placement) as session:
        run_all(session, model, requests)
        assert inspection.engine_of(session).templates.compiled == 1
    assert len(exact_compilations) == 1  # the first shape


def test_only_the_node_that_pins_is_compiled_for_each_size(placement, exact_compilations):
    random = np.random.default_rng(0)
    with Session(READER, precision="fp32", **placement) as session:
        run_all(session, READER, (line(random, width) for width in range(8, 16)))
        exact_compilations.clear()
        before = inspection.engine_of(session).templates.compiled
        run_all(session, READER, (line(random, width) for width in range(16, 40)))
        assert inspection.engine_of(session).templates.compiled == before
    assert exact_compilations == [["LSTM"]] * 2 * 24


def test_a_size_that_never_varies_splits_nothing(exact_compilations):
    random = np.random.default_rng(0)
    model = parse("float[n,d,d] x", "e = Tanh(x) v = Det(e) y = Neg(v)")
    with Session(model, device="cpu", precision="fp32") as session:
        for _ in range(3):
            run_all(session, model, [{"x": random.standard_normal((2, 3, 3), np.float32)}])
    assert exact_compilations == [["Tanh", "Det", "Neg"]]


def test_rows_that_are_a_quotient_stay_in_buckets(placement, exact_compilations):
    """ConvNeXt's patches, of which there would be none in a small enough image."""
    body = "c = Conv<strides=[4,4]>(x, w) t = Transpose<perm=[0,2,3,1]>(c) y = MatMul(t, m)"
    model = parse("float[1,3,h,w] x", body, weights="float[8,3,4,4] w, float[8,8] m")
    random = np.random.default_rng(0)
    with Session(model, precision="fp32", tune="off", **placement) as session:
        run_all(session, model, (page(random, size, size + 9) for size in (20, 23, 41)))
    assert not exact_compilations


def test_tensorflow_style_shapes_share_one_template(placement, exact_compilations):
    """Channels-last, SAME padding with a stride, and shape arithmetic in int32 and float."""
    body = """t = Transpose<perm=[0,3,1,2]>(x) c = Conv<strides=[2,2], auto_pad="SAME_UPPER">(t, w)
        b = Transpose<perm=[0,2,3,1]>(c) s = Shape(b) narrow = Cast<to=6>(s) f = Cast<to=1>(narrow)
        hw = Slice(f, one, three) i = Cast<to=6>(hw) area = ReduceProd(i) first = Slice(narrow, zero, one)
        parts = Concat<axis=0>(first, area, eight) target = Cast<to=7>(parts) y = Reshape(b, target)"""
    constants = {"zero": [0], "one": [1], "three": [3], "eight": np.int32([8])}
    model = parse("float[n,h,w,3] x", body, weights="float[8,3,3,3] w", **constants)
    random = np.random.default_rng(0)
    shapes = random.integers([1, 1, 1, 3], [3, 12, 12, 4], (30, 4))
    with Session(model, precision="fp32", tune="off", **placement) as session:
        run_all(session, model, ({"x": random.standard_normal(s, np.float32)} for s in shapes))
        assert inspection.engine_of(session).templates.compiled == 1
    assert not exact_compilations


def test_an_empty_cache_and_an_empty_piece_pin_nothing(placement, exact_compilations):
    """A rotary embedding that turns whole heads leaves an empty rest."""
    model = parse(
        "float[n,2,length,8] x, float[n,2,past,8] cache, int64[n,length] at",
        "r = RotaryEmbedding(x, cos, sin, at) y = Concat<axis=2>(cache, r)",
        weights="float[9,4] cos, float[9,4] sin",
        opset=23,
    )
    random = np.random.default_rng(0)
    requests = (
        {
            "x": random.standard_normal((n, 2, length, 8), np.float32),
            "cache": np.zeros((n, 2, 0, 8), np.float32),
            "at": random.integers(0, 9, (n, length)),
        }
        for n, length in [(1, 3), (2, 5), (3, 1), (4, 4)]
    )
    with Session(model, precision="fp32", tune="off", **placement) as session:
        run_all(session, model, requests)
        assert inspection.engine_of(session).templates.compiled == 1
    assert not exact_compilations


def test_a_guard_gets_a_second_template_and_no_more(placement):
    model = parse("float[n] x", "y = Slice(x, zero, ten)", zero=[0], ten=[10])
    with Session(model, tune="off", **placement) as session:
        run_all(session, model, ({"x": np.arange(n, dtype="f")} for n in range(30)))
        assert inspection.engine_of(session).templates.compiled == 2


def test_with_tuning_off_no_bit_depends_on_what_ran_before(placement):
    random = np.random.default_rng(0)
    requests = [sentences(random, *size) for size in [(2, 9), (1, 1), (5, 40), (2, 11)]]
    results = []
    for order in (1, -1):
        with Session(TEXT, precision="fp16", tune="off", **placement) as session:
            results.append([session.run(inputs)["y"] for inputs in requests[::order]][::order])
    assert_close(*results, 0)


def test_answers_reach_their_own_nodes_once_a_shape_is_tuned(placement):
    """With symbols, the branch's shape arithmetic is asked for too. With integers it folds."""
    branch = """k = Shape(x) o = ConstantOfShape(k) a = Abs(n) p = Expand(one, a) b = Add(a, a)
    q = Expand(one, b) u = ReduceSum<keepdims=0>(p) v = ReduceSum<keepdims=0>(q) w = Sub(v, u) t = Add(o, w)"""
    body = f"""y = If(flag) <then_branch = a () => (float[s] t) {{ {branch} }},
                            else_branch = b () => (float[s] e) {{ e = Neg(x) }}>"""
    model = parse("float[s] x, int64[1] n, bool flag", body, one=[1.0])
    with Session(model, **placement) as session:
        for size in (2, 3, 4, *[5] * 120):
            inputs = {"x": np.ones(size, "f"), "n": np.array([3]), "flag": np.array(True)}
            assert_close(session.run(inputs)["y"], np.full(size, 3, "f"), 0)


@pytest.mark.parametrize("sizes", [(1, 4, 4), (3, 17, 17), (2, 9, 30), (2, 3, 7)])
@pytest.mark.parametrize("window", [2, 7])
def test_flattened_pixels_are_read_within_their_buffer(placement, window, sizes):
    """A bound on `h * (w - 1)` must not give a static plan more rows than the image has room for."""
    body = "c = Conv(x, w) f = Reshape(c, flat) t = Transpose<perm=[0,2,1]>(f) y = MatMul(t, m)"
    weights = f"float[16,8,1,{window}] w, float[16,24] m"
    model = parse("float[n,8,h,w_] x", body, weights=weights, flat=[0, 0, -1])
    batch, height, width = sizes
    x = np.random.default_rng(0).standard_normal((batch, 8, height, max(width, window)), "f")
    with Session(model, precision="fp32", tune="off", **placement) as session:
        run_all(session, model, [{"x": x}])
        (product,) = (s for s in inspection.steps(session) if s.partition.kind == "matmul")
    # The bound is loose only in a bucket that also holds images narrower than the window.
    assert product.serves == ("sized" if window == 7 and width <= 8 else "prefix")
