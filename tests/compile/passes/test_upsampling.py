import numpy as np
import pytest

from tests.support import check, dims, parse, primitives


def upsampled(x, scales, window, attributes, mode="nearest", outputs="y"):
    return parse(
        f"float[{x}] x",
        f'r = Resize<mode="{mode}">(x, , scales) c = Conv<{attributes}>(r, w, b) y = Relu(c)',
        outputs,
        weights=f"float[24,16,{dims(window)}] w, float[24] b",
        scales=np.float32([1, 1, *scales]),
    )


FOLDED = {
    "doubled": upsampled("2,16,7,9", (2, 2), (3, 3), "pads=[1,1,1,1]"),
    "unequal": upsampled("2,16,5,6", (3, 2), (5, 4), "pads=[2,0,2,3]"),
    "one axis": upsampled("1,16,5,6", (1, 4), (3, 3), "pads=[1,1,1,1]"),
    "line": upsampled("2,16,33", (4,), (7,), "pads=[6,0]"),
    "volume": upsampled("1,16,3,4,5", (2, 2, 2), (3, 3, 3), "pads=[1,1,1,1,1,1]"),
}
LEFT = {
    "linear": upsampled("1,16,7,9", (2, 2), (3, 3), "pads=[1,1,1,1]", "linear"),
    "by a fraction": upsampled("1,16,6,6", (2.5, 2.5), (3, 3), "pads=[1,1,1,1]"),
    "shrunk": upsampled("1,16,7,9", (0.6, 0.6), (3, 3), "pads=[1,1,1,1]"),
    "strided": upsampled("1,16,7,9", (2, 2), (3, 3), "pads=[1,1,1,1], strides=[2,2]"),
    "no fewer taps": upsampled("1,16,7,9", (2, 2), (1, 1), "group=1"),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", FOLDED)
def test_a_convolution_of_repeated_pixels_reads_the_small_image(device, name, precision):
    assert primitives(FOLDED[name]) == ["conv_transpose", "add", "relu"]
    check(FOLDED[name], device, precision)


@pytest.mark.parametrize("name", LEFT)
def test_other_resizes_stay(device, name):
    assert "conv_transpose" not in primitives(LEFT[name])
    check(LEFT[name], device)


def test_the_large_image_is_still_written_for_another_reader(device):
    model = upsampled("2,16,7,9", (2, 2), (3, 3), "pads=[1,1,1,1]", outputs="y r")
    assert {"conv_transpose", "gather"} <= set(primitives(model))
    check(model, device)
