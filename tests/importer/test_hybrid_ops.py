"""The ops around a hybrid decoder's convolutions and linear attention, against ONNX Runtime."""

import numpy as np
import pytest

from onnx2cudnn import Session
from tests.support import TOLERANCES, assert_close, check, onnxruntime_session, parse

FILTER = "float[8,1,4] w, float[8] b"
CASES = {
    "conv": ("float[2,8,5] x", 'y, z = CausalConvWithState<activation="silu">(x, w, b)', FILTER),
    "conv of a token": ("float[2,8,1] x, float[2,8,6] s", "y, z = CausalConvWithState<dilation=2>(x, w, b, s)", FILTER),
    "conv, channels last": ("float[2,5,2,4] x, float[2,3,2,4] s", "y, z = CausalConvWithState<channels_last=1>(x, w, b, s)", FILTER),
    "gates": ("float[2,5,4] a, float[2,5,4] r", "y, z = LinearAttentionGate(a, b, s, r)", "float[4] b, float[4] s"),
    "decay": ("float[2,5,4] a", "y = LinearAttentionGate(a, b, s)", "float[4] b, float[4] s"),
    "norm": ("float[2,5,24] x, float[2,5,24] g", "y = GatedRMSNorm(x, s, g)", "float[8] s"),
    "norm with a sigmoid": ("float[5,8] x, float[5,8] g", 'y = GatedRMSNorm<activation="sigmoid", epsilon=0.1>(x, s, g)', "float[8] s"),
    "add": ("float[2,5,8] x, float[2,5,8] u, float[2,5,1] g", "y = GatedAdd(x, u, g)", ""),
}  # fmt: skip


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("case", CASES)
def test_op(device, precision, case):
    inputs, body, weights = CASES[case]
    outputs = body.partition(" =")[0].replace(",", "")
    body = body.replace(" = ", " = com.microsoft.")
    check(parse(inputs, body, outputs, weights=weights), device, precision)


def test_a_projected_gate(device):
    inputs, weights = "float[5,8] x, float[5,8] u, float[5,6] g", "float[6,1] w"
    twin = "p = MatMul(g, w) s = Sigmoid(p) m = Mul(u, s) y = Add(x, m)"
    given = {
        name: np.cos(np.arange(5 * n, dtype="f")).reshape(5, n)
        for name, n in zip("xug", (8, 8, 6), strict=True)
    }
    expected = onnxruntime_session(parse(inputs, twin, weights=weights)).run(None, given)
    model = parse(inputs, "y = com.microsoft.GatedAdd(x, u, g, w)", weights=weights)
    check(model, device, expected=expected, **given)


def test_a_state_carries_the_convolution_from_a_prompt_through_steps(placement):
    body = 'y, "present.0.conv" = com.microsoft.CausalConvWithState(x, w, b, "past.0.conv")'
    model = parse(
        'float[n,8,t] x, float[n,8,3] "past.0.conv"', body, "y present.0.conv", weights=FILTER
    )
    x = np.random.default_rng(0).standard_normal((2, 8, 9), "f")
    whole = {"x": x, "past.0.conv": np.zeros((2, 8, 3), "f")}
    with (
        Session(model, precision="fp32", tune="off", **placement) as session,
        session.state() as state,
    ):
        pieces = [state.run({"x": piece})["y"] for piece in np.split(x, [5, 6, 7, 8], 2)]
    assert_close(
        np.dstack(pieces), onnxruntime_session(model).run(None, whole)[0], TOLERANCES["fp32"]
    )
