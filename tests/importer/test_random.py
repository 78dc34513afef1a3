import numpy as np
import pytest

from onnx2cudnn import Session
from tests import offline
from tests.support import parse


def draws(model, device, runs=4, **inputs):
    """The later runs are CUDA graphs."""
    with Session(model, device=device, tune="off") as session:
        results = [[*session.run(inputs).values()] for _ in range(runs)]
        if device == "cpu":
            offline.compile_kernels(session)
    return [np.stack(outputs) for outputs in zip(*results, strict=True)]


@pytest.mark.parametrize(
    ("op", "mean", "deviation"),
    [
        ("RandomNormal<shape=[200,200], mean=1.0, scale=2.0, seed=1.0>()", 1, 2),
        ("RandomNormalLike<dtype=11, seed=1.0>(x)", 0, 1),
        ("RandomUniform<shape=[200,200], low=2.0, high=4.0, dtype=10, seed=1.0>()", 3, 3**-0.5),
        ("Bernoulli<seed=1.0>(x)", 0.2, 0.4),
        ("Dropout<seed=1>(x, ratio, training)", 0.2, 0.2),
    ],
)
def test_distributions_and_independence(device, op, mean, deviation):
    model = parse("float[200,200] x", f"y = {op}", ratio=0.5, training=True)
    y = draws(model, device, x=np.full((200, 200), 0.2, np.float32))[0].astype(np.float64)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.02 * deviation)
    for axis in range(3):  # between runs, rows and columns
        assert abs(np.corrcoef(y.ravel(), np.roll(y, 1, axis).ravel())[0, 1]) < 0.02


def test_a_seed_repeats_across_sessions_and_equal_nodes_are_not_merged(device):
    body = """y = RandomUniform<shape=[9], seed=5.0>()
        z = RandomUniform<shape=[9]>() w = RandomUniform<shape=[9]>()"""
    (y, z, w), (y_again, z_again, _) = (draws(parse("", body, "y z w"), device) for _ in range(2))
    np.testing.assert_array_equal(y, y_again)
    assert not np.array_equal(z, w) and not np.array_equal(z, z_again)


def test_multinomial_follows_the_probabilities(device):
    model = parse("float[2,3] x", "y = Multinomial<sample_size=5000, seed=1.0>(x)")
    (y,) = draws(model, device, x=np.float32([[0, -np.inf, np.log(3)], [5, 5, -np.inf]]))
    shares = (y[..., None] == np.arange(3)).mean((0, 2))
    np.testing.assert_allclose(shares, [[0.25, 0, 0.75], [0.5, 0.5, 0]], rtol=0.05)


def test_a_function_that_selects_at_random_draws_once(device):
    function = """<domain: "local", opset_import: ["": 21]> Pick (p) => (mask, least) {
        mask = Bernoulli(p)  at = NonZero(mask)  kept = Gather(mask, at)
        least = ReduceMin<keepdims=0>(kept) }"""
    model = parse("float[500] p", "m, y = local.Pick(p)", functions=function)
    assert draws(model, device, p=np.full(500, 0.5, np.float32))[0].tolist() == [1] * 4
