import numpy as np
import pytest

from onnx2cudnn import ModelError
from tests.support import check, dims, parse, partitions, primitives

CONVOLUTIONS = {
    "plain": ((2, 8, 9, 9), (16, 8, 3, 3), "pads=[1,1,1,1]"),
    "image": ((2, 3, 17, 17), (16, 3, 7, 7), "pads=[3,3,3,3], strides=[2,2]"),
    "odd channels": ((1, 5, 8, 7), (11, 5, 3, 2), "group=1"),
    "one channel": ((1, 1, 6, 6), (1, 1, 1, 1), "group=1"),
    "uneven pads": ((1, 8, 8, 8), (8, 8, 3, 3), "pads=[0,2,1,0], strides=[2,1]"),
    "same upper": ((1, 8, 10, 9), (8, 8, 3, 4), 'auto_pad="SAME_UPPER", strides=[2,2]'),
    "same lower": ((1, 8, 10, 9), (8, 8, 2, 4), 'auto_pad="SAME_LOWER"'),
    "dilated": ((1, 8, 12, 12), (8, 8, 3, 3), "dilations=[2,3], pads=[2,2,2,2]"),
    "grouped": ((2, 32, 6, 6), (16, 8, 3, 3), "group=4"),
    "odd groups": ((1, 21, 6, 6), (33, 7, 3, 3), "group=3"),
    "depthwise": ((2, 24, 14, 14), (24, 1, 3, 3), "group=24, pads=[1,1,1,1]"),
    "depthwise strided": ((1, 6, 11, 13), (6, 1, 5, 5), "group=6, pads=[1,2,2,1], strides=[2,2]"),
    "depthwise dilated": ((1, 7, 11, 13), (7, 1, 3, 3), "group=7, dilations=[2,2]"),
    "depthwise 1-D": ((2, 16, 21), (16, 1, 4), "group=16, pads=[3,0]"),
    "depth multiplier": ((1, 8, 7, 7), (16, 1, 3, 3), "group=8"),
    "1-D": ((2, 8, 30), (16, 8, 3), "dilations=[2], pads=[4,0]"),
    "3-D": ((1, 8, 5, 6, 7), (8, 8, 3, 3, 3), "pads=[1,1,1,1,1,1], strides=[1,2,2]"),
    "4-D": ((1, 2, 3, 3, 3, 3), (2, 2, 2, 2, 2, 2), "group=1"),
}
TRANSPOSED = {
    "plain": ((2, 16, 5, 5), (16, 8, 2, 2), 8, "strides=[2,2]"),
    "output padding": (
        (1, 8, 5, 4),
        (8, 3, 3, 3),
        3,
        "strides=[2,2], pads=[1,1,1,1], output_padding=[1,0]",
    ),
    "past the end": ((1, 8, 4, 4), (8, 8, 2, 2), 8, "strides=[3,3], output_padding=[2,1]"),
    "dilated, cropped": ((1, 4, 9, 9), (4, 4, 3, 3), 4, "dilations=[2,2], pads=[5,3,4,5]"),
    "grouped 1-D": (
        (1, 8, 9),
        (8, 1, 3),
        8,
        "group=8, strides=[2], pads=[1,1], output_padding=[1]",
    ),
    "3-D": ((1, 8, 3, 4, 3), (8, 8, 2, 2, 2), 8, "strides=[2,2,2]"),
    "same": ((1, 8, 5, 5), (8, 8, 3, 3), 8, 'strides=[2,2], auto_pad="SAME_UPPER"'),
    "output shape": ((1, 8, 3, 3), (8, 8, 3, 3), 8, "strides=[3,2], output_shape=[10,8]"),
}
EPILOGUES = {
    "relu": "y = Relu(c)",
    "relu6": "y = Clip(c, zero, six)",
    "leaky": "y = LeakyRelu<alpha=0.1>(c)",
    "silu": "s = Sigmoid(c) y = Mul(c, s)",
    "hard swish": "y = HardSwish(c)",
    "gelu": "y = Gelu(c)",
    "mish": "y = Mish(c)",
    "elu": "y = Elu<alpha=0.7>(c)",
    "residual": "s = Add(x1, c) y = Relu(s)",
    "reversed": "r = Relu(c) y = Sub(six, r)",
}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_conv(device, case, precision):
    x, w, attributes = CONVOLUTIONS[case]
    body = f"c = Conv<{attributes}>(x, w, b) y = Relu(c)"
    check(
        parse(f"float[{dims(x)}] x", body, weights=f"float[{dims(w)}] w, float[{w[0]}] b"),
        device,
        precision,
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("case", TRANSPOSED)
def test_conv_transpose(device, case, precision):
    x, w, channels, attributes = TRANSPOSED[case]
    body = f"c = ConvTranspose<{attributes}>(x, w, b) y = Mul(c, s)"
    weights = f"float[{dims(w)}] w, float[{channels}] b, float[{channels}{',1' * (len(x) - 2)}] s"
    model = parse(f"float[{dims(x)}] x", body, weights=weights)
    check(model, device, precision)
    assert "mul" not in primitives(model)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_any_pointwise_epilogue_is_one_cudnn_plan(device, epilogue, precision):
    body = f"x1 = Conv(x, w0) c = Conv<pads=[1,1,1,1]>(x1, w1, b) {EPILOGUES[epilogue]} z = Conv(y, w0)"
    weights = "float[16,16,1,1] w0, float[16,16,3,3] w1, float[16] b"
    model = parse("float[2,16,9,9] x", body, "z", weights=weights, zero=0.0, six=6.0)
    check(model, device, precision, tolerance={"fp16": 5e-3}.get(precision))
    steps = partitions(model, device=device, precision=precision, prefer="cudnn", tune="off")
    assert [(step["kind"], step["backend"]) for step in steps[1:4]] == [("conv", "cudnn")] * 3
    assert [step["ops"] for step in steps[4:]] in ([], [["copy"]])


def test_filter_and_bias_may_be_inputs(device):
    check(parse("float[2,5,6,6] x, float[7,5,3,3] w, float[7] b", "y = Conv(x, w, b)"), device)


def test_fp32_is_exact_where_tf32_would_cancel(device):
    x = 1 + np.arange(2 * 16 * 8 * 8, dtype=np.float32).reshape(2, 16, 8, 8) % 7 * 2.0**-14
    w = np.tile(np.float32([1, -1]), (16, 8)).reshape(16, 16, 1, 1)
    model = parse(
        "float[2,16,8,8] x",
        "c = Conv(x, w) t = Tanh(c) y = MatMul(t, m)",
        w=w,
        weights="float[8,8] m",
    )
    check(model, device, x=x)


def test_float64(device):
    model = parse("double[1,3,5,5] x, double[2,3,1,1] w, double[2] b", "y = Conv(x, w, b)")
    x, w, b = (np.random.default_rng(0).random(shape) for shape in [(1, 3, 5, 5), (2, 3, 1, 1), 2])
    expected = np.einsum("nchw,kc->nkhw", x, w[..., 0, 0]) + b[:, None, None]
    check(model, device, expected=[expected], tolerance=1e-14, x=x, w=w, b=b)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "pool",
    [
        "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>",
        'MaxPool<kernel_shape=[2,3], auto_pad="SAME_LOWER">',
        "MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>",
        "MaxPool<kernel_shape=[2,2], dilations=[2,3]>",
        "AveragePool<kernel_shape=[2,2], strides=[2,2]>",
        "AveragePool<kernel_shape=[3,3], pads=[1,0,1,2]>",
        "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>",
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1, ceil_mode=1>",
        "AveragePool<kernel_shape=[2,2], dilations=[2,2]>",
        "AveragePool<kernel_shape=[10,9]>",
        "LpPool<kernel_shape=[2,2], p=3>",
        "GlobalAveragePool",
        "GlobalMaxPool",
        "LRN<size=3>",
    ],
)
def test_pooling(device, pool, precision):
    body = f"c = Conv(x, w, b) p = {pool}(c) y = Conv(p, w)"
    model = parse("float[2,16,10,9] x", body, weights="float[16,16,1,1] w", b=[-2.0] * 16)
    check(model, device, precision)


@pytest.mark.parametrize("shape", [(2, 3, 9), (1, 2, 5, 6), (1, 2, 4, 5, 6)])
def test_max_pool_indices(device, shape):
    rank = len(shape) - 2
    body = (
        f"y, i = MaxPool<kernel_shape={[3] * rank}, strides={[2] * rank}, pads={[1] * 2 * rank}>(x)"
    )
    check(parse(f"float[{dims(shape)}] x", body, "y i"), device)


@pytest.mark.parametrize("operand", ["1,24,7,9", "3,24,1,1", "3,1,7,9", "1,1,1,9"])
def test_epilogues_that_broadcast_in_unusual_ways(device, operand):
    body = "c = Conv(x, w, b) g = Gelu(c) s = Add(g, t) y = Conv(s, w)"
    model = parse(
        "float[3,24,7,9] x", body, weights=f"float[24,24,1,1] w, float[24] b, float[{operand}] t"
    )
    check(model, device, "fp16")
    assert "reliably fuses only" in partitions(model, precision="fp16", prefer="cudnn")[1]["reason"]


def test_a_transposed_convolution_shorter_than_its_stride_with_an_epilogue(device):
    body = "c = ConvTranspose<pads=[1,1], strides=[2]>(x, w) y = Elu(c)"
    check(parse("float[24,8,1] x", body, weights="float[8,8,3] w"), device, "fp16")


def test_a_depthwise_convolution_in_bfloat16_with_an_epilogue(device):
    body = "a = Conv(x, v) c = Conv<group=16>(a, w) t = Tanh(c) y = Conv(t, v)"
    model = parse("float[2,16,8,8] x", body, weights="float[16,1,3,3] w, float[16,16,1,1] v")
    check(model, device, "bf16")


@pytest.mark.parametrize(
    ("kind", "op"),
    [
        ("bool", "AveragePool<kernel_shape=[2,2]>"),
        ("int32", "AveragePool<kernel_shape=[2,2]>"),
        ("uint8", "LpPool<kernel_shape=[2,2]>"),
        ("bool", "GlobalAveragePool"),
        ("bool", "ReduceMean"),
    ],
)
def test_a_mean_that_onnx_does_not_define_is_refused(kind, op):
    with pytest.raises(ModelError, match=f"is not defined on {kind}"):
        partitions(parse(f"{kind}[1,2,4,4] x", f"y = {op}(x)"))
