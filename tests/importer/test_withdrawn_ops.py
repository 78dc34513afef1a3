"""The experimental ops of old published models."""

import numpy as np
import pytest

from onnx2cudnn import ModelError
from tests.support import check, parse, partitions

IMAGE = "float[2,3,6,7] x"


@pytest.mark.parametrize(
    "node",
    [
        "Affine<alpha=2.0, beta=-0.5>(x)",
        "Scale<scale=0.25>(x)",
        "ImageScaler<scale=0.5, bias=[-1.0, 0.0, 2.0]>(x)",
        "ScaledTanh<alpha=1.7, beta=0.6>(x)",
        "ParametricSoftplus<alpha=0.2, beta=50.0>(x)",
        "ThresholdedRelu<alpha=0.3>(x)",
        "Crop<border=[1, 2, 3, 0]>(x)",
        "Crop<border=[1, 2, 0, 0], scale=[3, 5]>(x)",
        "DynamicSlice(x, starts, ends)",
        "DynamicSlice(x, starts, ends, axes)",
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<across_channels=1>(x)",
        "MeanVarianceNormalization<normalize_variance=0>(x)",
    ],
)
def test_withdrawn_op(device, node):
    check(parse(IMAGE, f"y = {node}", opset=7, starts=[1, -2], ends=[99, -1], axes=[3, 2]), device)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("ImageScaler<bias=[1.0, 2.0]>(x)", "does not suit 3 channels"),
        ("Crop<border=[4, 0, 4, 0]>(x)", "removes more than"),
        ("Crop<border=[4, 0, 0, 0], scale=[2, 4]>(x)", "is outside"),
        ("ScaledTanh<alpha=1.0>(x)", "'beta' is missing"),
    ],
)
def test_attributes_that_do_not_fit(node, cause):
    with pytest.raises(ModelError, match=cause):
        partitions(parse(IMAGE, f"y = {node}", opset=7))


@pytest.mark.parametrize("opset", [7, 13])
def test_mean_variance_norm_far_from_zero(device, opset):
    x = np.float32([999, 1001, 1001, 999]).reshape(2, 1, 2)
    model = parse("float[2,1,2] x", "y = MeanVarianceNormalization(x)", opset=opset)
    check(model, device, expected=[x - 1000], x=x)
