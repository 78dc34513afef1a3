import numpy as np
import pytest

from tests.inspection import ir
from tests.support import check, parse, partitions, primitives, random_inputs

CONV = "float[8,8,3,3] w, float[8] b"


@pytest.mark.parametrize(("scale", "left"), [("8,1,1", ["conv"]), ("8", ["conv", "mul"])])
def test_a_scale_folds_only_along_channels(device, scale, left):
    model = parse(
        "float[1,8,10,10] x", "c = Conv(x, w) y = Mul(c, s)", weights=f"{CONV}, float[{scale}] s"
    )
    assert primitives(model) == left
    check(model, device)


@pytest.mark.parametrize(
    ("outputs", "left"),
    [("y", ["conv", "add", "relu"]), ("y c", ["conv", "add", "mul", "add", "relu"])],
)
def test_batch_norm_folds_unless_its_input_is_needed(device, outputs, left):
    body = "[conv] c = Conv(x, w, b) [bn] n = BatchNormalization(c, s, t, m, v) [relu] y = Relu(n)"
    weights = f"{CONV}, float[8] s, float[8] t, float[8] m"
    model = parse("float[1,8,6,6] x", body, outputs, weights=weights, v=[0.3] * 8)
    assert primitives(model) == left
    assert [name for step in partitions(model) for name in step["nodes"]] == ["conv", "bn", "relu"]
    check(model, device)


PADDED_BY_THE_CONV = ["%1 = conv(%0, const[8,8,3,3], window=3x3, pads=1,0,0,2): f32[1,8,5,6]"]
PADDED_APART = [
    "%1 = pad(%0, 1, before=0,0,1,0, after=0,0,0,2): f32[1,8,7,8]",
    "%2 = conv(%1, const[8,8,3,3], window=3x3): f32[1,8,5,6]",
]


@pytest.mark.parametrize(("fill", "left"), [(0.0, PADDED_BY_THE_CONV), (1.0, PADDED_APART)])
def test_only_zero_padding_folds_into_a_conv(device, fill, left):
    body = "p = Pad(x, pads, fill) y = Conv(p, w)"
    model = parse("float[1,8,6,6] x", body, weights=CONV, pads=[0, 0, 1, 0, 0, 0, 0, 2], fill=fill)
    assert ir(model, "fold")[1:-1] == left
    check(model, device)


def test_shape_arithmetic_dead_nodes_and_repeats_vanish(device):
    body = """s = Shape(x) n = Gather(s, zero) target = Concat<axis=0>(n, rest) r = Reshape(x, target)
              dead = Exp(r)  a = Tanh(r)  b = Tanh(r)  y = Add(a, b)"""
    assert check(parse("float[2,3,4] x", body, zero=[0], rest=[-1]), device) == ["tanh add"]


def test_a_scale_folds_through_a_transpose(device):
    body = "m = MatMul(x, w) t = Transpose<perm=[0,2,1]>(m) s = Mul(t, g) y = Add(s, r)"
    model = parse("float[2,5,8] x, float[2,16,5] r", body, weights="float[8,16] w, float[16,1] g")
    assert ir(model, "fold") == [
        "input %0: f32[2,5,8]",
        "input %1: f32[2,16,5]",
        "%2 = matmul(%0, const[8,16]): f32[2,5,16]",
        "%3 = transpose(%1, permutation=0,2,1): f32[2,5,16]",
        "%4 = add(%2, %3): f32[2,5,16]",
        "%5 = transpose(%4, permutation=0,2,1): f32[2,16,5]",
        "output %5",
    ]
    check(model, device)


@pytest.mark.parametrize(("weight", "left"), [(3, ["matmul"]), (300, ["matmul", "mul"])])
def test_a_scale_folds_only_where_float16_weights_stay_finite(device, weight, left):
    w, s = np.full((8, 8), weight, np.float16), np.float16(300)
    model = parse("float16[2,8] x", "m = MatMul(x, w) y = Mul(m, s)", w=w, s=s)
    assert primitives(model) == left
    check(model, device, "fp16", x=np.full((2, 8), 1e-3, np.float16))


def test_odd_channels_are_padded_once(device):
    body = """a = Conv(x, w0) r = Sigmoid(a) d = Conv<group=21>(r, w1) p = MaxPool<kernel_shape=[2,2]>(d)
              g = GlobalAveragePool(p) s = Mul(p, g) y = Conv(s, w2)"""
    model = parse(
        "float[2,3,9,9] x",
        body,
        weights="float[21,3,1,1] w0, float[21,1,3,3] w1, float[5,21,1,1] w2",
    )
    assert primitives(model, precision="fp16").count("pad") == 1
    check(model, device, "fp16")


def test_padded_channels_stay_finite_through_a_division(device):
    body = "a = Conv(x, w0) e = Abs(a) r = Reciprocal(e) t = Tanh(r) y = Conv(t, w1)"
    check(parse("float[1,4,5,5] x", body, weights="float[5,4,1,1] w0, float[4,5,1,1] w1"), device)


@pytest.mark.parametrize("operands", ["a, d", "d, a"])
def test_channels_padded_to_different_widths_may_meet(device, operands):
    body = f"a = Conv(x, w) c = Conv(h, v) d = Cast<to=1>(c) y = Add({operands})"
    weights = "float[3,8,1,1] w, float16[3,8,1,1] v"
    model = parse("float[1,8,4,4] x, float16[1,8,4,4] h", body, weights=weights)
    check(model, device, tolerance=4e-3)


def test_a_constant_keeps_the_signs_of_its_zeros(device):
    check(parse("float[1] x", "y = Div(x, zeros)", zeros=[0.0, -0.0]), device)


def test_projections_of_one_input_merge(device):
    body = """q = MatMul(x, wq) qb = Add(q, b) k = MatMul(x, wk) kt = Transpose(k) qt = Transpose(qb)
              y = Concat<axis=0>(qt, kt)"""
    model = parse("float[5,8] x", body, weights="float[8,16] wq, float[16] b, float[8,8] wk")
    assert primitives(model).count("matmul") == 1
    check(model, device)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_indices_and_angles_survive_narrow_storage(device, precision):
    body = """f = Cast<to=1>(positions) angles = MatMul(f, rates) y = Sin(angles)
              m = MatMul(x, w) r = Relu(m) z = Mul(r, zero) t = Transpose(z) c = Concat<axis=1>(t, big)
              h = ReduceMax(c, last) i = Cast<to=7>(h)"""
    model = parse(
        "int64[3,1] positions, float[8,8] x, float[8,1] big",
        body,
        "y i",
        weights="float[8,8] w",
        rates=[[1.0, 0.37]],
        zero=0.0,
        last=[1],
    )
    check(
        model,
        device,
        precision,
        tolerance=1e-5,
        positions=np.int64([[2049], [4099], [70001]]),
        big=np.full((8, 1), 70001, np.float32),
    )


def test_fp16_keeps_sums_of_squares_and_huge_weights_wide(device):
    body = "m = MatMul(x, w) q = Mul(m, m) s = ReduceSum(q, last) r = Sqrt(s) y = Div(m, r) z = MatMul(x, huge)"
    huge = np.full((16, 8), 1e6, np.float32)
    model = parse("float[4,16] x", body, "y z", weights="float[16,16] w", last=[1], huge=huge)
    check(
        model, device, "fp16", x=np.random.default_rng(0).normal(0, 900, (4, 16)).astype(np.float32)
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("x", "w", "attributes", "window"),
    [
        ("2,32,150", "32,16,128", "pads=[64,64]", "16"),
        ("1,16,200", "32,8,67", "pads=[5,30], strides=[2], dilations=[2]", "23"),
        ("2,16,400", "8,8,211", "pads=[3,0]", "31"),
        ("1,16,5,90", "16,8,3,40", "pads=[1,3,2,0], dilations=[2,1]", "3x20"),
    ],
)
def test_a_long_filter_with_groups_is_shortened(device, precision, x, w, attributes, window):
    body = f"y = Conv<group=2, {attributes}>(x, w)"
    model = parse(f"float[{x}] x", body, weights=f"float[{w}] w")
    assert f"window={window}," in ir(model, "fold")[2]
    check(model, device, precision)


def test_an_infinity_stays_within_the_windows_of_a_shortened_filter(device):
    model = parse("float[1,16,200] x", "y = Conv<group=2>(x, w)", weights="float[16,8,67] w")
    x = random_inputs(model)["x"]
    x[0, 3, 100] = np.inf
    check(model, device, "fp16", x=x)
