import numpy as np
import pytest

from tests.support import check, dims, parse, partitions


@pytest.mark.parametrize("bias", [", b", ""])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((7, 768), -1), ((2, 3, 5), 1), ((33,), 0), ((2, 2, 3, 4, 8), 3), ((2, 40000), 1)],
)
def test_layer_norm_runs_on_cudnn_at_any_rank_and_axis(device, shape, axis, bias):
    row = dims(shape[axis:])
    body = f"y = LayerNormalization<axis={axis}>(x, s{bias})"
    model = parse(f"float[{dims(shape)}] x", body, weights=f"float[{row}] s, float[{row}] b")
    check(model, device)
    (step,) = partitions(model, device=device, prefer="cudnn", tune="off")
    assert (step["kind"], step["backend"]) == ("layernorm", "cudnn")


def test_statistics_of_a_constant_whose_scale_is_fed(device):
    body = "y, mean, factor = LayerNormalization<axis=2>(x, s, b)"
    model = parse("float[4,5] s, float[4,5] b", body, "y mean factor", weights="float[2,3,4,5] x")
    check(model, device)


@pytest.mark.parametrize("norm", ["LayerNormalization(sum, s, b)", "RMSNormalization(sum, s)"])
@pytest.mark.parametrize("outputs", ["y", "y sum"])
def test_residual_sum_joins_the_norm(device, norm, outputs):
    inputs, weights = "float16[4,9,64] x, float16[4,9,64] r", "float16[64] s, float16[64] b"
    model = parse(inputs, f"sum = Add(x, r) y = {norm}", outputs, weights=weights, opset=23)
    check(model, device, "fp16")
    (step,) = partitions(model, device=device, prefer="cudnn", tune="off")
    assert (step["ops"][0], step["backend"]) == ("add", "cudnn")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("norm", ["InstanceNormalization", "GroupNormalization<num_groups=4>"])
@pytest.mark.parametrize("source", ["Identity(x)", "Conv(x, w)"])
def test_instance_and_group_norm(device, source, norm, precision):
    body = f"c = {source} n = {norm}(c, s, b) y = Relu(n)"
    model = parse(
        "float[2,32,9,10] x", body, weights="float[32,32,1,1] w, float[32] s, float[32] b"
    )
    check(model, device, precision)


def test_fp16_norm_of_values_whose_squares_overflow(device):
    x = np.random.default_rng(0).normal(500, 3000, (4, 64)).astype(np.float16)
    wide = x.astype(np.float64)
    expected = ((wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)).astype(
        np.float16
    )
    spelled = "m = ReduceMean(x, a) d = Sub(x, m) q = Pow(d, two) v = ReduceMean(q, a) r = Sqrt(v) y = Div(d, r)"
    for body in ("y = LayerNormalization(x, s)", spelled):
        model = parse("float16[4,64] x", body, s=np.ones(64, np.float16), a=[1], two=np.float16(2))
        check(model, device, "fp16", expected=[expected], x=x)


def test_batch_norm_with_no_convolution_before_it(device):
    body = "y = BatchNormalization(x, s, b, m, v)"
    model = parse(
        "float[2,3,4] x", body, weights="float[3] s, float[3] b, float[3] m", v=[0.5, 1, 2]
    )
    assert check(model, device) == ["mul add"]


def test_the_statistics_of_empty_rows_are_nan(device):
    model = parse(
        "float[3,0] x, float[0] gain",
        "y, mean, scale = LayerNormalization(x, gain)",
        "y mean scale",
    )
    nan = np.full((3, 1), np.nan, np.float32)
    check(model, device, expected=[np.empty((3, 0), np.float32), nan, nan])
