"""Each example of the builder, against a float64 computation."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from tests.cudnn import references
from tests.support import ROOT, relative_error

pytestmark = pytest.mark.gpu


def example(name):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "cudnn" / f"{name}.py")))


def test_convolution():
    assert example("convolution").result.tolist() == [[[[6, 6], [6, 6]]]]


def test_fused_convolution():
    e = example("fused_convolution")
    x, w, bias = e.inputs.values()
    assert relative_error(e.result, np.maximum(references.correlate(x, w, 1) + bias, 0)) < 1e-3


def test_int8_convolution():
    e = example("int8_convolution")
    x, w, scale, bias = e.inputs.values()
    steps = np.rint(references.correlate(x, w, 1) * scale + bias)
    np.testing.assert_array_equal(e.result, np.clip(steps, 0, 127))


def test_layer_norm():
    e = example("layer_norm")
    y, mean, factor = references.normalise(e.data, (3, 4))
    for got, expected in [(e.result, y * e.gain), (e.mean, mean), (e.inverse_deviation, factor)]:
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_batch_norm_training():
    e = example("batch_norm_training")
    results = e.result, e.running_mean, e.running_variance
    for got, expected in zip(results, references.batch_norm(e.data, *e.parameters), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_activation_gradient():
    e = example("activation_gradient")
    for name, function in references.ACTIVATIONS.items():
        expected = references.slope(function, e.data) * e.upstream
        assert relative_error(e.gradients[name], expected) < 1e-4, name


def test_lstm_last_step():
    e = example("lstm_last_step")
    np.testing.assert_allclose(e.result, references.lstm_last_step(e.x, e.w[0], e.r[0]), atol=1e-5)
