"""Heads whose width is not a multiple of 8 are padded in the weights around attention."""

import numpy as np
import pytest

from tests.support import check, needs_ampere, parse

APART = """q = MatMul(x, wq) a = Add(q, b) s = Mul(a, half) k = MatMul(x, wk) v = MatMul(x, wv)
    qh = Reshape(s, heads) kh = Reshape(k, heads) vh = Reshape(v, heads)"""
SPLIT = """m = MatMul(x, w) a = Add(m, bias) q, k, v = Split<axis=2, num_outputs=3>(a)
    qh = Reshape(q, heads) kh = Reshape(k, heads) vh = Reshape(v, heads)"""
STACKED = """m = MatMul(x, w) a = Add(m, half) r = Reshape(a, stacked)
    qh, kh, vh = Split<axis=2, num_outputs=3>(r)"""
# Each head's columns are not adjacent.
STRIDED = """m = MatMul(x, w) r = Reshape(m, strided) t = Transpose<perm=[0,1,3,2]>(r)
    qh, kh, vh = Split<axis=2, num_outputs=3>(t)"""


def layer(projections, width, more="", outputs="y"):
    size = 4 * width
    body = f"""{projections} qt = Transpose<perm=[0,2,1,3]>(qh) kt = Transpose<perm=[0,2,3,1]>(kh)
        vt = Transpose<perm=[0,2,1,3]>(vh) scores = MatMul(qt, kt) p = Softmax(scores)
        o = MatMul(p, vt) back = Transpose<perm=[0,2,1,3]>(o) c = Reshape(back, tokens)
        y = MatMul(c, wo) {more}"""
    weights = [f"float[32,{size}] {name}" for name in ("wq", "wk", "wv")]
    weights += f"float[{size}] b", f"float[32,{3 * size}] w", f"float[{3 * size}] bias"
    return parse(
        "float[2,19,32] x",
        body,
        outputs,
        weights=", ".join([*weights, f"float[{size},32] wo"]),
        half=0.5,
        heads=[0, 0, 4, width],
        stacked=[0, 0, 12, width],
        strided=[0, 0, width, 12],
        tokens=[0, 0, size],
    )


@pytest.mark.parametrize(
    ("width", "precision"),
    [(26, "fp16"), pytest.param(36, "tf32", marks=needs_ampere), (15, "bf16")],
)
@pytest.mark.parametrize("projections", [APART, SPLIT, STACKED], ids=["apart", "split", "stacked"])
def test_no_step_pads_or_cuts_them(device, projections, width, precision):
    steps = check(layer(projections, width), device, precision)
    at = steps.index("attention")
    assert "pad" not in steps and steps[at + 1].startswith("matmul")


@pytest.mark.parametrize(
    ("model", "pads"),
    [
        (layer(APART, 26, "", "y kh c"), 1),
        (layer(SPLIT, 26, "z = Tanh(v) e = Tanh(back)", "y z e"), 3),
        (layer(STRIDED, 26), 3),
    ],
    ids=["returned", "read elsewhere", "strided"],
)
def test_a_step_pads_them_where_the_weights_cannot(device, model, pads):
    steps = check(model, device, "fp16")
    assert " ".join(steps[: steps.index("attention")]).count("pad") == pads


@needs_ampere
def test_an_infinite_value_passes_through_padded_heads(device):
    body = """v = MatMul(x, w) r = Reshape(v, heads) vt = Transpose<perm=[0,2,1,3]>(r)
        s = MatMul(q, kt) p = Softmax(s) o = MatMul(p, vt) back = Transpose<perm=[0,2,1,3]>(o)
        c = Reshape(back, tokens) y = MatMul(c, w)"""
    w, x = np.full((12, 12), 0.1, np.float32), np.ones((2, 5, 12), np.float32)
    inputs = "float[2,2,5,6] q, float[2,2,6,5] kt, float[2,5,12] x"
    model = parse(inputs, body, w=w, heads=[0, 0, 2, 6], tokens=[0, 0, 12])
    x[0, 3, 1] = np.inf
    assert "attention" in check(model, device, "tf32", x=x)
