"""Kinds of fault that users have met in other runtimes, each with its neighbours."""

import itertools

import numpy as np
import pytest

from onnx2cudnn import Session
from tests.support import (
    assert_close,
    check,
    onnxruntime_session,
    parse,
    random_inputs,
    with_open_shapes,
)


def check_once(model, device, **given):
    """For sweeps, which would take long if every kernel were compiled every way."""
    inputs = random_inputs(model, **given)
    with Session(model, device=device, precision="fp32", tune="off") as session:
        assert_close(
            [*session.run(inputs).values()], onnxruntime_session(model).run(None, inputs), 1e-5
        )


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv<pads=[1,1,1,1]>(x, w) y = ConvTranspose<strides=[2,2]>(c, w)",
        "p = MaxPool<kernel_shape=[2,2]>(x) y = GlobalAveragePool(p)",
        "s = Softmax(x) y = ReduceSum(s, first)",
        "y = ReduceMax(x, first)",
        "y = CumSum(x, zero)",
        "y, i = TopK(x, two)",
        "y = NonZero(x)",
        "y = Pad(x, pads)",
        "f = Flatten(x) t = Transpose(f) y = MatMul(t, f)",
        'y = Resize<mode="linear">(x, "", scales)',
        "y = Concat<axis=0>(x, x, w)",
    ],
)
def test_an_empty_batch_then_data(device, body):
    model = with_open_shapes(
        parse(
            "float[1,4,3,3] x",
            body,
            weights="float[4,4,3,3] w",
            first=[0],
            zero=0,
            two=[2],
            pads=[1, 0, 0, 0, 1, 0, 0, 1],
            scales=[1.0, 1, 2, 2],
        )
    )
    full = np.random.default_rng(0).standard_normal((2, 4, 3, 3), np.float32)
    (expected,) = onnxruntime_session(model).run(None, {"x": full})
    with Session(model, device=device, precision="fp32", tune="off") as session:
        empty = session.run({"x": full[:0]})["y"]
        assert_close(session.run({"x": full})["y"], expected, 1e-5)
    assert (empty.dtype, empty.ndim) == (expected.dtype, expected.ndim)
    if empty.size:
        assert_close([empty], onnxruntime_session(model).run(None, {"x": full[:0]}), 1e-5)


@pytest.mark.parametrize("size", [(7, 8), (8, 7), (1, 2)])
@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_follows_the_size_and_never_wins_a_maximum(device, side, size):
    window = f'auto_pad="{side}", strides=[2,2], kernel_shape=[3,2]'
    body = f"y = Conv<{window}>(x, w) m = MaxPool<{window}>(x) a = AveragePool<{window}>(x)"
    model = parse(f"float[1,4,{size[0]},{size[1]}] x", body, "y m a", weights="float[4,4,3,2] w")
    check_once(model, device, x=-np.abs(random_inputs(model)["x"]))


@pytest.mark.parametrize("counted", [0, 1])
def test_average_pooling_does_not_count_an_overhang(device, counted):
    common = f"kernel_shape=[3,3], strides=[2,3], ceil_mode=1, count_include_pad={counted}"
    body = f"""y = AveragePool<{common}, pads=[1,1,1,1]>(x)  z = AveragePool<{common}>(x)
        d = AveragePool<{common}, dilations=[2,1], pads=[1,0,0,1]>(x)"""
    check_once(parse("float[1,2,8,10] x", body, "y z d"), device)


@pytest.mark.parametrize(
    "coordinates",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resize_by_scales_that_leave_a_fraction(device, coordinates):
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    modes = ['mode="linear"', 'mode="cubic"', *(f'nearest_mode="{name}"' for name in roundings)]
    common = f'coordinate_transformation_mode="{coordinates}"'
    body = " ".join(f'y{i} = Resize<{mode}, {common}>(x, "", s)' for i, mode in enumerate(modes))
    outputs = " ".join(f"y{i}" for i in range(len(modes)))
    check_once(parse("float[1,2,7,10] x", body, outputs, s=[1, 1, 0.625, 1.75]), device)


def test_backward_slices_with_any_ends(device):
    ends = itertools.product([-1, 3, 99, -99], [0, -2, -(1 << 63)], [-1, -3])
    constants, lines = {}, []
    for i, (start, end, step) in enumerate(ends):
        constants |= {f"a{i}": [start], f"b{i}": [end], f"c{i}": [step]}
        lines.append(f"y{i} = Slice(x, a{i}, b{i}, last, c{i})")
    body = f"{' '.join(lines)} y = Concat<axis=1>({', '.join(f'y{i}' for i in range(len(lines)))})"
    check_once(parse("float[2,7] x", body, last=[-1], **constants), device)


def test_outputs_that_need_no_computing(device):
    body = "same = Identity(x) s = Shape(x) folded = Add(w, w)"
    check(parse("float[2,3] x", body, "x same s folded w", weights="float[4] w"), device)


def test_every_step_of_a_fused_chain_is_an_output(device):
    body = "c = Conv(x, w) a = Add(c, b) s = Sigmoid(a) y = Mul(a, s)"
    check(
        parse("float[1,8,5,5] x", body, "c a s y", weights="float[8,8,3,3] w, float[8,1,1] b"),
        device,
    )


def test_log_softmax_keeps_small_results_and_counts_ties(device):
    x = np.float32([[0, -20, -30], [1, 1, -np.inf]])
    expected = x - np.logaddexp.reduce(x.astype(np.float64), axis=1, keepdims=True)
    with Session(parse("float[2,3] x", "y = LogSoftmax(x)"), device=device) as session:
        np.testing.assert_allclose(session.run({"x": x})["y"], expected, rtol=1e-5)
