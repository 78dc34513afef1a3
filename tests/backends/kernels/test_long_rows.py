"""Rows that are split among blocks."""

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._backends.effort import EFFORTS
from onnx2cudnn._backends.kernels.rows import split as split_rows
from onnx2cudnn._backends.kernels.rows.split import SplitRows
from tests import inspection, offline
from tests.backends.kernels.test_tensor_cores import check_each
from tests.support import TOLERANCES, assert_close, dims, onnxruntime_session, parse, partitions

KINDS = "layernorm", "rmsnorm", "softmax", "reduce"
LONG = 300_007  # prime, so that no vector and no part divides it


def channels_last(shape, body):
    """`body` goes from `c` to `n`, which both have their channels last in memory."""
    rank = len(shape)
    inwards, outwards = [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]
    return parse(
        f"float[{dims(shape[axis] for axis in outwards)}] x",
        f"c = Transpose<perm={inwards}>(x) {body} y = Transpose<perm={outwards}>(n)",
        weights=f"float[{shape[1]}] g, float[{shape[1]}] b",
    )


def group_norm(shape, groups):
    body = f"m = GroupNormalization<num_groups={groups}>(c, g, b) n = Relu(m)"
    return channels_last(shape, body)


CASES = {
    "instance norm": channels_last((2, 24, 11, 13, 9), "n = InstanceNormalization(c, g, b)"),
    "instance norm, odd": channels_last((3, 7, 1031), "n = InstanceNormalization(c, g, b)"),
    "groups of 4": group_norm((2, 128, 31, 33), 32),
    "groups of 10": group_norm((1, 80, 40, 41), 8),
    "groups of 3": group_norm((2, 9, 1500), 3),
    "wide groups": group_norm((1, 144, 20, 21), 2),
    "one group": group_norm((2, 16, 50, 51), 1),
    "global pool": channels_last((3, 40, 37, 41), "p = GlobalAveragePool(c) n = Sigmoid(p)"),
    "residual, stored too": parse(
        "float[3,20004] x, float[3,20004] r",
        "s = Add(x, r) y = LayerNormalization(s, g)",
        "s y",
        weights="float[20004] g",
    ),
    "rms": parse(
        "float[2,30000] x", "y = RMSNormalization(x, g)", weights="float[30000] g", opset=23
    ),
    "softmax": parse("float[3,20011] x", "y = Softmax(x)"),
    "softmax of columns": parse("float[1100,20] x", "y = Softmax<axis=0>(x)"),
    "sum of all": parse("float[700,300] x", "a = Abs(x) y = ReduceSum(a)"),
    "maximum of columns": parse("float[2,9001,6] x", "y = ReduceMax(x, one)", one=[1]),
    "minimum around rows": parse("float[2100,5,3] x", "y = ReduceMin(x, ends)", ends=[0, 2]),
    "doubles": parse("double[1100,12] x", "y = ReduceMean(x, zero)", zero=[0]),
}


def split(tuned):
    forms = [SplitRows(tuned, specialised) for specialised in (True, False)]
    assert all(form.parts > 1 for form in forms)
    return [form.generate() for form in forms]


@pytest.mark.parametrize("name", CASES)
def test_split_rows_are_right(device, name):
    check_each(CASES[name], device, split, "fp32", KINDS)


@pytest.mark.parametrize("pixels", [(64, 64), (75, 71)], ids=["whole parts", "a short last part"])
def test_a_norm_takes_several_rounds_once_the_gpu_is_full(device, pixels, monkeypatch):
    def in_rounds(tuned):
        plenty = SplitRows(tuned, True).parts
        monkeypatch.setattr(split_rows, "_ENOUGH_BLOCKS", 1)
        assert SplitRows(tuned, True).parts <= plenty / 3
        return split(tuned)

    check_each(group_norm((2, 128, *pixels), 32), device, in_rounds, "fp32", KINDS)


def test_a_part_that_is_wholly_masked_adds_nothing(device):
    x = np.random.default_rng(0).standard_normal((2, LONG), np.float32)
    x[0, :250_000] = x[1, 3:] = -np.inf
    expected = np.exp(x.astype(np.float64))
    expected = (expected / expected.sum(1, keepdims=True)).astype(np.float32)
    model, answer = parse(f"float[2,{LONG}] x", "y = Softmax(x)"), ({"x": x}, [expected], 1e-5)
    check_each(model, device, split, "fp32", KINDS, answer)


def test_a_large_mean_does_not_cancel_the_variance(device):
    x = np.random.default_rng(0).standard_normal((1, 2, LONG), np.float32) + 1000
    x[0, 1] += np.linspace(0, 10, LONG, dtype=np.float32)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(2, keepdims=True)) / np.sqrt(wide.var(2, keepdims=True) + 1e-5)
    body = "y = InstanceNormalization(x, g, b)"
    model = parse(f"float[1,2,{LONG}] x", body, g=[1.0, 1.0], b=[0.0, 0.0])
    # A mean of 1,000 is itself known only to 6e-5. A difference of moments would be 3e-2 off.
    check_each(model, device, split, "fp32", KINDS, ({"x": x}, [expected.astype(np.float32)], 3e-4))


def test_split_rows_take_changing_shapes(placement):
    model = group_norm(("batch", 32, "height", "width"), 8)
    oracle, random = onnxruntime_session(model), np.random.default_rng(0)
    with Session(model, precision="fp32", tune="off", **placement) as session:
        for shape in ((1, 300, 280), (1, 384, 290), (1, 257, 259), (2, 301, 263), (1, 3, 5)):
            inputs = {"x": random.standard_normal((*shape, 32), np.float32)}
            got = [*session.run(inputs).values()]
            assert_close(got, oracle.run(None, inputs), TOLERANCES["fp32"])
        if placement["device"] == "cpu":
            assert any(
                "true_blocks" in x and "Summary" in x for x in offline.kernel_sources(session)
            )
            offline.compile_kernels(session)


@pytest.mark.parametrize(
    ("model", "untimed", "timed"),
    [
        (channels_last((1, 32, 96, 96, 96), "n = InstanceNormalization(c, g, b)"), True, True),
        (group_norm((1, 128, 512, 512), 32), True, True),
        (group_norm((16, 320, 64, 64), 32), False, True),
        (parse("float[8,100000] x", "y = Softmax(x)"), True, True),
        (parse("float[4096,100000] x", "y = Softmax(x)"), False, False),
        (parse("float[4096,768] x", "y = Softmax(x)"), False, False),
        (parse("float[1,50000] x", "y = Softmax(x)"), False, False),
    ],
    ids=["volume", "image", "batch", "few rows", "many rows", "short rows", "small"],
)
def test_rows_are_split_only_where_that_may_pay(model, untimed, timed):
    with Session(model, device="cpu") as session:
        session.report()
        (step,) = inspection.steps(session)
    (likeliest,) = offline.variants(step.partition, EFFORTS["off"])
    reference, *rivals = offline.variants(step.partition, EFFORTS["quick"])
    assert bool(likeliest.earlier) == untimed
    assert not reference.earlier
    assert any(rival.earlier for rival in rivals) == timed


def test_a_pool_leaves_channels_last_before_it():
    body = "a = Conv(x, w) b = Conv(x, v) c = Concat<axis=1>(a, b) y = GlobalAveragePool(c)"
    model = parse("float[2,16,5,5] x", body, weights="float[16,16,1,1] w, float[16,16,1,1] v")
    assert "concat" not in [step["kind"] for step in partitions(model)]
