import numpy as np
import pytest

from onnx2cudnn import Session, UnsupportedError
from tests.cudnn import references
from tests.support import check, dims, parse, partitions, random_inputs

GRADIENT = 'ai.onnx.preview.training.Gradient<xs=["x"], y="y">'
ACTIVATIONS = {
    "relu": "Relu", "leaky_relu": "LeakyRelu", "sigmoid": "Sigmoid", "tanh": "Tanh", "elu": "Elu", "softplus": "Softplus",
    "swish": "Swish", "gelu": "Gelu", "gelu_tanh": 'Gelu<approximate="tanh">',
}  # fmt: skip


def backends(model, device, kind):
    steps = partitions(model, device=device, precision="fp32", prefer="cudnn", tune="off")
    return [step["backend"] for step in steps if step["kind"] == kind]


def as_float32(*arrays):
    return [array.astype(np.float32) for array in arrays]


def test_the_plainest_convolution_is_on_cudnn(device):
    x = np.pad(np.ones((1, 3, 2, 2), np.float32), [(0, 0), (0, 0), (1, 1), (1, 1)])
    model = parse(
        "float[1,3,4,4] x", "y = Conv(x, w)", w=np.tile(np.float32([1, 0, 1]), (1, 3, 3, 1))
    )
    check(model, device, expected=[np.full((1, 1, 2, 2), 6, np.float32)], tolerance=0, x=x)
    assert backends(model, device, "conv") == ["cudnn"]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_gradients(device, name):
    model = parse(
        "float[2,3,4,5] x", f"y = {ACTIVATIONS[name]}(x) dx = {GRADIENT}(x)", "dx", opset=24
    )
    slope = references.slope(references.ACTIVATIONS[name], random_inputs(model)["x"])
    check(model, device, expected=as_float32(slope), tolerance=1e-4)
    assert backends(model, device, "pointwise") == ["cudnn"]


def test_gradients_through_arithmetic_and_broadcasts_at_other_values(device):
    body = """p = Mul(a, b) t = Tanh(p) e = Exp(b) q = Div(t, e) y = Add(q, a) doubled = Add(a, a)
              da, db = ai.onnx.preview.training.Gradient<xs=["a", "b"], y="y">(doubled, b)"""
    model = parse("float[3,4] a, float[4] b", body, "da db")
    a, b = (x.astype(np.float64) for x in random_inputs(model).values())
    da = references.slope(lambda a: np.tanh(a * b) / np.exp(b) + a, 2 * a)
    db = references.slope(lambda b: (np.tanh(2 * a * b) / np.exp(b)).sum(0), b)
    check(model, device, expected=as_float32(da, db))


def test_no_gradient_through_other_ops():
    model = parse("float[4,4] x", f"[product] y = MatMul(x, x) dx = {GRADIENT}(x)", "dx")
    with pytest.raises(UnsupportedError, match=r"no gradient through matmul \(node 'product'\)"):
        Session(model, device="cpu").report()


@pytest.mark.parametrize("shape", [(4, 32, 16, 16), (5, 4), (2, 3, 7), (2, 4, 3, 2, 5)])
def test_batch_norm_in_training(device, shape):
    inputs = f"float[{dims(shape)}] x, " + ", ".join(f"float[{shape[1]}] {name}" for name in "sbmv")
    body = "y, mean, variance = BatchNormalization<training_mode=1, momentum=0.8>(x, s, b, m, v)"
    model = parse(inputs, body, "y mean variance")
    check(
        model,
        device,
        expected=as_float32(*references.batch_norm(*random_inputs(model).values(), momentum=0.8)),
    )
    assert backends(model, device, "batchnorm") == ["kernel" if shape[1] == 3 else "cudnn"]


def test_the_running_variance_does_not_depend_on_epsilon(device):
    body = "y, mean, variance = BatchNormalization<training_mode=1, epsilon=1e6>(x, s, s, s, s)"
    model = parse("float[2,3,4] x, float[3] s", body, "variance")
    x, s = random_inputs(model).values()
    check(model, device, expected=[0.9 * s + 0.1 * x.var((0, 2))])


@pytest.mark.parametrize("bias", ["", ", b"])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("outputs", ["y mean factor", "factor"])
def test_layer_norm_with_its_statistics(device, axis, bias, outputs):
    row = dims((3, 4, 10)[axis:])
    body = f"y, mean, factor = LayerNormalization<axis={axis}>(x, s{bias})"
    model = parse(f"float[3,4,10] x, float[{row}] s, float[{row}] b", body, outputs)
    x, s, b = random_inputs(model).values()
    y, mean, factor = references.normalise(x, tuple(range(axis, 3)))
    check(
        model,
        device,
        expected=as_float32(y * s + b * bool(bias), mean, factor)[-len(outputs.split()) :],
    )
    assert backends(model, device, "layernorm") == ["cudnn"]
