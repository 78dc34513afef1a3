"""The kernels of a decoder's step, and attention that skips what a mask hides."""

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._backends.kernels.attention import decode
from onnx2cudnn._device.target import CARDS
from tests import inspection
from tests.backends.kernels.test_tensor_cores import attention, check_each
from tests.support import TOLERANCES, assert_close, check, onnxruntime_session, parse

NORMS = {
    "none": "n = Identity(x)",
    "rms": "n = RMSNormalization(x, gain)",
    "layer": "n = LayerNormalization(x, gain, shift)",
    "after a sum": "sum = Add(x, x) n = RMSNormalization(sum, gain) other = Neg(sum)",
    "flattened": "normed = LayerNormalization(x, gain, shift) n = Flatten<axis=2>(normed)",
}
EPILOGUES = {
    "bias": "p = MatMul(n, w) y = Add(p, bias)",
    "gate": "g = MatMul(n, w) b = Add(g, bias) a = Gelu(b) u = MatMul(n, v) y = Mul(a, u)",
}


def step(rows, terms, columns, dtype="float", norm="rms", epilogue="gate"):
    """Its attention for one query makes it a step."""
    inputs = f"{dtype}[{rows},1,{terms}] x, {dtype}[1,1,1,8] q, {dtype}[1,1,2,8] k"
    weights = [f"{dtype}[{terms},{columns}] {name}" for name in "wv"]
    weights += [f"{dtype}[{terms}] gain", f"{dtype}[{terms}] shift", f"{dtype}[{columns}] bias"]
    body = f"{NORMS[norm]} {EPILOGUES[epilogue]} z = Attention(q, k, k)"
    outputs = "y z other" if "other" in body else "y z"
    return parse(inputs, body, outputs, weights=", ".join(weights), opset=23)


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("norm", NORMS)
def test_norm_products_and_epilogue_are_one_launch(device, norm, epilogue):
    steps = check(step(3, 72, 40, "float", norm, epilogue), device, "fp16")
    (fused,) = [ops for ops in steps if "matmul" in ops]
    assert ("norm" in fused) == (norm != "none")
    assert fused.count("matmul") == (2 if epilogue == "gate" else 1)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("rows", "terms", "columns"),
    [(1, 8, 8), (1, 576, 960), (8, 2056, 264), (2, 8192, 72), (5, 64, 20008)],
)
def test_sizes_of_products(device, precision, rows, terms, columns):
    steps = check(step(rows, terms, columns), device, precision)
    assert [ops.count("matmul") for ops in steps if "matmul" in ops] == [2]


def test_nine_rows_are_left_to_a_gemm():
    assert "rmsnorm mul" in check(step(9, 64, 64), "cpu", "fp16")


@pytest.mark.gpu
def test_every_split_of_a_product_agrees():
    with Session(step(4, 2056, 520), device="cuda", precision="fp16", tune="full") as session:
        entries = session.report().to_dict()["partitions"]
    (entry,) = [each for each in entries if each["kind"] == "matvec"]
    assert "matvec" not in entry["declined"]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("batch", "heads", "key_heads", "keys", "widths"),
    [
        (1, 9, 3, 1, (64, 64)),
        (1, 9, 3, 1061, (64, 64)),
        (2, 2, 2, 300, (8, 8)),
        (1, 2, 1, 700, (256, 256)),
        (3, 4, 4, 130, (40, 96)),
        (40, 16, 4, 77, (128, 128)),
        (50, 9, 3, 33, (64, 64)),
        (2, 14, 2, 531, (72, 24)),
        (1, 16, 1, 2100, (32, 128)),
        (300, 16, 2, 95, (64, 64)),
    ],
)
def test_one_query(device, precision, batch, heads, key_heads, keys, widths):
    """One sample's mask hides every key, which gives zeros."""
    rows = f"{batch},{key_heads},{keys}"
    inputs = f"float[{batch},{heads},1,{widths[0]}] q, float[{rows},{widths[0]}] k, float[{rows},{widths[1]}] v"
    model = parse(
        f"{inputs}, float[{batch},1,1,{keys}] mask", "y = Attention(q, k, v, mask)", opset=23
    )
    mask = np.random.default_rng(0).standard_normal((batch, 1, 1, keys), np.float32)
    mask[..., 1 : keys // 2] = mask[1:2] = -np.inf
    assert "attention" in check(model, device, precision, mask=mask)


@pytest.mark.parametrize("shapes", [("1,9,1,64", "1,3,2085,64"), ("2,2,1,256", "2,1,4100,256")])
def test_without_clusters_a_second_kernel_merges_the_parts(device, shapes):
    def kernels_of(tuned):
        kernel = decode.generate(tuned, True, CARDS["a100"])
        assert kernel.earlier[0].blocks >= 8 * kernel.blocks
        return [kernel]

    check_each(attention(*shapes), device, kernels_of)


def test_one_causal_query_sees_the_first_key(device):
    check(attention("1,2,1,16", "1,2,9,16", "is_causal=1"), device, "fp16")


MASKED = parse(
    "float[2,2,n,32] q, float[2,2,m,32] k, float[2,2,m,32] v, float[2,1,n,m] mask",
    "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) c = Mul(s, scale) b = Add(c, mask) p = Softmax(b) y = MatMul(p, v)",
    scale=0.2,
)


@pytest.mark.parametrize(("queries", "keys"), [(200, 200), (70, 333), (3, 5)])
@pytest.mark.parametrize("kind", ["causal", "left padding", "window", "bias", "random", "open"])
def test_skipping_keys_changes_no_result(device, kind, queries, keys):
    random, key = np.random.default_rng(0), np.arange(keys)
    ahead = key - np.arange(keys - queries, keys)[:, None]
    seen = {
        "left padding": (ahead <= 0) & (key >= np.array([0, keys * 4 // 5]).reshape(2, 1, 1, 1)),
        "window": (ahead <= 0) & (ahead > -20),
        "random": random.random((queries, keys)) < 0.02,
        "open": True,
    }.get(kind, ahead <= 0)
    mask = np.where(seen, ahead * 0.01 if kind == "bias" else 0, np.finfo(np.float32).min)
    inputs = {
        x: random.standard_normal((2, 2, n, 32), "f")
        for x, n in zip("qkv", (queries, keys, keys), strict=True)
    }
    inputs["mask"] = np.float32(np.broadcast_to(mask, (2, 1, queries, keys)))
    with Session(MASKED, device=device, precision="fp16", tune="off") as session:
        got = session.run(inputs)["y"]
        assert "key_spans" in [each.partition.kind for each in inspection.steps(session)]
    assert_close(got, onnxruntime_session(MASKED).run(None, inputs)[0], TOLERANCES["fp16"])
