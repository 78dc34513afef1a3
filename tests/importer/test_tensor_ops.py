import numpy as np
import pytest

from tests.support import check, dims, parse

SPECIAL = np.float32([[-np.inf, -100, -2.5, -1, -0.5, 0], [0.5, 1, 1.5, 100, np.inf, np.nan]])


@pytest.mark.parametrize(
    "op",
    "Abs Neg Sign Exp Log Sqrt Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Floor Ceil "
    "Round Relu Sigmoid Softplus Softsign Reciprocal LeakyRelu Elu Selu Celu<alpha=2.0> HardSigmoid "
    'HardSwish Gelu Gelu<approximate="tanh"> Mish ThresholdedRelu Shrink'.split(),
)
def test_unary(device, op):
    x = np.random.default_rng(0).uniform(0.1, 0.9, (3, 5, 8)).astype(np.float32)
    x = {"Acosh": x + 1, "Log": x, "Sqrt": x}.get(op, (x - 0.5) * (2 if op[0] == "A" else 9))
    check(parse("float[3,5,8] x", f"y = {op}(x)"), device, x=x)


def test_special_values(device):
    body = "a = IsNaN(x) b = IsInf(x) c = IsInf<detect_negative=0>(x) d = Equal(x, x) e = Round(x) f = Sign(x)"
    model = parse("float[2,6] x", body, "a b c d e f")
    x = SPECIAL
    check(
        model,
        device,
        expected=[np.isnan(x), np.isinf(x), np.isposinf(x), x == x, np.rint(x), np.sign(x)],
        x=x,
    )


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((4, 8), (4, 1)),
        ((2, 3, 4, 5), (3, 1, 5)),
        ((6, 1), (1, 7)),
        ((), ()),
        ((), (5,)),
        ((2, 1, 3, 1, 4), (5, 1, 2, 1)),
    ],
)
def test_broadcasting(device, left, right):
    def declared(shape, name):
        return f"float[{dims(shape)}] {name}" if shape else f"float {name}"

    check(
        parse(
            f"{declared(left, 'a')}, {declared(right, 'b')}",
            "s = Sub(a, b) m = Max(s, a) y = Mul(b, m)",
        ),
        device,
    )


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8", "uint32", "uint64"])
def test_integer_arithmetic(device, dtype):
    body = "q = Div(a, b) m = Mod(a, b) f = Mod<fmod=1>(a, b) p = Mul(a, b) n = BitwiseXor(a, b) c = Less(a, b)"
    divisors = np.array([[1, 2, 3, 7 if dtype[0] == "u" else -3]] * 5, dtype)
    check(parse(f"{dtype}[5,4] a, {dtype}[5,4] b", body, "q m f p n c"), device, b=divisors)


@pytest.mark.parametrize("to", [2, 3, 6, 7, 9, 10, 11])
def test_cast_rounds_even_inside_a_chain(device, to):
    x = np.float32([0, 0.4, 1.7, 3.14159, 100.03])
    dtype = {2: "u1", 3: "i1", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8"}[to]
    model = parse("float[5] x", f"c = Cast<to={to}>(x) y = Cast<to=1>(c)")
    check(model, device, expected=[x.astype(dtype).astype(np.float32)], tolerance=0, x=x)


def test_an_exponent_is_not_rounded_to_a_narrow_base(device):
    model = parse("float16[2] x, int64[2] n", "y = Pow(x, n)")
    check(model, device, x=np.float16([-1, -1]), n=np.int64([2049, 2050]))


MOVES = {
    "transpose": ("y = Transpose<perm=[2,0,3,1]>(x)", {}),
    "reshape a transpose": ("t = Transpose(x) y = Reshape(t, s)", {"s": [0, -1]}),
    "slice": ("y = Slice(x, a, b, c, d)", {"a": [1, -2], "b": [99, 0], "c": [1, 3], "d": [2, -3]}),
    "reverse": ("r = Slice(x, a, b, c, a) y = Exp(r)", {"a": [-1], "b": [-(2**62)], "c": [3]}),
    "unaligned slice": ("r = Slice(x, a, b, c) y = Neg(r)", {"a": [1], "b": [5], "c": [3]}),
    "empty slice": ("r = Slice(x, a, a, a) y = Concat<axis=1>(r, x)", {"a": [1]}),
    "split": ("p, q = Split<axis=-1>(x, s) y = Concat<axis=3>(q, p, q)", {"s": [3, 5]}),
    "concat": ("n = Neg(x) c = Concat<axis=1>(x, n) y = Relu(c)", {}),
    "tile": ("y = Tile(x, r)", {"r": [2, 1, 3, 2]}),
    "expand": ("u = Unsqueeze(x, a) y = Expand(u, s)", {"a": [2], "s": [1, 3, 1, 1]}),
    "pad": ("y = Pad(x, p, v)", {"p": [0, 1, 2, 3, 0, 0, -1, 1], "v": 1.5}),
    "pad reflect": ('y = Pad<mode="reflect">(x, p)', {"p": [0, 0, 2, 3, 0, 0, 1, 1]}),
    "pad edge": ('y = Pad<mode="edge">(x, p, , a)', {"p": [2, 3], "a": [-2]}),
    "pad wrap": ('y = Pad<mode="wrap">(x, p)', {"p": [0, 1, 0, 3, 0, 0, 1, 0]}),
    "gather": ("y = Gather<axis=1>(x, i)", {"i": [[3, -1], [0, 0]]}),
    "gather last": ("y = Gather<axis=3>(x, i)", {"i": [7, 0, 2, 2]}),
    "gather one": ("y = Gather<axis=2>(x, i)", {"i": -1}),
    "gather elements": ("y = GatherElements<axis=2>(x, i)", {"i": [[[[5, -1], [0, 2]]]]}),
    "gather nd": ("y = GatherND<batch_dims=1>(x, i)", {"i": [[[0, -1]], [[3, 2]]]}),
    "depth to space": ('y = DepthToSpace<blocksize=2, mode="CRD">(x)', {}),
    "space to depth": ("y = SpaceToDepth<blocksize=2>(x)", {}),
    "triangle": ("y = Trilu<upper=0>(x, k)", {"k": 1}),
}


@pytest.mark.parametrize("case", MOVES)
def test_movement(device, case):
    body, constants = MOVES[case]
    check(parse("float[2,4,6,8] x", body, **constants), device)


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [1, 2], [0, 1, 2]])
@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 600, 16), (4, 1, 5000)])
def test_reductions_over_any_axes(device, shape, axes):
    body = "e = Abs(x) s = ReduceSum(e, a) r = Sqrt(s) m = ReduceMax<keepdims=0>(x, a) n = ReduceLogSumExp(x, a)"
    check(parse(f"float[{dims(shape)}] x", body, "r m n", a=axes), device)


@pytest.mark.parametrize(
    "op", ["ReduceMean", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceSumSquare"]
)
@pytest.mark.parametrize("dtype", ["float", "int64"])
def test_other_reductions(device, op, dtype):
    check(parse(f"{dtype}[6,4,5] x", f"y = {op}(x, a)", a=[1]), device)


@pytest.mark.parametrize(
    "op", ["ArgMax<axis=1>", "ArgMin<axis=-1, select_last_index=1, keepdims=0>"]
)
def test_positions_of_extremes_with_ties(device, op):
    check(parse("int32[4,40,33] x", f"y = {op}(x)"), device)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, 1000), 1), ((3, 7, 8), 1), ((2, 70001), -1), ((4, 1), 1), ((130, 3), 1)],
)
@pytest.mark.parametrize("opset", [11, 21])
def test_softmax(device, op, shape, axis, opset):
    check(parse(f"float[{dims(shape)}] x", f"y = {op}<axis={axis}>(x)", opset=opset), device)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 16), (16, 24)),
        ((2, 3, 7), (7, 131)),
        ((16,), (16, 8)),
        ((4, 9), (9,)),
        ((2, 3, 8, 16), (2, 3, 16, 8)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((8, 8), (3, 8, 8)),
        ((6, 1), (1, 1)),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_matmul(device, left, right, constant, precision):
    a, b = f"float[{dims(left)}] a", f"float[{dims(right)}] b"
    model = parse(a if constant else f"{a}, {b}", "y = MatMul(a, b)", weights=b * constant)
    check(model, device, precision)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "epilogue", ["Relu(g)", "Gelu(g)", 'Gelu<approximate="tanh">(g)', "Add(g, h)", "Mul(g, h)"]
)
@pytest.mark.parametrize("attributes", ["alpha=0.5, beta=2.0", "transA=1, transB=1"])
def test_gemm_with_an_epilogue(device, attributes, epilogue, precision):
    body = f"h = MatMul(x, w) g = Gemm<{attributes}>(h, w, b) t = {epilogue} y = MatMul(t, w)"
    check(parse("float[32,32] x", body, weights="float[32,32] w, float[32] b"), device, precision)


def test_integer_matmul(device):
    check(parse("int32[2,3,4] a, int32[4,5] b", "y = MatMul(a, b)"), device)


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
)
@pytest.mark.parametrize(
    "mode",
    ['mode="nearest"', 'nearest_mode="floor"', 'mode="linear"', 'mode="cubic", exclude_outside=1'],
)
def test_resize(device, mode, coordinates):
    body = f'y = Resize<{mode}, coordinate_transformation_mode="{coordinates}">(x, , , sizes)'
    check(parse("float[2,8,7,16] x", body, sizes=[2, 8, 14, 5]), device)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_opset_10_shrinks_one_axis_and_grows_another(device, mode):
    body = f'y = Resize<mode="{mode}">(x, scales)'
    check(parse("float[1,2,5,6] x", body, opset=10, scales=[1.0, 1.0, 0.6, 1.7]), device)


def test_resize_keeps_channels_last_between_convolutions(device):
    body = "c = Conv(x, w) r = Resize(c, , scales) y = Conv(r, w)"
    model = parse("float[1,8,5,6] x", body, weights="float[8,8,1,1] w", scales=[1.0, 1.0, 2.0, 2.0])
    assert check(model, device, "fp16")[1:4] in (
        ["conv", "gather", "conv"],
        ["conv", "gather", "conv copy"],
    )
