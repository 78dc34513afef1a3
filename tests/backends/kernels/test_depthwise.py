"""The depthwise kernel that sweeps down an image, which tuning picks only for large ones."""

import pytest

from onnx2cudnn._backends.kernels.conv.depthwise import generator as depthwise
from tests.backends.kernels.test_tensor_cores import check_each, conv
from tests.support import check, parse

CASES = {
    "7x7": conv("2,40,28,14", "40,1,7,7", "group=40, pads=[3,3,3,3]"),
    "9x9 residual": conv("3,7,23,21", "7,1,9,9", "group=7, pads=[4,4,4,4]", "y = Add(c, x)"),
    "strided": conv("2,24,45,37", "24,1,5,5", "group=24, pads=[1,2,2,1], strides=[2,2]"),
    "uneven": conv("1,9,70,30", "9,1,4,7", "group=9, strides=[3,1]"),
    "skips lines": conv("1,8,50,40", "8,1,2,13", "group=8, pads=[1,0,0,0], strides=[3,1]"),
    "mostly padding": conv("2,8,3,5", "8,1,5,6", "group=8, pads=[17,9,21,2], strides=[2,1]"),
    "one column": conv("1,16,40,9", "16,1,25,1", "group=16, pads=[12,0,12,0]"),
    "scaled": parse(
        "float[2,16,15,14] x",
        "c = Conv<group=16, pads=[2,2,2,2]>(x, w) t = Tanh(c) p = Mul(t, channels) "
        "q = Add(p, samples) r = Mul(q, rows) y = Add(r, columns)",
        weights="float[16,1,5,5] w, float[16,1,1] channels, float[2,1,1,1] samples, "
        "float[15,1] rows, float[14] columns",
    ),
}


def sweeps(tuned):
    """Many multiprocessors cut an image into strips, and one takes it whole."""
    tiles = [t for count in (132, 1) for t in depthwise.tiles(tuned.anchor, True, count) if t.swept]
    assert tiles
    return [depthwise.generate(tuned, True, tile) for tile in dict.fromkeys(tiles)]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", CASES)
def test_every_sweep_is_right(device, name, precision):
    check_each(CASES[name], device, sweeps, precision)


def test_a_large_image_runs_untuned(device):
    body = "y = Conv<group=96, pads=[3,3,3,3]>(x, w, b)"
    model = parse("float[5,96,56,56] x", body, weights="float[96,1,7,7] w, float[96] b")
    check(model, device)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("channels", [3, 24])
def test_over_three_axes(device, channels, precision):
    attributes = f"group={channels}, pads=[1,0,2,1,1,0], strides=[1,2,1], dilations=[1,1,2]"
    model = parse(
        f"float[2,{channels},5,8,9] x",
        f"c = Conv<{attributes}>(x, w, b) y = Relu(c)",
        weights=f"float[{channels},1,3,2,3] w, float[{channels}] b",
    )
    assert check(model, device, precision)[-1].startswith("conv add relu")
