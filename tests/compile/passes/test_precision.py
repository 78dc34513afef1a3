"""What stays in float32 or exact: enough for right answers, and never a whole network."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from onnx2cudnn import Session
from tests.support import check, onnxruntime_session, parse, partitions, random_inputs

RANDOM = np.random.default_rng(3)
SAME = "Conv<pads=[1,1,1,1]>"


def normal(*shape, scale=1):
    return np.float32(RANDOM.standard_normal(shape) * scale)


def assert_each_element_holds(model, device, precision, **given):
    inputs = random_inputs(model, **given)
    expected = onnxruntime_session(model).run(None, inputs)
    tolerance = 0.1 if precision == "bf16" else 2e-2
    for prefer in ("fastest", "cudnn"):
        with Session(model, device=device, precision=precision, tune="off", prefer=prefer) as s:
            for got, wanted in zip(s.run(inputs).values(), expected, strict=True):
                np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def kept(model, precision, how="kept"):
    """The named nodes whose products are kept. The CPU executor has no TF32 to show it."""
    entries = partitions(model, precision=precision)
    names = (name for x in entries if x["reason"].startswith(how) for name in x["nodes"])
    return {name for name in names if name.islower() and "/" not in name}


def identity_grid(height, width):
    return np.float32(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)))[None]


def flow_from_a_network():
    body = f"""a = {SAME}(x, w) r = Relu(a) [head] f = {SAME}(r, w2) u = Div(f, half)
        g = Add(grid, u) t = Transpose<perm=[0,2,3,1]>(g) s = GridSample<align_corners=1>(x, t)
        [after] y = Conv(s, w3)"""
    weights = "float[8,4,3,3] w, float[2,8,3,3] w2, float[4,4,1,1] w3"
    constants = {"grid": identity_grid(3, 1600), "half": [[[799.5]], [[1.0]]]}
    return parse("float[1,4,3,1600] x", body, weights=weights, **constants), {}, {"head"}


def deformed_convolution():
    body = f"[head] o = {SAME}(x, w) y = DeformConv<pads=[1,1,1,1]>(x, w2, o)"
    model = parse("float[1,4,3,700] x", body, weights="float[18,4,3,3] w, float[4,4,3,3] w2")
    return model, {}, {"head"}


def projected_points():
    body = """[turn] c = MatMul(points, pose) [project] p = MatMul(c, camera)
        uv, z = Split<axis=3>(p, sizes) g = Div(uv, z) y = GridSample(x, g)"""
    points = np.concatenate([normal(1, 5, 5, 2, scale=0.3), np.ones((1, 5, 5, 1), np.float32)], 3)
    pose, camera = (np.eye(3, dtype=np.float32) + normal(3, 3, scale=0.02) for _ in range(2))
    inputs = "float[1,1,400,400] x, float[1,5,5,3] points"
    model = parse(inputs, body, pose=pose, camera=camera, sizes=[2, 1])
    return model, {"points": points}, {"turn", "project"}


def rotary_angles():
    body = """[outer] a = MatMul(rates, at) t = Transpose(a) c = Cos(t)
        [query] q = MatMul(x, w) y = Mul(q, c)"""
    rates = np.float32(1e4 ** -np.linspace(0, 1, 32))[:, None]
    model = parse("float[1,6] at, float[6,32] x", body, weights="float[32,32] w", rates=rates)
    return model, {"at": np.float32([[4097, 4099, 5001, 7003, 8191, 1]])}, {"outer"}


def flat_indices():
    body = "[flat] f = MatMul(at, steps) i = Cast<to=7>(f) y = Gather(x, i)"
    model = parse("float[20,2] at, float[9409] x", body, steps=[[97.0], [1.0]])
    return model, {"at": np.float32(RANDOM.integers(97, size=(20, 2)))}, {"flat"}


def log_mel(spelling, loudness):
    angles = 2 * np.pi * np.outer(np.arange(33), np.arange(64)) / 64
    window = np.float32(np.hanning(64))
    basis = np.float32(np.concatenate([np.cos(angles), np.sin(angles)]) * window)
    parts = (
        "re, im = Split<axis=2, num_outputs=2>(z) a = Mul(re, re) b = Pow(im, two) p = Add(a, b)"
    )
    spectrum = {
        "conv": f"[dft] c = Conv<strides=[64]>(x, filters) z = Transpose<perm=[0,2,1]>(c) {parts}",
        "matmul": f"f = Reshape(x, frames) [dft] z = MatMul(f, matrix) {parts}",
        "stft": """t = Transpose<perm=[0,2,1]>(x) z = STFT(t, hop, window)
            p = ReduceSumSquare<keepdims=0>(z, last)""",
    }[spelling]
    body = f"{spectrum} [mel] m = MatMul(p, bank) e = Add(m, tiny) l = Log(e) h = Mul(l, tenth) [after] y = MatMul(h, w)"
    bank = np.float32(np.maximum(1 - abs(np.arange(33)[:, None] - np.linspace(1, 31, 24)) / 2, 0))
    model = parse(
        "float[1,1,640] x", body, weights="float[24,8] w", filters=basis[:, None], matrix=basis.T.copy(),
        frames=[1, 10, 64], hop=64, window=window, last=[-1], two=2.0, bank=bank, tiny=1e-14, tenth=0.1,
    )  # fmt: skip
    tone = np.sin(np.arange(640) * 0.7, dtype=np.float32) + normal(1, 1, 640, scale=1e-3)
    return model, {"x": tone * loudness}, {"mel"} if spelling == "stft" else {"dft", "mel"}


def decoded_boxes():
    body = """[head] c = Conv(x, w) s = Sigmoid(c) at, size = Split<axis=1, num_outputs=2>(s)
        cell = Add(at, grid) centre = Mul(cell, stride) half = Mul(size, anchor) y = Sub(centre, half)"""
    grid = np.float32(np.indices((40, 40)))[None]
    constants = {"grid": grid, "stride": 32.0, "anchor": 600.0}
    return (
        parse("float[1,32,40,40] x", body, weights="float[4,32,1,1] w", **constants),
        {},
        {"head"},
    )


def dead_channel_in_a_network():
    body = f"""a = {SAME}(x, w) h = Relu(a) c = {SAME}(h, w, bias) r = Relu(c) m = ReduceMean(r, axes)
        d = Add(m, tiny) inverse = Reciprocal(d) n = Mul(r, inverse) y = {SAME}(n, w)"""
    constants = {"bias": [-50.0, 2.0] * 4, "axes": [2, 3], "tiny": 1e-8}
    return parse("float[1,8,6,6] x", body, weights="float[8,8,3,3] w", **constants), {}, set()


def logarithm_of_small_probabilities():
    body = """a = MatMul(x, w) r = Relu(a) m = MatMul(r, w) b = Add(m, bias) p = Softmax(b)
        t = Transpose(p) j = Concat<axis=0>(t, t) y = Log(j)"""
    return (
        parse("float[4,32] x", body, weights="float[32,32] w", bias=[-12.0, 12.0] * 16),
        {},
        set(),
    )


def angles_after_a_shape_that_depends_on_data():
    body = """[outer] a = MatMul(t, rates) rows = Compress<axis=0>(a, keep) y = Sin(rows)"""
    model = parse("float[3,1] t, bool[3] keep", body, rates=[[1.0, 0.37, 0.11]])
    given = {"t": np.float32([[999.3], [5.0], [4321.7]]), "keep": np.array([True, False, True])}
    return model, given, {"outer"}


def angles_into_a_loop():
    body = """[outer] a = MatMul(t, rates) z, y = Loop(trips, go, a) <body = step
        (int64 i, bool c, float[3,3] h) => (bool more, float[3,3] next, float[3,3] row) {
            more = Identity(c) next = Add(h, a) row = Sin(h) }>"""
    model = parse("float[3,1] t", body, rates=[[1.0, 0.37, 0.11]], trips=2, go=True)
    return model, {"t": np.float32([[999.3], [5.0], [4321.7]])}, {"outer"}


CASES = {
    build.__name__: build()
    for build in (
        flow_from_a_network,
        deformed_convolution,
        projected_points,
        rotary_angles,
        flat_indices,
        decoded_boxes,
        dead_channel_in_a_network,
        logarithm_of_small_probabilities,
        angles_after_a_shape_that_depends_on_data,
        angles_into_a_loop,
    )
} | {
    f"log_mel_{spelling}_{loudness}": log_mel(spelling, loudness)
    for spelling in ("conv", "matmul", "stft")
    for loudness in (3e4, 1e-3)
}


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_what_readers_magnify_is_not_rounded(device, case, precision):
    model, given, exact = CASES[case]
    assert_each_element_holds(model, device, precision, **given)
    assert kept(model, precision, "kept exact") == exact


def test_the_report_says_why_a_product_is_kept():
    model, _, _ = CASES["rotary_angles"]
    reasons = [entry["reason"] for entry in partitions(model) if "outer" in entry["nodes"]]
    assert reasons[0].startswith("kept exact: its result becomes an angle; ")
    assert not kept(model, "fp32")


LAYERS = {
    "log softmax": "h{j} = LogSoftmax(m{j})",
    "log of softmax": "p{j} = Softmax(m{j}) h{j} = Log(p{j})",
    "snake": "a{j} = Mul(m{j}, k) s{j} = Sin(a{j}) q{j} = Mul(s{j}, s{j}) h{j} = Add(m{j}, q{j})",
    "residual snake": "s{j} = Sin(m{j}) h{j} = Add(h{i}, s{j})",
    "unit length": "n{j} = ReduceL2(m{j}, last) d{j} = Div(m{j}, n{j}) h{j} = Relu(d{j})",
    "argmax": "i{j} = ArgMax<axis=1>(m{j}) g{j} = GatherElements<axis=1>(m{j}, i{j}) h{j} = Sub(m{j}, g{j})",
    "linear attention": """e{j} = Elu(m{j}) q{j} = Add(e{j}, k) t{j} = Transpose(q{j})
        s{j} = ReduceSum(t{j}, last) z{j} = MatMul(q{j}, s{j}) c{j} = MatMul(t{j}, h{i})
        n{j} = MatMul(q{j}, c{j}) h{j} = Div(n{j}, z{j})""",
    "8-bit codes": "c{j} = QuantizeLinear(m{j}, k) h{j} = Cast<to=1>(c{j})",
}


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_networks_layers_stay_narrow(layer, precision):
    text = "[layer{j}] m{j} = MatMul(h{i}, w) " + LAYERS[layer]
    layers = " ".join(text.format(i=i, j=i + 1) for i in range(3))
    body = f"[stem] a = MatMul(x, w) h0 = Relu(a) {layers}"
    model = parse("float[40,32] x", body, "h3", weights="float[32,32] w", k=1.5, last=[-1])
    assert not kept(model, precision)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_an_exact_product_does_not_make_its_siblings_exact(device, precision):
    body = """v = MatMul(x, wv) o = MatMul(x, wo) g = MatMul(x, wg)
    image = Reshape(v, planes) grid = Reshape(o, points) gate = Reshape(g, gates)
    s = GridSample(image, grid) m = Mul(s, gate) y = Softmax(m)"""
    model = parse(
        "float[2,16,32] x",
        body,
        weights="float[32,24] wv, float[32,8] wo, float[32,24] wg",
        planes=[2, 6, 8, 8],
        points=[2, 8, 8, 2],
        gates=[2, 6, 8, 8],
    )
    check(model, device, precision)
    products = [p for p in partitions(model, precision=precision) if p["kind"] == "matmul"]
    assert {p["shape"][-1]: "kept exact" in p["reason"] for p in products} == {8: True, 48: False}


def test_a_long_sum_does_not_overflow_the_product_that_reads_it(device):
    body = """m = MatMul(x, w) e = Elu(m) q = Add(e, two) t = Transpose(q) s = ReduceSum(t, last)
        z = MatMul(q, s) n = Div(q, z) y = Mul(n, count)"""
    constants = {"two": 2.0, "last": [-1], "count": 2e4}
    model = parse("float[1024,32] x", body, weights="float[32,32] w", **constants)
    assert_each_element_holds(model, device, "fp16")


@pytest.mark.parametrize("factor", [1 / 65535, [[[1 / 65535]], [[1e-3]]] * 4], ids=["all", "some"])
def test_a_factor_does_not_underflow_the_weights(device, factor):
    model = parse("float[1,16,5,5] x", "c = Conv(x, w) s = Mul(c, k) t = Tanh(s) y = Mul(t, gain)", k=factor, w=normal(8, 16, 3, 3, scale=3e-4), gain=100.0)  # fmt: skip
    pixels = np.float32(RANDOM.integers(65000, size=(1, 16, 5, 5)))
    inputs = {"x": pixels}
    with Session(model, device=device, precision="fp16", tune="off") as session:
        got, (expected,) = session.run(inputs)["y"], onnxruntime_session(model).run(None, inputs)
    np.testing.assert_allclose(got[:, ::2], expected[:, ::2], rtol=2e-2, atol=2e-2)


def test_a_float16_models_divisor_is_not_folded_away(device):
    w, k = np.float16(normal(32, 8, scale=0.01)), np.float16(6e4)
    body = "m = MatMul(x, w) s = Div(m, k) y = Mul(s, gain)"
    model = parse("float16[4,32] x", body, "y s", w=w, k=k, gain=np.float16(1000))
    assert_each_element_holds(model, device, "fp16", x=np.float16(normal(4, 32, scale=1e4)))


@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_weights_outside_float16s_range_stay_wide_beside_others(device, scale):
    body = """a = MatMul(x, odd) b = MatMul(x, w) at = Transpose(a) bt = Transpose(b)
        j = Concat<axis=0>(at, at) u = Div(j, scale) z = Relu(u) y = Concat<axis=0>(bt, z)"""
    constants = {"odd": normal(32, 8, scale=scale / 6), "scale": scale}
    model = parse("float[4,32] x", body, weights="float[32,8] w", **constants)
    assert_each_element_holds(model, device, "fp16")


def test_weights_that_fit_do_not_overflow_their_result(device):
    body = """a = MatMul(x, v) h = Tanh(a) m = MatMul(h, w) r = Relu(m) s = Div(r, scale)
        y = MatMul(s, v)"""
    w = np.random.default_rng(0).uniform(-2e4, 2e4, (64, 64)).astype(np.float32)
    model = parse("float[9,64] x", body, weights="float[64,64] v", w=w, scale=65535.0)
    assert any("large enough" in step["reason"] for step in partitions(model, precision="fp16"))
    check(model, device, "fp16")


def test_adding_and_removing_a_huge_number_still_rounds(device):
    body = "m = MatMul(x, w) a = Add(m, magic) y = Sub(a, magic)"
    model = parse("float[4,32] x", body, weights="float[32,8] w", magic=1.5 * 2**23)
    assert_each_element_holds(model, device, "fp32")


@pytest.mark.parametrize("narrow", [10, 16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize(
    "body",
    [
        "m = MatMul(x, w) h = Cast<to={to}>(m) y = Cast<to=1>(h)",
        "g = Sigmoid(x) h = Cast<to={to}>(g) f = Cast<to=1>(h) y = Mul(x, f)",
        "h = Cast<to={to}>(x) f = Cast<to=1>(h) g = Sigmoid(f) y = Mul(f, g)",
        """h = Cast<to={to}>(x) f = Cast<to=1>(h) q = Mul(f, f) m = ReduceMean(q, last) r = Sqrt(m)
            y = Div(f, r)""",
        """a = Cast<to={to}>(x) f = Cast<to=1>(a) s = Softmax(f) h = Cast<to={to}>(s)
            y = Cast<to=1>(h)""",
    ],
    ids=["epilogue", "inside silu", "before silu", "before a norm", "around softmax"],
)
def test_a_cast_to_16_bits_and_back_rounds(device, body, narrow):
    w = np.eye(16, dtype=np.float32) * np.float32(1.7)
    model = parse("float[4,16] x", body.format(to=narrow), w=w, last=[-1])
    inputs = random_inputs(model)
    (expected,) = ReferenceEvaluator(model).run(None, inputs)
    for prefer in ("fastest", "cudnn"):
        with Session(model, device=device, precision="fp32", tune="off", prefer=prefer) as session:
            np.testing.assert_allclose(session.run(inputs)["y"], expected, rtol=1e-5)


def test_a_norm_of_embeddings_stores_16_bits_itself(device):
    body = "e = Gather(table, ids) n = LayerNormalization(e, g) p = MatMul(n, w) s = Add(p, n) y = MatMul(s, w)"
    model = parse("int64[2,9] ids", body, weights="float[50,64] table, float[64] g, float[64,64] w")
    assert check(model, device, "fp16")[:2] == ["gather layernorm mul", "matmul add"]


@pytest.mark.parametrize(
    ("first", "kept"), [("Identity(x)", "exact"), ("MatMul(x, v)", "in float32")]
)
def test_positions_need_no_more_bits_than_their_operand_has_left(device, first, kept):
    model = parse(
        "float[1,9,32] x, float[1,8,5,5] image",
        f"""h = {first} r = LayerNormalization(h, g) o = MatMul(r, w) p = Reshape(o, points) y = GridSample(image, p)
        z = MatMul(r, v)""",
        "y z",
        weights="float[32,32] v, float[32,8] w, float[32] g",
        points=[1, 9, 4, 2],
    )
    reasons = [entry["reason"] for entry in partitions(model, precision="fp16")]
    assert sum(reason.startswith(f"kept {kept}") for reason in reasons) == 1
    check(model, device, "fp16")


@pytest.mark.parametrize(("peak", "stored"), [(4, "float16"), (1000, "float32")])
def test_a_small_learned_bias_is_stored_as_other_weights_are(device, peak, stored):
    bias = peak - np.random.default_rng(0).random((2, 20, 20), np.float32)
    model = parse("float[3,2,20,16] x", "y = Attention(x, x, x, bias)", opset=23, bias=bias)
    (step,) = (x for x in partitions(model, precision="fp16") if x["kind"] == "attention")
    assert step["input_dtypes"][3] == stored
    check(model, device, "fp16")
