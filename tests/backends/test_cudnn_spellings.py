"""The other graphs that tuning gives cuDNN for one partition."""

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._backends.candidates import rank
from onnx2cudnn._backends.cudnn.translation import Translation
from onnx2cudnn._backends.effort import EFFORTS
from onnx2cudnn._backends.family import Request
from onnx2cudnn._plan.choice import Step
from onnx2cudnn.cudnn import _engines
from tests import inspection, offline
from tests.backends.kernels.test_tensor_cores import conv, matmul
from tests.support import TOLERANCES, assert_close, onnxruntime_session, parse, random_inputs

DEPTHWISE = conv("4,96,14,14", "96,1,7,7", "group=96, pads=[3,3,3,3]", "y = Identity(c)")
CASES = {
    "gelu": (matmul("2,200", 128, 256, "s = Add(m, b) y = Gelu(s)"), "quick_gate"),
    "silu": (conv("2,32,20,20", "64,32,3,3", "", "s = Sigmoid(c) y = Mul(c, s)"), "quick_gate"),
    "depthwise": (DEPTHWISE, "ask_for_compiled"),
}
OPTIONS = {"precision": "fp16", "prefer": "cudnn", "tune": "off"}


def product_of(session):
    session.report()
    (step,) = (x for x in inspection.steps(session) if x.partition.kind in ("conv", "matmul"))
    engine = inspection.engine_of(session)
    return step, Request(step.partition, engine.device.target, engine.options, EFFORTS["quick"])


@pytest.mark.parametrize("name", CASES)
def test_cudnn_has_a_compiled_engine_for_each(name):
    if why := offline.why_cudnn_cannot_be_asked():
        offline.unasked.append(why)
        return
    model, spelling = CASES[name]
    with Session(model, device="cpu", **OPTIONS) as session:
        step, _ = product_of(session)
    graph = Translation(step.partition, **{spelling: True}).graph
    assert next(_engines.engines(graph, offline.h100(), exact=False)).compiles


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_each_is_right_and_can_be_restored(name):
    (model, _), inputs = CASES[name], random_inputs(CASES[name][0])
    inputs["x"] *= 4
    expected = onnxruntime_session(model).run(None, inputs)
    with Session(model, device="cuda", **OPTIONS) as session:
        (step, request), device = product_of(session), inspection.engine_of(session).device
        with device:
            library = device.libraries["cudnn"]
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
