"""Sampling at computed positions, Fourier transforms and Einstein summation."""

import numpy as np
import pytest

from onnx2cudnn import InputError, ModelError, Session
from tests.support import check, dims, parse, random_inputs

RANDOM = np.random.default_rng(4)
REGIONS = np.float32([[0, 0, 9, 9], [2.3, 1.2, 17.5, 6], [-3, 4, 5, 30], [4, 4, 4, 4]])


@pytest.mark.parametrize(
    ("mode", "padding", "corners", "spatial"),
    [
        ("linear", "zeros", 0, "5,6"),
        ("linear", "reflection", 1, "3,4,5"),
        ("nearest", "border", 0, "5,6"),
        ("cubic", "reflection", 0, "5,6"),
        ("cubic", "border", 1, "5,1"),
    ],
)
def test_grid_sample(device, mode, padding, corners, spatial):
    body = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, g)'
    check(
        parse(f"float[2,3,{spatial}] x, float[2,{spatial},{spatial.count(',') + 1}] g", body),
        device,
    )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_linear_sampling_takes_two_kernels(device, padding):
    body = f'c = Conv(x, w) s = GridSample<padding_mode="{padding}">(c, g) y = Conv(s, w)'
    model = parse("float[2,16,9,7] x, float[2,5,11,2] g", body, weights="float[16,16,1,1] w")
    steps = [step for step in check(model, device, "fp16") if step not in ("copy", "conv")]
    assert len(steps) == 2 and steps[-1] == "sample"


def test_grid_sample_reads_nothing_for_wild_coordinates(device):
    grid = np.float32([1e30, 0, -1e30, 1e10, 3e9, 0]).reshape(1, 1, 3, 2)
    model = parse("float[1,2,4,4] x, float[1,1,3,2] g", "y = GridSample(x, g)")
    check(model, device, expected=[np.zeros((1, 2, 1, 3), np.float32)], g=grid)


def test_positions_survive_half_precision(device):
    """float16 cannot tell neighbouring pixels apart beyond 2048."""
    body = "c = Conv(x, w) y = GridSample(c, g)"
    model = parse("float[1,8,1,5000] x, float[1,1,64,2] g", body, weights="float[8,8,1,1] w")
    check(model, device, "fp16", tolerance=4e-3, g=RANDOM.random((1, 1, 64, 2), np.float32))


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [(16, "sampling_ratio=0"), (16, 'mode="max", spatial_scale=0.5'), (10, "sampling_ratio=2")],
)
def test_roi_align(device, opset, attributes):
    body = f"y = RoiAlign<output_height=2, output_width=3, {attributes}>(x, r, i)"
    model = parse("float[2,3,12,14] x, float[4,4] r, int64[4] i", body, opset=opset)
    check(model, device, r=REGIONS, i=np.array([0, 1, 1, 0]))


def test_roi_align_refuses_an_image_that_is_not_there(device):
    model = parse("float[2,3,12,14] x, float[4,4] r, int64[4] i", "y = RoiAlign(x, r, i)")
    with Session(model, device=device) as session, pytest.raises(InputError, match="out of range"):
        session.run(random_inputs(model, r=REGIONS, i=np.array([0, 1, 2, 0])))


def test_max_roi_pool(device):
    model = parse("float[2,3,12,14] x, float[4,5] r", "y = MaxRoiPool<pooled_shape=[2,3]>(x, r)")
    check(model, device, r=np.hstack([np.float32([[0], [1], [1], [0]]), REGIONS]))


def test_deformable_conv_in_groups(device):
    inputs = "float[2,4,6,7] x, float[2,24,4,6] offset, float[2,12,4,6] mask"
    body = """y = DeformConv<group=2, offset_group=2, strides=[2,1], pads=[1,0,2,1],
        dilations=[1,2]>(x, w, offset, bias, mask)"""
    check(parse(inputs, body, weights="float[6,2,3,2] w, float[6] bias", opset=22), device)


def test_unpooling_to_an_odd_size_and_folding_columns(device):
    body = """p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  s = Shape(x)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, s)
        z = Col2Im<pads=[1,0,1,0], strides=[2,1], dilations=[1,2]>(c, image, block)"""
    check(
        parse("float[2,3,5,7] x, float[2,12,9] c", body, "y z", image=[5, 5], block=[3, 2]), device
    )


@pytest.mark.parametrize(("length", "parts"), [(12, 1), (400, 2), (257, 1), (2 * 263, 2)])
@pytest.mark.parametrize("inverse", [0, 1])
def test_dft_of_short_composite_and_prime_lengths(device, length, parts, inverse):
    x = RANDOM.standard_normal((2, length - 1, 3, parts), np.float32)
    y = (np.fft.ifft if inverse else np.fft.fft)(x @ np.array([1, 1j][:parts]), length, axis=1)
    model = parse(
        f"float[{dims(x.shape)}] x", f"y = DFT<inverse={inverse}>(x, n, axis)", n=length, axis=1
    )
    check(
        model,
        device,
        "tf32",
        tolerance=1e-6,
        expected=[np.stack([y.real, y.imag], -1).astype("f")],
        x=x,
    )


def test_stft_with_a_window(device):
    check(parse("float[2,100,1] x", "y = STFT(x, step, w)", weights="float[16] w", step=5), device)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", ["2,3,4,8", "2,3,5,8"]),
        ("ij,jk,kl->li", ["2,3", "3,4", "4,5"]),
        ("...ij,...jk", ["2,1,3,4", "5,4,2"]),
        ("iji->j", ["3,2,3"]),
        ("Ba,c", ["2,3", "4"]),
        ("ij,ij->i", ["3,4", "3,1"]),
        ("ij,jk->ik", ["3,0", "0,2"]),
    ],
)
def test_einsum(device, equation, shapes):
    names = [f"x{i}" for i in range(len(shapes))]
    inputs = ", ".join(f"float[{shape}] {name}" for shape, name in zip(shapes, names, strict=True))
    model = parse(inputs, f'y = Einsum<equation="{equation}">({", ".join(names)})')
    check(model, device, expected=[np.einsum(equation, *random_inputs(model).values())])


@pytest.mark.parametrize("equation", ["ij->k", "ijk", "ii", "i1", "ij,jk", "ij->ii"])
def test_einsum_refuses_bad_equations(equation):
    model = parse("float[2,3] x", f'y = Einsum<equation="{equation}">(x)')
    with Session(model, device="cpu") as session, pytest.raises(ModelError, match="Einsum"):
        session.run(random_inputs(model))
