import re

import numpy as np
import pytest

from onnx2cudnn import Session
from tests import inspection
from tests.support import TOLERANCES, assert_close, check, onnxruntime_session, parse, partitions


def padded_weights(model):
    lines = "\n".join(inspection.ir(model, "pad", precision="fp16"))
    return re.findall(r"matmul\(%\d+, const\[(.*?)\]", lines)


@pytest.mark.parametrize(
    ("inner", "columns", "weights"),
    [
        (100, 24, ["32,104", "104,24"]),
        (170, 70, ["32,176", "176,72"]),
        (52, 24, ["32,52", "52,24"]),
    ],
)
def test_the_next_product_reads_the_padded_columns(device, inner, columns, weights):
    model = parse(
        "float[2,9,32] x",
        "a = MatMul(x, up) g = Gelu(a) y = MatMul(g, down)",
        weights=f"float[32,{inner}] up, float[{inner},{columns}] down",
    )
    assert padded_weights(model) == weights
    assert "pad" not in check(model, device, "fp16")


@pytest.mark.parametrize(("columns", "weights"), [(256, "104,256"), (128, "100,128")])
def test_only_a_wide_product_pays_for_a_pass_that_pads_its_input(device, columns, weights):
    model = parse("float[18,100] x", "y = MatMul(x, w)", weights=f"float[100,{columns}] w")
    assert padded_weights(model) == [weights]
    check(model, device, "fp16")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("x", "w", "attributes", "unfolds"),
    [
        ("2,1,400", "30,1,10", "strides=[5]", True),
        ("2,2,90", "16,2,5", "pads=[3,1], dilations=[2]", True),
        ("2,1,5,9,7", "16,1,3,3,3", "pads=[1,0,2,1,1,0], strides=[1,2,1]", True),
        ("2,1,1,300", "40,1,1,64", "strides=[1,16]", True),
        ("2,1,400", "8,1,64", "strides=[5]", False),
        ("2,3,20,20", "32,3,3,3", "strides=[2,2]", False),
    ],
)
def test_windows_of_few_channels_are_written_out(device, precision, x, w, attributes, unfolds):
    body = f"c = Conv<{attributes}>(x, w) y = Relu(c)"
    model = parse(f"float[{x}] x", body, weights=f"float[{w}] w")
    assert ("unfold" in check(model, device, precision)) == unfolds


def test_the_report_says_why_windows_are_written_out():
    model = parse("float[2,1,400] x", "y = Conv(x, w)", weights="float[32,1,10] w")
    unfolding, *_ = partitions(model)
    assert unfolding["helper"] and "windows written out as channels" in str(unfolding)


def test_unfolding_serves_every_length(placement):
    model = parse(
        "float[batch,1,length] x",
        'c = Conv<strides=[3], auto_pad="SAME_UPPER">(x, w) y = Relu(c)',
        weights="float[16,1,7] w",
    )
    peer, random = onnxruntime_session(model), np.random.default_rng(0)
    with Session(model, precision="fp16", **placement) as session:
        for batch, length in ((1, 50), (2, 61), (2, 62), (3, 63), (1, 200), (2, 57)):
            inputs = {"x": random.standard_normal((batch, 1, length), np.float32)}
            assert_close(session.run(inputs)["y"], peer.run(None, inputs)[0], TOLERANCES["fp16"])


def positive(*shape):
    return np.random.default_rng(0).uniform(0.1, 0.3, shape).astype(np.float32)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("channels", [1, 3, 5, 13])
@pytest.mark.parametrize("second", ["Conv", "ConvTranspose"])
def test_an_infinity_in_a_padded_channel_stays_one(device, second, channels, precision):
    """Each pixel has the logarithm of zero in another channel, and the last pixel in none."""
    model = parse(
        f"float[1,{channels},1,{channels + 1}] x",
        f"c = Conv(x, w) l = Log(c) s = {second}(l, v) y = Exp(s)",
        w=np.eye(channels, dtype=np.float32)[..., None, None],
        v=positive(channels, channels, 1, 1),
    )
    x = 2 - 2 * np.eye(channels, channels + 1, dtype=np.float32)
    check(model, device, precision, x=x[None, :, None])


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_an_infinity_in_a_padded_column_stays_one(device, precision):
    body = "a = MatMul(x, up) r = Relu(a) y = MatMul(r, down)"
    model = parse("float[2,32] x", body, up=positive(32, 70), down=positive(70, 8))
    x = positive(2, 32)
    x[0, 7] = np.inf
    check(model, device, precision, x=x)
