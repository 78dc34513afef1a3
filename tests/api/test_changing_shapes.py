"""One session, many shapes. cuDNN's kernel cache once spoilt attention and pooling on later ones."""

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._runtime.programs.policy import HOT_RUNS
from tests import inspection
from tests.support import TOLERANCES, assert_close, onnxruntime_session, parse

SIZES = [(2, 17), (3, 33), (1, 1), (6, 130), (2, 17), (5, 64), (1, 257)]

CNN = parse(
    "float[n,3,h,w] x",
    """c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c)
    p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)
    d = Conv<pads=[1,1,1,1]>(p, v) e = Elu(d) s = Add(e, p)
    y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(s)""",
    weights="float[16,3,3,3] w, float[16] b, float[16,16,3,3] v",
)
ENCODER = parse(
    "float[n,length,64] x, float[n,1,1,length] mask",
    """q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    qs = Reshape(q, heads) ks = Reshape(k, heads) vs = Reshape(v, heads)
    qt = Transpose<perm=[0,2,1,3]>(qs) kt = Transpose<perm=[0,2,3,1]>(ks) vt = Transpose<perm=[0,2,1,3]>(vs)
    scores = MatMul(qt, kt) scaled = Mul(scores, scale) masked = Add(scaled, mask) p = Softmax(masked)
    mixed = MatMul(p, vt) t = Transpose<perm=[0,2,1,3]>(mixed) joined = Reshape(t, tokens)
    o = MatMul(joined, wo) g = Gelu(o) sum = Add(g, x) y = LayerNormalization(sum, gain, shift)""",
    weights="float[64,64] wq, float[64,64] wk, float[64,64] wv, float[64,64] wo, float[64] gain, float[64] shift",
    heads=[0, 0, 2, 32],
    tokens=[0, 0, 64],
    scale=32**-0.5,
)


def images(random, batch, size):
    return {"x": random.standard_normal((batch, 3, size, size + 3), np.float32)}


def tokens(random, batch, length):
    seen = np.arange(length) < random.integers(1, length + 1, (batch, 1, 1, 1))
    x = random.standard_normal((batch, length, 64), np.float32)
    return {"x": x, "mask": np.where(seen, 0, -1e4).astype(np.float32)}


@pytest.mark.parametrize(
    ("precision", "tune"), [("tf32", "off"), ("fp16", "off"), ("fp16", "quick")]
)
@pytest.mark.parametrize(("model", "feed"), [(CNN, images), (ENCODER, tokens)], ids=["cnn", "text"])
def test_every_shape_is_right(placement, model, feed, precision, tune):
    oracle, random = onnxruntime_session(model), np.random.default_rng(0)
    with Session(model, precision=precision, tune=tune, **placement) as session:
        for size in SIZES:
            inputs = feed(random, *size)
            got = [*session.run(inputs).values()]
            assert_close(got, oracle.run(None, inputs), TOLERANCES[precision])


@pytest.mark.parametrize(("model", "feed"), [(CNN, images), (ENCODER, tokens)], ids=["cnn", "text"])
def test_every_run_is_right_while_a_hot_shape_is_tuned(
    placement, model, feed, tmp_path, monkeypatch
):
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path))
    oracle, random = onnxruntime_session(model), np.random.default_rng(0)
    with Session(model, precision="fp16", **placement) as session:

        def run(*size):
            inputs = feed(random, *size)
            got = [*session.run(inputs).values()]
            assert_close(got, oracle.run(None, inputs), TOLERANCES["fp16"])

        for size in [(1, 8), *[(3, 21)] * HOT_RUNS]:
            run(*size)
        assert inspection.engine_of(session).is_tuning
        for _ in range(3):  # another bucket is built and captured meanwhile
            run(1, 40)
        while inspection.engine_of(session).is_tuning:
            run(3, 21)
        for _ in range(3):
            run(3, 21)
        assert sum(not variant.template for variant in inspection.variants(session)) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
def test_runs_that_are_queued_on_a_stream_keep_their_own_sizes(prefer):
    cupy = pytest.importorskip("cupy")
    oracle, random = onnxruntime_session(ENCODER), np.random.default_rng(0)
    requests = [tokens(random, 3 + i % 2, 17 + i % 8) for i in range(40)]
    with Session(ENCODER, device="cuda", precision="fp16", tune="off", prefer=prefer) as session:
        stream = cupy.cuda.Stream(non_blocking=True)
        results = [session.run(inputs, stream=stream)["y"] for inputs in requests]
        session.synchronize()
    for inputs, y in zip(requests, results, strict=True):
        assert_close([cupy.from_dlpack(y).get()], oracle.run(None, inputs), TOLERANCES["fp16"])


def test_attention_on_a_merged_projection_serves_an_open_batch_on_cudnn(device):
    body = "q = MatMul(x, u) k = MatMul(x, w) v = MatMul(x, z) y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v)"
    weights = "float[64,64] u, float[64,64] w, float[64,64] z"
    model = parse("float[batch,24,64] x", body, weights=weights, opset=23)
    peer, random = onnxruntime_session(model), np.random.default_rng(0)
    with Session(model, device=device, precision="fp16", prefer="cudnn") as session:
        session.prepare({"x": ((5, 8), 24, 64)})
        for batch in (5, 8, 7, 6):
            inputs = {"x": random.standard_normal((batch, 24, 64), np.float32)}
            assert_close(session.run(inputs)["y"], peer.run(None, inputs)[0], TOLERANCES["fp16"])
        steps = [step for built in inspection.built_programs(session) for step in built.steps]
    assert {step.backend for step in steps if step.partition.kind == "attention"} == {"cudnn"}
