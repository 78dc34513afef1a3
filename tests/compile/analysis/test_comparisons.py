"""In 16 bits, a tensor still equals its own maximum somewhere."""

import numpy as np
import pytest

from onnx2cudnn import Session
from tests.support import parse, random_inputs, with_open_shapes

SOURCES = {
    "product": "p = Identity(h)",
    "softmax": "p = Softmax(h)",
    "epilogue": "p = Sigmoid(h)",
    "shifted": "p = Add(h, far)",
    "norm": "p = LayerNormalization(h, gain)",
}
# Each gives `m`, and `y` with a 1 for each match.
MATCHES = {
    "argmax": "m = ArgMax<axis=-1, keepdims=0>(p) y = OneHot(m, six, bits)",
    "hardmax": "y = Hardmax(p) m = Neg(y)",
    "minimum": "m = ReduceMin(p, last) e = Equal(p, m) y = Cast<to=1>(e)",
    "pool": "m = MaxPool<kernel_shape=[3], pads=[1,1]>(p) e = Equal(p, m) y = Cast<to=1>(e)",
    "top": "m, i = TopK(p, one) e = GreaterOrEqual(p, m) y = Cast<to=1>(e)",
}
CONSTANTS = {"far": 100.0, "six": 6, "bits": [0.0, 1.0], "last": [-1], "one": [1]}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("match", MATCHES)
def test_every_row_has_a_match(placement, source, match):
    body = f"g = MatMul(x, v) r = Relu(g) h = MatMul(r, w) {SOURCES[source]} {MATCHES[match]}"
    weights = "float[8,32] v, float[32,6] w, float[6] gain"
    for outputs in ("y", "y p", "y m"):
        model = parse("float[4,8,8] x", body, outputs, weights=weights, **CONSTANTS)
        for variant in (model, with_open_shapes(model)):
            with Session(variant, precision="fp16", tune="off", **placement) as session:
                y = session.run(random_inputs(model))["y"]
            assert np.all(y.sum(-1) >= 1), outputs
