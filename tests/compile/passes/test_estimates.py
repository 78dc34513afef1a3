"""Activations that the weights take beyond float16's range stay in float32, and no others."""

import copy

import numpy as np
import onnx
import pytest

from onnx2cudnn import Session
from tests import offline
from tests.decoders import LLAMAS, feeds, logits_at_once, text
from tests.support import (
    TOLERANCES,
    assert_close,
    check,
    parse,
    partitions,
    random_inputs,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WIDTH, LAYERS = 32, 6
PIECES = (0, 12), (12, 13), (13, 14), (14, 15)
NORMS = {
    "standard": "{y} = RMSNormalization({x}, {gain})",
    "simplified": "{y} = SimplifiedLayerNormalization({x}, {gain})",
    "skip": "{y} = com.microsoft.SkipSimplifiedLayerNormalization({x}, {x}, {gain})",
    "centred": "{y} = LayerNormalization({x}, {gain})",
    "spelled out": """{y}2 = Mul({x}, {x}) {y}m = ReduceMean({y}2, last) {y}r = Sqrt({y}m)
        {y}n = Div({x}, {y}r) {y}g = Add(one, {gain}) {y} = Mul({y}n, {y}g)""",
}


def in_one_channel(value, others):
    return np.float32([value, *[others] * (WIDTH - 1)])


def sandwich(norm, gain):
    """As in Gemma, a norm follows each layer. A bias gives one channel most of each row."""
    body = []
    for i in range(LAYERS):
        body += [
            f"n{i}_ = RMSNormalization(x{i}, ones) p{i} = MatMul(n{i}_, w) b{i} = Add(p{i}, bias)",
            NORMS[norm].format(x=f"b{i}", y=f"o{i}_", gain="gain"),
            f"x{i + 1} = Add(x{i}, o{i}_)",
        ]
    return parse(
        f"float[2,9,{WIDTH}] x0",
        f"{' '.join(body)} n = RMSNormalization(x{LAYERS}, ones) y = MatMul(n, w)",
        weights=f"float[{WIDTH},{WIDTH}] w",
        opset=23,
        bias=in_one_channel(15, 0),
        gain=in_one_channel(gain, gain / 10),
        ones=np.ones(WIDTH, np.float32),
        one=1.0,
        last=[-1],
    )


@pytest.mark.parametrize("norm", NORMS)
def test_a_stream_that_gains_take_out_of_range(device, norm):
    check(sandwich(norm, 2500), device, "fp16")


@pytest.mark.parametrize("norm", NORMS)
def test_a_stream_with_ordinary_gains_stays_narrow(norm):
    *layers, _ = partitions(sandwich(norm, 20), precision="fp16")
    assert {entry["dtype"] for entry in layers} == {"float16"}


def test_a_massive_activation_in_a_feed_forward_block(device):
    """As in T5, one hidden unit lines up with its input, and has one large weight after it."""
    random = np.random.default_rng(0)
    up, down, mix = (np.float32(random.normal(0, 0.2, (WIDTH, WIDTH))) for _ in range(3))
    up[:, 5], down[5, 7] = 1.5, 60
    body = """n = RMSNormalization(x, ones) g = MatMul(n, up) a = Gelu(g) h = Mul(a, g)
        d = MatMul(h, down) s = Add(x, d) m = RMSNormalization(s, ones) o = MatMul(m, mix)
        t = Add(s, o) y = RMSNormalization(t, ones)"""
    constants = {"up": up, "down": down, "mix": mix, "ones": np.ones(WIDTH, np.float32)}
    model = parse(f"float[2,9,{WIDTH}] x", body, opset=23, **constants)
    steps = check(model, device, "fp16", x=random_inputs(model)["x"] + 4)
    assert steps[-2:] == ["matmul", "add rmsnorm"]


def with_scaled_weights(model, factors):
    model = copy.deepcopy(model)
    for tensor in model.graph.initializer:
        scaled = onnx.numpy_helper.to_array(tensor) * factors.get(tensor.name, 1)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(scaled), tensor.name))
    return model


@pytest.mark.parametrize("spelling", LLAMAS)
def test_a_decoders_stream_stays_wide_in_its_prompt_and_its_steps(placement, spelling):
    model = with_scaled_weights(LLAMAS[spelling], {"wu0": 100, "wd0": 1000})
    ids = text(2, 15)
    with (
        Session(model, precision="fp16", tune="off", **placement) as session,
        session.state() as state,
    ):
        pieces = (feeds(model, ids[:, start:end], start) for start, end in PIECES)
        got = np.concatenate([state.run(inputs)["logits"] for inputs in pieces], 1)
        if placement["device"] == "cpu":
            offline.compile_kernels(session)
    assert_close(got, logits_at_once(model, ids), TOLERANCES["fp16"])


def test_a_product_of_two_sums_stays_wide(device):
    body = "r = ReduceL2(x, axes) t = Transpose(r) p = MatMul(r, t) y = Div(p, count)"
    model = parse("float[600,11] x", body, axes=[0], count=11.0)
    check(model, device, "fp16", x=random_inputs(model)["x"] * 20)


def test_a_stream_that_starts_with_a_large_embedding(device):
    body = """e = Gather(table, ids) x = Mul(e, scale) n = RMSNormalization(x, ones) p = MatMul(n, w)
        s = Add(x, p) y = RMSNormalization(s, ones)"""
    table = np.float32(np.random.default_rng(0).normal(0, 2000, (10, WIDTH)))
    constants = {"table": table, "scale": 50.0, "ones": np.ones(WIDTH, np.float32)}
    model = parse(
        "int64[2,9] ids", body, weights=f"float[{WIDTH},{WIDTH}] w", opset=23, **constants
    )
    check(model, device, "fp16")
