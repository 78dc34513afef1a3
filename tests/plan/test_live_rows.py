"""In a bucket, work follows the request: kernels stop at its last row, and skip needless copies."""

import numpy as np
import pytest

from onnx2cudnn import Session
from tests import inspection, offline
from tests.runtime.recording import Recorder
from tests.support import TOLERANCES, assert_close, onnxruntime_session, parse

# A stem, patches, a depthwise layer, a stride, groups, phases, and a pointwise layer with a residual.
CNN = parse(
    "float[n,3,40,48] x",
    """a = Conv<pads=[1,1,1,1]>(x, stem) r = Relu(a) b = Conv<pads=[1,1,1,1]>(r, square)
    c = Conv<pads=[2,2,2,2], group=32>(b, each) t = Tanh(c) d = Conv<pads=[1,1,1,1], strides=[2,2]>(t, wide)
    e = Conv<pads=[1,1,1,1], group=2>(d, halves) f = ConvTranspose<strides=[2,2]>(e, up)
    u = Tanh(f) g = Conv(u, point) y = Add(g, b)""",
    weights="""float[32,3,3,3] stem, float[32,32,3,3] square, float[32,1,5,5] each, float[128,32,3,3] wide,
    float[128,64,3,3] halves, float[128,32,2,2] up, float[32,32,1,1] point""",
)
MLP = parse(
    "float[n,length,96] x",
    """h = LayerNormalization(x, gain) a = MatMul(h, gate) s = Sigmoid(a) g = Mul(a, s)
    b = MatMul(h, up) p = Mul(g, b) d = MatMul(p, down) r = Add(d, x) y = LayerNormalization(r, gain)""",
    weights="float[96] gain, float[96,256] gate, float[96,256] up, float[256,96] down",
)
CASES = {
    "cnn": (CNN, ((13, 16), 3, 40, 48), [(16, 3, 40, 48), (13, 3, 40, 48), (14, 3, 40, 48)]),
    "mlp": (MLP, ((17, 24), (257, 384), 96), [(24, 384, 96), (17, 257, 96), (19, 301, 96)]),
}


@pytest.mark.parametrize("name", CASES)
def test_any_request_in_a_prepared_bucket(placement, name):
    model, ranges, shapes = CASES[name]
    oracle, random = onnxruntime_session(model), np.random.default_rng(0)
    with Session(model, precision="fp16", **placement) as session:
        session.prepare({"x": ranges})
        for shape in shapes * (1 if placement["device"] == "cpu" else 2):
            inputs = {"x": random.standard_normal(shape, np.float32)}
            assert_close(session.run(inputs)["y"], oracle.run(None, inputs)[0], TOLERANCES["fp16"])
        if placement["device"] == "cpu":
            offline.compile_kernels(session, is_prepared=True)


@pytest.mark.parametrize("name", CASES)
def test_every_product_reads_its_count_of_rows(name):
    model, ranges, shapes = CASES[name]
    recorder = Recorder(model, precision="fp16")
    recorder.prepare({"x": [n if isinstance(n, tuple) else (n, n) for n in ranges]})
    recorder.run(x=shapes[1])
    told = [x for x in recorder.events("launch") if "live_rows" in x.plan.kernels[0].arguments]
    assert len(told) == {"cnn": 6, "mlp": 2}[name] and all(x.live for x in told)


def test_convolutions_with_no_padding_share_one_border(placement):
    body = "a = Conv<strides=[2]>(x, w) r = Abs(a) g = Log(r) b = Conv<strides=[3]>(g, w) y = Conv(b, w)"
    model = parse("float[2,16,length] x", body, weights="float[16,16,3] w")
    oracle, random = onnxruntime_session(model), np.random.default_rng(0)
    with Session(model, precision="fp32", tune="off", **placement) as session:
        for length in (200, 193, 256, 64):
            inputs = {"x": random.standard_normal((2, 16, length), np.float32)}
            assert_close(session.run(inputs)["y"], oracle.run(None, inputs)[0], 1e-3)
        session.report({"x": (2, 16, 64)})
        program = inspection.programs(session)[-1]
    assert [step.partition.kind for step in program.steps].count("pad") == 1
