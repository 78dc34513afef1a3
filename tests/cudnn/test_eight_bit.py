"""The builder on int8 and float8. With no GPU, cuDNN is only asked for engines."""

import ml_dtypes
import numpy as np
import pytest

from onnx2cudnn import InputError, cudnn
from onnx2cudnn.cudnn._engines import engines
from tests import offline
from tests.cudnn import references

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def product(graph, kind, x_type, w_type):
    """Gives the result, a function that declares a vector for it, the inputs, and their sums.

    The inputs are whole numbers, which every type holds and sums exactly.
    """
    if kind == "conv":
        layout, vector = "channels_last", (1, 64, 1, 1)
        x = graph.tensor((2, 32, 9, 11), x_type, layout=layout)
        w = graph.tensor((64, 32, 3, 3), w_type, layout=layout)
        y = graph.conv(x, w, padding=1)
    else:
        layout, vector = "row_major", (1, 1, 64)
        x = graph.tensor((1, 70, 288), x_type)
        w = graph.tensor((1, 288, 64), w_type, layout=(288 * 64, 1, 288))
        y = graph.matmul(x, w)
    random = np.random.default_rng(0)
    a, b = (random.integers(-4, 5, t.shape).astype("f") for t in (x, w))
    sums = references.correlate(a, b, 1) if kind == "conv" else a @ b
    return y, lambda: graph.tensor(vector, np.float32, layout=layout), {x: a, w: b}, sums


def stored(numbers, dtype):
    if np.issubdtype(dtype, np.integer):
        return np.clip(np.rint(numbers), np.iinfo(dtype).min, np.iinfo(dtype).max)
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(numbers, -largest, largest).astype("f").astype(dtype)


def ask(graph):
    if why := offline.why_cudnn_cannot_be_asked():
        pytest.skip(why)
    return list(engines(graph, offline.h100(), exact=True))


def check(graph, device, inputs, expected, dtype):
    if device == "cpu":
        assert ask(graph)
        return
    with graph.build() as plan:
        (got,) = plan.run(inputs)
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.astype("f"), stored(expected, dtype).astype("f"))


def test_a_convolution_that_stores_int32_is_refused(device):
    graph = cudnn.Graph()
    graph.output(product(graph, "conv", np.int8, np.int8)[0], np.int32)
    with pytest.raises(cudnn.Refusal, match="store them as float32"):
        graph.build() if device == "cuda" else ask(graph)


@pytest.mark.parametrize(
    ("kind", "dtype", "sum_type"),
    [("matmul", np.int8, np.int32), ("matmul", E4M3, np.float32), ("conv", E4M3, np.float32)],
)
def test_bare_sums(device, kind, dtype, sum_type):
    graph = cudnn.Graph()
    y, _, inputs, sums = product(graph, kind, dtype, dtype)
    assert y.dtype == sum_type
    graph.output(y, sum_type)
    check(graph, device, inputs, sums, sum_type)


@pytest.mark.parametrize(
    ("x_type", "w_type", "y_type", "relu"),
    [
        (np.int8, np.int8, np.int8, False),
        (np.int8, np.int8, np.int8, True),
        (np.int8, np.int8, np.uint8, False),
        (np.int8, np.int8, np.float32, True),
        (E4M3, E4M3, E4M3, False),
        (E4M3, E4M3, E4M3, True),
        (E4M3, E4M3, np.float32, True),
        (E5M2, E4M3, E5M2, False),
    ],
)
@pytest.mark.parametrize("kind", ["conv", "matmul"])
def test_storing_rounds_ties_to_even_and_saturates(device, kind, x_type, w_type, y_type, relu):
    """Scales from 1/4 to 512, all powers of two, give exact ties and overflow every 8-bit type."""
    graph = cudnn.Graph()
    y, vector, inputs, sums = product(graph, kind, x_type, w_type)
    scale, bias = vector(), vector()
    inputs[scale] = 2.0 ** (np.arange(64) % 12 - 2).reshape(scale.shape)
    inputs[bias] = np.arange(-32.0, 32).reshape(bias.shape)
    y, expected = y * scale + bias, sums * inputs[scale] + inputs[bias]
    graph.output(graph.activation("relu", y) if relu else y, y_type)
    check(graph, device, inputs, np.maximum(expected, 0) if relu else expected, y_type)


@pytest.mark.parametrize("kind", ["conv", "matmul"])
def test_a_product_of_uint8_is_refused_with_advice(device, kind):
    graph = cudnn.Graph()
    graph.output(product(graph, kind, np.uint8, np.int8)[0] * 0.5)
    with pytest.raises(cudnn.Refusal, match="products take no uint8"):
        graph.build() if device == "cuda" else ask(graph)


@pytest.mark.parametrize("dtype", [np.int64, np.bool_, ml_dtypes.float8_e4m3fnuz])
def test_other_types_are_refused(dtype):
    with pytest.raises(InputError, match="a tensor must hold"):
        cudnn.Graph().tensor((4,), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("number", [128, 0.5])
def test_an_integer_input_is_never_wrapped_or_truncated(number):
    graph = cudnn.Graph()
    y, _, inputs, _ = product(graph, "matmul", np.int8, np.int8)
    graph.output(y, np.int32)
    with graph.build() as plan, pytest.raises(InputError, match="cannot hold"):
        plan.run({x: np.full(x.shape, number) for x in inputs})
