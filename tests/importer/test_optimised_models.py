"""What ONNX Runtime's optimisers write. Ops that it runs only on a GPU are held to what they fuse."""

import numpy as np
import onnx
import onnxruntime
import pytest

from onnx2cudnn import ModelError, Session, UnsupportedError
from tests.support import check, onnxruntime_session, parse, partitions, random_inputs

FILTER = "float[4,4,3,3] w, float[4] b"


def optimised(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(folder / "saved.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(folder / "saved.onnx")


def check_fusion(device, inputs, fused, spelled_out, outputs="y", fed=None, **constants):
    plain = parse(inputs, spelled_out, outputs, **constants)
    expected = onnxruntime_session(plain).run(None, random_inputs(plain, **fed or {}))
    return check(parse(inputs, fused, outputs, **constants), device, expected=expected, **fed or {})


@pytest.mark.parametrize(
    "activation",
    [
        "Relu(c)",
        "Tanh(c)",
        "Sigmoid(c)",
        "LeakyRelu<alpha=0.1>(c)",
        "HardSigmoid<alpha=0.3, beta=0.4>(c)",
        "Clip(c, low, high)",
    ],
)
def test_conv_with_an_activation(device, activation, tmp_path):
    body = f"c = Conv<pads=[1,0,1,1], strides=[1,2]>(x, w, b)  y = {activation}"
    model = parse("float[2,4,5,6] x", body, weights=FILTER, low=-0.3, high=0.6, opset=17)
    saved = optimised(model, tmp_path)
    assert [node.op_type for node in saved.graph.node] == ["FusedConv"]
    check(saved, device)


@pytest.mark.parametrize("bias", ["b", '""'])
def test_conv_adds_its_residual_before_the_activation(device, bias):
    body = f'y = com.microsoft.FusedConv<activation="Relu", pads=[1,1,1,1]>(x, w, {bias}, z)'
    check(parse("float[2,4,5,6] x, float[2,4,5,6] z", body, weights=FILTER), device)


@pytest.mark.parametrize(
    "activation",
    [
        "Relu",
        "Softplus",
        "Softsign",
        "LeakyRelu<alpha=0.2>",
        "Elu<alpha=0.5>",
        "Selu<gamma=2.0>",
        "HardSigmoid<beta=0.1>",
        "ThresholdedRelu<alpha=0.5>",
        "ScaledTanh<alpha=2.0, beta=0.5>",
        "ParametricSoftplus<alpha=2.0, beta=0.5>",
    ],
)
def test_gemm_with_an_activation(device, activation, tmp_path):
    body = f"g = Gemm<transB=1, alpha=0.7, beta=2.0>(x, w, b)  y = {activation}(g)"
    saved = optimised(
        parse("float[3,8] x", body, weights="float[4,8] w, float[4] b", opset=9), tmp_path
    )
    assert [node.op_type for node in saved.graph.node] == ["FusedGemm"]
    check(saved, device)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ('FusedConv<activation="Clip", activation_params=[0.0]>', "takes 2 activation_params"),
        ('FusedGemm<activation="Relu", activation_alpha=0.1>', "takes no activation_alpha"),
    ],
)
def test_parameters_that_do_not_suit_the_activation(node, cause):
    with pytest.raises(ModelError, match=cause):
        partitions(parse("float[2,2] x", f"y = com.microsoft.{node}(x, x)"))


def test_a_file_for_one_machine_says_how_to_save_a_portable_one():
    body = "r = com.microsoft.nchwc.ReorderInput(x)  y = com.microsoft.nchwc.ReorderOutput(r)"
    with pytest.raises(UnsupportedError, match=r"ORT_ENABLE_EXTENDED: node 'Reorder.*, node"):
        Session(parse("float[1,8,2,2] x", body), device="cpu")


def test_channels_last_conv(device):
    attributes = "<group=2, pads=[1,0,0,1], strides=[2,1], kernel_shape=[3,2]>"
    plain = f"""i = Transpose<perm=[0,3,1,2]>(x)  f = Transpose<perm=[0,3,1,2]>(w)
        c = Conv{attributes}(i, f, b)  y = Transpose<perm=[0,2,3,1]>(c)"""
    fused = f"y = com.microsoft.NhwcConv{attributes}(x, w, b)"
    check_fusion(device, "float[2,5,6,8] x", fused, plain, weights="float[6,3,2,4] w, float[6] b")


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(("skip", "silu"), [(None, 0), ("whole", 1), ("channels", 0)])
def test_group_norm(device, channels_last, skip, silu):
    random = np.random.default_rng(0)
    x, whole = random.standard_normal((2, 2, 3, 4, 6), "f")
    (scale, shift, bias), channels = random.standard_normal((3, 6), "f"), whole[:, 0, 0].copy()
    total = {None: x, "whole": x + whole + bias, "channels": x + channels[:, None, None] + bias}[
        skip
    ]
    groups = total.reshape(2, 12, 2, 3)
    y = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(
        groups.var((1, 3), keepdims=True) + 0.1
    )
    y = y.reshape(x.shape) * scale + shift
    y = y / (1 + np.exp(-y)) if silu else y
    if not channels_last:
        x, whole, y, total = (np.moveaxis(a, 3, 1).copy() for a in (x, whole, y, total))
    attributes = f"<groups=2, epsilon=0.1, activation={silu}, channels_last={channels_last}>"
    body = f"y, z = com.microsoft.SkipGroupNorm{attributes}(x, g, s, {skip}, b)"
    if not skip:
        body = f"y = com.microsoft.GroupNorm{attributes}(x, g, s)  z = Identity(x)"
    constants = {"g": scale, "s": shift, "b": bias, "whole": whole, "channels": channels}
    model = parse(f"float{list(x.shape)} x", body, "y z", **constants)
    check(model, device, expected=[y, total], x=x)


HALVES = "l, r = Split<axis=-1, num_outputs=2>"


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        ("BiasAdd(x, b, x)", "y = Sum(x, b, x)"),
        ("BiasSplitGelu(x, b)", f"a = Add(x, b)  {HALVES}(a)  g = Gelu(r)  y = Mul(l, g)"),
        ("GemmFastGelu(x, w, b)", 'm = MatMul(x, w) a = Add(m, b) y = Gelu<approximate="tanh">(a)'),
        ("BiasSoftmax<axis=3, is_inner_broadcast=1>(x, i)", "a = Add(x, i)  y = Softmax(a)"),
        ("BiasSoftmax<axis=-1, is_inner_broadcast=0>(x, o)", "a = Add(x, o)  y = Softmax(a)"),
        ("SwiGLU<round_activation=1>(x, x)", "s = Sigmoid(x)  g = Mul(x, s)  y = Mul(g, x)"),
        (
            "SwiGLU<limit=1.0, activation_alpha=1.702, activation_beta=1.0>(x)",
            f"""{HALVES}(x)  m = Min(l, one)  g = com.microsoft.QuickGelu(m)
                n = Neg(one)  c = Clip(r, n, one)  u = Add(c, one)  y = Mul(g, u)""",
        ),
        ("TransposeMatMul<transB=1>(x, w)", "t = Transpose(w)  y = MatMul(x, t)"),
        ("Trilu<upper=0>(x)", "y = Trilu<upper=0>(x)"),
    ],
)
def test_fused_layers(device, fused, plain):
    weights = "float[8] b, float[8,8] w, float[2,1,1,8] i, float[2,3,8] o"
    fused = f"y = com.microsoft.{fused}"
    check_fusion(device, "float[2,2,3,8] x", fused, plain, weights=weights, one=1.0)


@pytest.mark.parametrize(
    ("both_ways", "buckets"), [(1, [0, 5, 6, 6, 6, 6, 7, 7, 7]), (0, [0, 1, 2, 3, 4, 4, 5, 5, 6])]
)
def test_relative_position_bias(device, both_ways, buckets):
    """`buckets` are those of the first query. The last one's are those of the other direction."""
    body = f"""p = com.microsoft.RelativePositionBias<max_distance=15, is_bidirectional={both_ways}>(t, n, n)
        y = Gather<axis=2>(p, first)  z = Gather<axis=3>(p, first)"""
    table = np.arange(16, dtype="f").reshape(8, 2)
    ahead = np.float32([[buckets, np.add(buckets, 8)]])
    behind = np.where(ahead % 8 > 0, ahead - 4, ahead) if both_ways else ahead
    model = parse("float[8,2] t", body, "y z", n=9, first=0)
    check(model, device, expected=[ahead, behind], t=table)


@pytest.mark.parametrize(
    ("packed", "padded"),
    [
        ("PackedAttention<num_heads=2>(t, w, b, o, e)", "Attention<num_heads=2>(x, w, b, n)"),
        (
            "PackedMultiHeadAttention<num_heads=2>(t, t, t, b, o, e)",
            "MultiHeadAttention<num_heads=2>(x, x, x, b, n)",
        ),
    ],
)
def test_packing_mode(device, packed, padded):
    fused = f"""t, o, e, most = com.microsoft.RemovePadding(x, n)  a = com.microsoft.{packed}
        y = com.microsoft.RestorePadding(a, o)"""
    lengths = np.int32([2, 4, 1])
    check_fusion(
        device,
        "float[3,4,16] x, int32[3] n",
        fused,
        f"a = com.microsoft.{padded}  y = Mul(a, kept)",
        fed={"n": lengths},
        weights="float[16,48] w, float[48] b",
        kept=np.float32(np.arange(4) < lengths[:, None])[..., None],
    )
