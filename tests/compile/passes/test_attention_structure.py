"""Masks as expressions, their spans, caps and sinks, on each kernel and in buckets."""

import dataclasses

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._backends.effort import EFFORTS
from onnx2cudnn._ir import ops
from tests import inspection, offline
from tests.backends.kernels.test_tensor_cores import check_each
from tests.compile.passes.test_attention import LOWEST, SCALED, attention, check_fused
from tests.fuzzing import attention as drawn
from tests.support import TOLERANCES, assert_close, check, onnxruntime_session, parse, partitions

PLAIN = drawn.Case(
    0, "ops", "fp16", heads=4, key_heads=2, width=64, causal=True, window=None, padding=None, cap=0,
    sinks=False, slopes=False, fill=-np.inf, hiding="add", guarded=False, shapes=(),
)  # fmt: skip
STRUCTURES = {
    "causal and padded": {"padding": "left", "guarded": True},
    "Gemma 2": {"cap": 50.0, "window": 100, "fill": LOWEST, "padding": "right"},
    "gpt-oss": {"sinks": True, "window": 128, "fill": LOWEST},
    "ALiBi": {"slopes": True, "padding": "holes", "fill": LOWEST},
    "opset 23": {"spelling": "Attention", "cap": 30.0, "guarded": True, "padding": "right"},
    "the builder's": {"spelling": "GroupQueryAttention", "cap": 30.0, "sinks": True, "window": 200},
}


def fixed(case, shape):
    """The case's model with these sizes, its inputs, and the right result."""
    model, (inputs, expected) = (
        drawn.model_of(case),
        drawn.request(case, shape, np.random.default_rng(0)),
    )
    for info in list(model.graph.input):
        if info.name == "total":
            model.graph.input.remove(info)
            model.graph.initializer.append(
                parse("", "", "", total=inputs.pop("total")).graph.initializer[0]
            )
        for dim, size in zip(
            info.type.tensor_type.shape.dim, np.shape(inputs.get(info.name)), strict=True
        ):
            dim.dim_value = size
    return model, inputs, expected


@pytest.mark.parametrize("is_range", [False, True])
@pytest.mark.parametrize("name", STRUCTURES)
def test_nothing_of_queries_by_keys_is_stored(name, is_range):
    case = dataclasses.replace(PLAIN, **STRUCTURES[name])
    with Session(
        drawn.model_of(case), device="cpu", precision="fp16", tune="off" if is_range else "quick"
    ) as session:
        session.run(drawn.request(case, (1, 1000, 1000), np.random.default_rng(0))[0])
        (*_, program) = inspection.programs(session)
    assert (program.bucket is not None) >= is_range
    stored = [x for step in program.steps for x in step.partition.operands]
    assert max(program.bucket.most(x.size) if program.bucket else x.size for x in stored) < 300_000
    assert "attention" in [step.partition.kind for step in program.steps]


@pytest.mark.parametrize("shape", [(2, 333, 590), (2, 70, 150), (3, 1, 400)], ids=str)
@pytest.mark.parametrize("name", STRUCTURES)
def test_every_variant_takes_every_structure(device, name, shape):
    model, inputs, expected = fixed(dataclasses.replace(PLAIN, **STRUCTURES[name]), shape)
    answer = inputs, [expected], TOLERANCES["fp16"]
    check_each(model, device, lambda x: offline.variants(x, EFFORTS["quick"]), answer=answer)


@pytest.mark.parametrize("name", ["Gemma 2", "gpt-oss", "the builder's"])
def test_a_cap_or_sinks_fuse_even_where_cudnn_is_preferred(device, name):
    case = dataclasses.replace(
        PLAIN, **STRUCTURES[name], seed=1, shapes=((2, 300, 300), (1, 1, 290))
    )
    assert drawn.compare(case, device, "cudnn") == "fused"


FOR_CUDNN = {
    "a window": {"window": 100, "fill": LOWEST},
    "padded, with a guard": {"padding": "left", "guarded": True},
    "padded, and blind queries average": {"padding": "left", "fill": LOWEST},
    "a window and holes": {"window": 3, "padding": "holes", "fill": LOWEST},
    "opset 23": {"spelling": "Attention", "guarded": True, "padding": "right"},
    "the builder's": {"spelling": "GroupQueryAttention", "window": 200},
    "a window past the padding": {"window": 3, "padding": "right", "fill": LOWEST},
    "an encoder's": {"causal": False, "padding": "right", "fill": LOWEST},
}


@pytest.mark.parametrize("is_range", [False, True])
@pytest.mark.parametrize("name", FOR_CUDNN)
def test_cudnn_is_told_of_causality_windows_and_lengths(device, name, is_range):
    case = dataclasses.replace(PLAIN, **FOR_CUDNN[name])
    options = {"precision": "fp16", "prefer": "cudnn", "tune": "off" if is_range else "quick"}
    with Session(drawn.model_of(case), device=device, **options) as session:
        # A bucket's spare rows need lengths too, or cuDNN walks over billions of keys.
        for batch, length in [(3, 700), (4, 520), (3, 700)] if is_range else [(2, 700)] * 3:
            shape = batch, length, length
            inputs, expected = drawn.request(case, shape, np.random.default_rng(1))
            assert_close(session.run(inputs)["y"], expected, TOLERANCES["fp16"])
        if device == "cpu":
            offline.ask_cudnn(session)
        (*_, program) = inspection.programs(session)
    (step,) = (x for x in program.steps if x.partition.kind == "attention")
    op = step.partition.anchor.op
    assert step.backend == "cudnn"
    assert (op.causal, bool(op.window)) == (case.causal, bool(case.window))
    assert op.has_lengths >= bool(case.padding)
    if op.has_lengths and not is_range:  # what tuning gives it in place of noise
        lengths = step.partition.lengths
        assert [*lengths.values()] == [700, 700] and {*lengths} < {*step.partition.operands}
    most = program.bucket.most if program.bucket else int
    for x in (x for step in program.steps for x in step.partition.operands):
        assert sum(most(size) >= 700 for size in x.shape) < 2, "queries x keys are stored"
        assert most(x.size) < 700 * 700 * (2 if is_range else 1)  # a range has twice the rows


@pytest.mark.parametrize("name", ["a window", "a window and holes"])
def test_generated_kernels_take_what_was_meant_for_cudnn(device, name):
    model, inputs, expected = fixed(dataclasses.replace(PLAIN, **FOR_CUDNN[name]), (2, 300, 300))
    answer, quick = (inputs, [expected], TOLERANCES["fp16"]), EFFORTS["quick"]
    check_each(model, device, lambda x: offline.variants(x, quick), answer=answer, prefer="cudnn")


@pytest.mark.parametrize(
    ("test", "window"),
    [
        ("seen = LessOrEqual(key, query)", 0),
        ("later = Greater(key, query) seen = Not(later)", 0),
        ("d = Sub(query, key) a = Less(d, nine) b = Less(d, none) c = Not(b) seen = And(a, c)", 9),
        ("seen = Less(key, query)", None),
        ("d = Sub(query, key) seen = Less(d, nine)", None),
        ("e = Add(key, key) seen = LessOrEqual(e, query)", None),
        ("a = LessOrEqual(key, query) b = Less(key, nine) seen = Or(a, b)", None),
    ],
)
@pytest.mark.parametrize("tune", ["off", "quick"])
def test_only_what_is_causal_is_called_so(test, window, tune):
    model = parse(
        "float[1,2,n,16] q, float[1,2,16,n] k, float[1,2,n,16] v",
        "z = Shape<start=3>(k) n = Squeeze(z) key = Range(none, n, one) query = Unsqueeze(key, last) "
        f"{test} h = Where(seen, zero, fill) t = MatMul(q, k) s = Add(t, h) p = Softmax(s) y = MatMul(p, v)",
        none=0, one=1, nine=9, last=[1], zero=0.0, fill=LOWEST,
    )  # fmt: skip
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 300, 16), "f") / 2
    inputs = {"q": q, "k": k.swapaxes(2, 3).copy(), "v": v}
    with Session(model, device="cpu", precision="fp16", prefer="cudnn", tune=tune) as session:
        expected = onnxruntime_session(model).run(None, inputs)
        assert_close([*session.run(inputs).values()], expected, TOLERANCES["fp16"])
        (op,) = (
            x.partition.anchor.op
            for x in inspection.steps(session)
            if x.partition.kind == "attention"
        )
    assert (op.window if op.causal else None) == window


@pytest.mark.parametrize(("keys", "family"), [(100, "short_attention"), (700, "long_attention")])
def test_hoppers_kernels_serve_a_bucket(keys, family):
    case = dataclasses.replace(PLAIN, causal=False, padding="right", fill=LOWEST)
    with Session(drawn.model_of(case), device="cpu", precision="fp16", tune="off") as session:
        session.run(drawn.request(case, (3, keys, keys), np.random.default_rng(0))[0])
        (step,) = (x for x in inspection.steps(session) if x.partition.kind == "attention")
        sources = "".join(offline.kernel_sources(session))
    assert step.serves == "sized" and family.title().replace("_", "") in sources


H = -np.inf


@pytest.mark.parametrize(
    ("row", "plain", "visible"),
    [
        ([0, 0, 0, H, H], (0, 3), (0, 3)),
        ([LOWEST, 0, 0, -1, H], (1, 3), (1, 4)),
        ([H, 0, H, 0, H], None, (1, 4)),
        ([H, H, np.nan, H, H], None, (2, 3)),
        ([H, LOWEST, LOWEST, H, H], None, (0, 5)),
        ([H] * 5, None, None),
    ],
)
def test_spans(row, plain, visible):
    spans = ops.KeySpans().evaluate(np.float32([[[row]]])).ravel()
    for found, expected in zip((spans[:2], spans[2:]), (plain, visible), strict=True):
        assert np.flatnonzero(ops.KeySpans.covers(found, 5)).tolist() == [*range(*expected or [0])]


VIEWS = {
    "transposed": "c = Less(a, b) t2 = Transpose<perm=[1,0]>(c) seen = Unsqueeze(t2, front)",
    "sliced": "c = Less(a2, b2) u = Unsqueeze(c, front) seen = Slice(u, starts, ends, rows_and_keys, steps)",
    "expanded": "e = Expand(b, square) f = Expand(a, square) seen = Less(f, e)",
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_of_a_mask_move_to_its_operands(device, view):
    model = attention(
        f"{SCALED} {VIEWS[view]} h = Where(seen, zero, fill) s = Add(t, h)", queries=300, keys=300, heads=1,
        inputs=", float[300,1] a, float[300] b, float[400,1] a2, float[700] b2", fill=LOWEST, front=[0, 1],
        starts=[50, 650], ends=[350, 50], rows_and_keys=[2, 3], steps=[1, -2], square=[2, 1, 300, 300],
    )  # fmt: skip
    check_fused(model, device)
    assert max(np.prod(step["shape"]) for step in partitions(model, precision="fp16")) < 300 * 300


def test_a_costly_mask_is_stored(device):
    body = f"{SCALED} d = Sub(a, b) e = Erf(d) h = Add(e, a) s = Add(t, h)"
    model = attention(body, queries=300, keys=300, heads=1, inputs=", float[300,1] a, float[300] b")
    assert any(step.endswith("sub erf") for step in check(model, device, "fp16"))


@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_guard_zeroes_the_rows_that_a_mask_spoils(device, spoiler):
    guard = {"after": "bad = IsNaN(p) safe = Where(bad, zero, p)", "weights_from": "safe"}
    model = attention(f"{SCALED} s = Add(t, bias)", inputs=", float[20,20] bias", **guard)
    bias = np.zeros((20, 20), np.float32)
    bias[3, 5], bias[7] = spoiler, -np.inf
    check_fused(model, device, bias=bias)


@pytest.mark.parametrize(
    ("joined", "start", "end", "is_fused"),
    [("t, sink", 0, -1, True), ("sink, t", 0, -1, False), ("t, sink", 1, 21, False)],
)
def test_only_a_dropped_last_score_is_a_sink(device, joined, start, end, is_fused):
    model = attention(
        f"{SCALED} s = Concat<axis=3>({joined})", inputs=", float[2,4,20,1] sink",
        after="w = Slice(p, start, end, last)", weights_from="w", start=[start], end=[end], last=[3],
    )  # fmt: skip
    assert ("attention" in check(model, device, "fp16")) == is_fused


@pytest.mark.parametrize("hides", [False, True])
def test_a_learned_bias_gets_spans_only_if_it_hides_keys(device, hides):
    bias = np.random.default_rng(0).standard_normal((2, 300, 300), np.float32)
    bias[1, 7, 200:] = -np.inf if hides else 1
    model = parse("float[3,2,300,16] x", "y = Attention(x, x, x, bias)", opset=23, bias=bias)
    check(model, device, "fp16")
    with Session(model, device="cpu", precision="fp16") as session:
        session.report()
        (step,) = (x for x in inspection.steps(session) if x.partition.kind == "attention")
    assert step.partition.anchor.op.has_spans == hides
