"""The other graphs that tuning gives cuDNN for one partition."""

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._backends.candidates import rank
from onnx2cudnn._backends.cudnn.translation import Spelling, Translation
from onnx2cudnn._backends.effort import EFFORTS
from onnx2cudnn._backends.family import Request
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._plan.prefix import at_capacity
from onnx2cudnn.cudnn import _engines, _library
from tests import inspection, offline
from tests.backends.kernels.test_tensor_cores import conv, matmul
from tests.support import TOLERANCES, assert_close, onnxruntime_session, parse, random_inputs

DEPTHWISE = conv("4,96,14,14", "96,1,7,7", "group=96, pads=[3,3,3,3]", "y = Identity(c)")
CASES = {
    "gelu": (matmul("2,200", 128, 256, "s = Add(m, b) y = Gelu(s)"), "quick_gate"),
    "silu": (conv("2,32,20,20", "64,32,3,3", "", "s = Sigmoid(c) y = Mul(c, s)"), "quick_gate"),
    "depthwise": (DEPTHWISE, "ask_for_compiled"),
    "bias": (matmul("2,200", 128, 256), "as_convolution"),
    "one row": (matmul("1,1", 72, 40), "as_convolution"),
    "residual, from some columns": (
        parse(
            "float[3,67,32] x",
            "a = MatMul(x, v) l, r = Split<axis=2, num_outputs=2>(a) u = MatMul(l, w) m = MatMul(r, w) "
            "s = Add(m, b) t = Add(s, u) y = Relu(t) z = ReduceMax(y) e = Tanh(y) f = MatMul(u, w)",
            "z e f",
            weights="float[32,144] v, float[72,72] w, float[72] b",
        ),
        "as_convolution",
    ),
}
OPTIONS = {"precision": "fp16", "prefer": "cudnn", "tune": "off"}


def product_of(session):
    session.report()
    products = (x for x in inspection.steps(session) if x.partition.kind in ("conv", "matmul"))
    step = max(products, key=lambda x: len(x.partition.nodes))
    engine = inspection.engine_of(session)
    return step, Request(step.partition, engine.device.target, engine.options, EFFORTS["quick"])


@pytest.mark.parametrize("name", CASES)
def test_cudnn_has_the_engine_that_each_is_for(name):
    if why := offline.why_cudnn_cannot_be_asked():
        offline.unasked.append(why)
        return
    model, spelling = CASES[name]
    with Session(model, device="cpu", **OPTIONS) as session:
        step, _ = product_of(session)
    graph = Translation(step.partition, Spelling(**{spelling: True})).graph
    assert next(_engines.engines(graph, offline.h100(), exact=False)).compiles == (
        spelling != "as_convolution"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_each_is_right_and_can_be_restored(name):
    (model, _), inputs = CASES[name], random_inputs(CASES[name][0])
    inputs["x"] *= 4
    expected = onnxruntime_session(model).run(None, inputs)
    with Session(model, device="cuda", **OPTIONS) as session:
        (step, request), device = product_of(session), inspection.engine_of(session).device
        with device:
            library = device.tuning_device.libraries["cudnn"]
            recipes = [plan.recipe() for plan in library.build(request)]
            respelled = [x for x in recipes if any(x["spelling"].values())]
            plans = [library.restore(request, recipe) for recipe in respelled]
        assert plans
        others = [other for other in inspection.steps(session) if other is not step]
        for plan in plans:
            steps = [*others, Step(step.partition, "cudnn", plan)]
            got = inspection.run_steps(session, steps, inputs)
            assert_close(list(got), expected, TOLERANCES["fp16"])


def test_a_depthwise_convolution_is_also_timed_without_its_bias():
    with Session(DEPTHWISE, device="cpu", **OPTIONS) as session:
        _, request = product_of(session)
    assert [each.length for each in rank(request).rounds[0]] == [2, 1]


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("before", ["Identity(x)", "MatMul(x, w)"])
def test_softplus_keeps_both_its_tails(device, before, precision):
    model = parse("float[8,32] x", f"m = {before} y = Softplus(m)", w=np.eye(32, dtype="f"))
    x = np.float32([*range(-80, 80), *range(80, 176)]).reshape(8, 32)
    with Session(model, device=device, **OPTIONS | {"precision": precision}) as session:
        y = session.run({"x": x})["y"]
        assert [step.backend for step in inspection.steps(session)][-1] == "cudnn"
        if device == "cpu":
            offline.ask_cudnn(session)
    np.testing.assert_allclose(y, np.logaddexp(x, 0), 2e-3, 1e-6 * (precision == "fp16"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model",
    [
        matmul("4,300", 96, 384, "s = Add(m, b) y = Gelu(s)"),
        parse(
            "float16[30000,96] x",
            "y = LayerNormalization(x, gain, shift)",
            weights="float16[96] gain, float16[96] shift",
        ),
    ],
    ids=["product", "norm"],
)
def test_an_engine_with_a_knob_turned_is_right_and_can_be_restored(model):
    inputs = random_inputs(model)
    expected = onnxruntime_session(model).run(None, inputs)
    with Session(model, device="cuda", **OPTIONS) as session:
        session.report()
        steps, engine = inspection.steps(session), inspection.engine_of(session)
        (step,) = (x for x in steps if x.partition.kind in ("matmul", "layernorm"))
        request = Request(step.partition, engine.device.target, engine.options, EFFORTS["quick"])
        with engine.device:
            library = engine.device.tuning_device.libraries["cudnn"]
            turned = [x.recipe() for x in library.build(request) if "knob turned" in x.engine]
            plans = [library.restore(request, recipe | {"plan": None}) for recipe in turned]
        # Elsewhere the heuristics may lead with an engine that has no such knob.
        assert plans or not (engine.device.gpu.architecture == 90 and _library.is_oldest_version())
        for plan in plans:
            mine = [Step(step.partition, "cudnn", plan) if x is step else x for x in steps]
            got = inspection.run_steps(session, mine, inputs)
            assert_close(list(got), expected, TOLERANCES["fp16"])


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize(
    ("weights", "attributes", "window"),
    [
        ("32,3,3,3", "pads=[1,1,1,1], strides=[2,2]", (1, 1)),
        ("64,3,7,7", "pads=[3,2,3,4], strides=[2,2]", (7, 1)),
        ("16,2,5,4", "pads=[0,1,2,0], dilations=[2,3]", (5, 1)),
    ],
)
def test_an_image_of_few_channels_is_unfolded(device, precision, weights, attributes, window):
    channels = weights.split(",")[1]
    model = conv(f"n,{channels},h,w", weights, attributes)
    oracle, random = onnxruntime_session(model), np.random.default_rng(0)
    with Session(model, device=device, **OPTIONS | {"precision": precision}) as session:
        for batch, *sides in ((2, 37, 41), (3, 33, 48), (3, 40, 35)):
            inputs = {"x": random.standard_normal((batch, int(channels), *sides), np.float32)}
            inputs["x"][0, 0, 20, 20] = np.inf
            got = list(session.run(inputs).values())
            assert_close(got, oracle.run(None, inputs), TOLERANCES[precision])
        session.report({"x": inputs["x"].shape})
        convolutions = [
            x.partition for x in inspection.steps(session) if x.partition.kind == "conv"
        ]
    assert {each.anchor.op.window.size for each in convolutions} == {window}


def test_buckets_with_as_many_rows_share_a_norm():
    model = parse(
        "float[n,length,64] x", "y = LayerNormalization(x, gain)", weights="float[64] gain"
    )
    with Session(model, device="cpu", **OPTIONS) as session:
        session.prepare({"x": ((5, 16), (5, 16), 64)})
        plans = {
            at_capacity(step.partition, program.bucket).signature
            for program in inspection.built_programs(session)
            for step in program.steps
        }
    assert len(plans) == len({a * b for a in (8, 12, 16) for b in (8, 12, 16)})
