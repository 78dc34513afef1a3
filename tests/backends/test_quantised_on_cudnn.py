"""Products of 8-bit operands with prefer="cudnn"."""

import numpy as np
import pytest

from onnx2cudnn import Session
from tests import offline
from tests.backends.kernels.test_quantised import (
    E4M3,
    ENDINGS,
    PRODUCTS,
    assert_same_codes,
    codes,
    product,
)
from tests.quantising import quantised
from tests.support import (
    assert_close,
    needs_fp8,
    onnxruntime_session,
    parse,
    random_inputs,
    relative_error,
)


def run(model, inputs, device, **options):
    """Gives the result, and the report's entries for the products of 8-bit operands."""
    with Session(model, device=device, prefer="cudnn", **{"tune": "off"} | options) as session:
        for _ in range(1 if device == "cpu" else 3):  # the last run is a CUDA graph
            (y,) = session.run(inputs).values()
        if device == "cpu":
            offline.compile_kernels(session)
            offline.ask_cudnn(session)
        entries = session.report({name: x.shape for name, x in inputs.items()}).to_dict()
    return y, [
        entry
        for entry in entries["partitions"]
        if entry["kind"] in ("conv", "matmul") and "8" in entry["input_dtypes"][0]
    ]


def assert_on_cudnn(entries, count=1):
    assert [e["backend"] for e in entries] == ["cudnn"] * count, [e["reason"] for e in entries]


def reference(model, inputs):
    return onnxruntime_session(model).run(None, inputs)[0]


def in_float32(model, inputs):
    with Session(model, device="cpu", precision="fp32") as session:
        return session.run(inputs)["y"]


@pytest.mark.parametrize("zero", [0, -7])
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("shape", PRODUCTS)
def test_int8_and_its_whole_epilogue(device, shape, ending, zero):
    model, inputs = product(*PRODUCTS[shape], ending=ending, zero=zero, nhwc=True)
    got, entries = run(model, inputs, device)
    assert_same_codes(got, reference(model, inputs))
    assert [entry["backend"] for entry in entries] == ["kernel" if "stem" in shape else "cudnn"]
    assert entries[0]["ops"].count("quantize") == {"codes": 1, "residual": 2}.get(ending, 0)


@pytest.mark.parametrize("ending", ["codes", "floats"])
@pytest.mark.parametrize("shape", ["a matrix", "a 1x1 convolution", "a 3x3 convolution"])
@needs_fp8
def test_fp8(device, shape, ending):
    model, inputs = product(*PRODUCTS[shape], ending=ending, dtype=E4M3, nhwc=True)
    got, entries = run(model, inputs, device)
    expected = in_float32(model, inputs)
    assert_close(got.astype("f"), expected.astype("f"), 2e-3 if ending == "floats" else 1e-2)
    assert_on_cudnn(entries)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@needs_fp8
def test_fp8_with_gelu_and_a_residual_of_codes(device, precision):
    body = """fx = DequantizeLinear(x, sx) fw = DequantizeLinear(w, sw) p = MatMul(fx, fw)
    b = Add(p, bias) g = Gelu(b) y = Add(g, fx)"""
    model = parse(
        "float8e4m3fn[2,64,128] x",
        body,
        weights="float[128] bias",
        w=codes((128, 128), E4M3, 1),
        sx=1 / 32,
        sw=1 / 400,
    )
    inputs = {"x": codes((2, 64, 128), E4M3)}
    got, entries = run(model, inputs, device, precision=precision)
    assert_close(got, in_float32(model, inputs), 2e-3)
    assert_on_cudnn(entries)


@pytest.mark.parametrize("round_trip", [False, True])
@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-7), np.int8(10), np.uint8(0), np.uint8(131)])
def test_ties_go_to_even_before_the_zero_point_and_codes_saturate(device, zero, round_trip):
    """Every number is exact in float32: half of the steps are ties, and many are out of range."""
    ending = "q = QuantizeLinear(p, two, zy) d = DequantizeLinear(q, two, zy) y = Neg(d)"
    body = "fx = DequantizeLinear(x, one) fw = DequantizeLinear(w, one) p = MatMul(fx, fw) "
    body += ending if round_trip else "y = QuantizeLinear(p, two, zy)"
    w = np.random.default_rng(0).integers(-1, 2, (32, 48), np.int8)
    model = parse("int8[64,32] x", body, w=w, one=1.0, two=2.0, zy=zero)
    inputs = {"x": codes((64, 32), np.int8)}
    got, entries = run(model, inputs, device)
    np.testing.assert_array_equal(got, reference(model, inputs))
    assert_on_cudnn(entries)


def test_a_zero_point_is_taken_off_the_sums_in_integers(device):
    """The sums pass 2^24, where float32 would round away part of the little that is left."""
    x = np.full((16, 4096), 126, np.int8)
    x[:, :16] += np.eye(16, dtype=np.int8)
    w = np.random.default_rng(0).integers(100, 128, (4096, 16), np.int8)
    body = "fx = DequantizeLinear(x, one, zx) fw = DequantizeLinear(w, one) y = MatMul(fx, fw)"
    model = parse("int8[16,4096] x", body, w=w, one=1.0, zx=np.int8(126))
    got, entries = run(model, {"x": x}, device)
    np.testing.assert_array_equal(got, w[:16])
    assert_on_cudnn(entries)


@pytest.mark.parametrize(
    ("shape", "arguments", "reason"),
    [
        ("a matrix", {"dtype": np.uint8, "zero": 131}, "does not multiply uint8 by int8"),
        pytest.param(
            "a matrix",
            {"dtype": E4M3, "ending": "residual"},
            "only as it stores a result",
            marks=needs_fp8,
        ),
        ("a 3x3 convolution", {}, "lie in the same order as the result"),
    ],
)
def test_what_cudnn_declines_runs_on_a_kernel_and_says_why(device, shape, arguments, reason):
    model, inputs = product(*PRODUCTS[shape], **arguments)
    got, (entry,) = run(model, inputs, device)
    if got.dtype == E4M3:
        assert_close(got.astype("f"), in_float32(model, inputs).astype("f"), 1e-2)
    else:
        assert_same_codes(got, reference(model, inputs))
    assert entry["backend"] == "kernel" and reason in entry["reason"]


def test_a_scale_that_is_an_input_is_left_to_a_kernel(device):
    body = "fx = DequantizeLinear(x, sx) fw = DequantizeLinear<axis=1>(w, sw) y = MatMul(fx, fw)"
    scales = np.linspace(1, 2, 48, dtype="f")
    model = parse("int8[64,32] x, float sx", body, w=codes((32, 48), np.int8, 1), sw=scales)
    inputs = {"x": codes((64, 32), np.int8), "sx": np.array(0.01, "f")}
    got, (entry,) = run(model, inputs, device)
    assert_same_codes(got, reference(model, inputs))
    assert entry["backend"] == "kernel" and "its own scales" in entry["reason"]


def test_tuning_compares_cudnns_engines(device):
    model, inputs = product(*PRODUCTS["a 1x1 convolution"], ending="residual", nhwc=True)
    got, entries = run(model, inputs, device, tune="quick")
    assert_same_codes(got, reference(model, inputs))
    assert_on_cudnn(entries)


def test_an_open_batch_runs_at_capacity(device):
    model, _ = product(*PRODUCTS["a matrix"])
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    with Session(model, device=device, prefer="cudnn", tune="off") as session:
        for batch in (3, 5, 6):
            inputs = {"x": codes((batch, 70, 208), np.int8)}
            assert_same_codes(session.run(inputs)["y"], reference(model, inputs))
            entries = session.report({"x": inputs["x"].shape}).to_dict()["partitions"]
            assert_on_cudnn([entry for entry in entries if entry["kind"] == "matmul"])
        if device == "cpu":
            assert offline.ask_cudnn(session)


def test_a_residual_network_as_onnx_runtime_quantises_it(device):
    body = """a = Conv(x, w1, b1) r = Relu(a) c = Conv<pads=[1,1,1,1], strides=[2,2]>(r, w2, b2)
    s = Relu(c) d = Conv(s, w3, b3) skip = Conv<strides=[2,2]>(x, w4) e = Add(d, skip) t = Relu(e)
    y = Transpose<perm=[0,2,3,1]>(t)"""
    weights = """float[32,64,1,1] w1, float[32] b1, float[32,32,3,3] w2, float[32] b2,
    float[128,32,1,1] w3, float[128] b3, float[128,64,1,1] w4"""
    original = parse("float[4,64,14,14] x", body, weights=weights)
    inputs = random_inputs(original)
    model = quantised(original, "QDQ", [inputs], symmetric=True, per_channel=True)
    got, entries = run(model, inputs, device)
    expected = reference(model, inputs)
    # A sum within rounding of a tie may fall either way, and later layers carry that on.
    assert_close(got, expected, 0.3 * relative_error(expected, reference(original, inputs)))
    assert_on_cudnn(entries, 4)
