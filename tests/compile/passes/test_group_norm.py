"""Group norm, in each spelling, is one step that reads and writes channels-last."""

import numpy as np
import pytest

from onnx2cudnn import Session
from tests import inspection
from tests.support import TOLERANCES, assert_close, check, dims, onnxruntime_session, parse

GROUPS, CHANNELS = 4, 24
AFFINE = "s = Mul(back, gain) n = Add(s, shift)"
AS_INSTANCES = "cut = Reshape(c, grouped) i = InstanceNormalization(cut, ones, zeros)"
SPELLINGS = {
    "the op": f"n = GroupNormalization<num_groups={GROUPS}>(c, g, b)",
    "PyTorch": f"{AS_INSTANCES} full = Shape(c) back = Reshape(i, full) {AFFINE}",
    "a gain for each group": "cut = Reshape(c, grouped) i = InstanceNormalization(cut, a, a) "
    f"full = Shape(c) back = Reshape(i, full) {AFFINE}",
    "moments": "cut = Reshape(c, grouped) m = ReduceMean(cut, last) d = Sub(cut, m) "
    "q = Mul(d, d) v = ReduceMean(q, last) e = Add(v, epsilon) r = Sqrt(e) i = Div(d, r) "
    f"full = Shape(c) back = Reshape(i, full) {AFFINE}",
}


def between_convolutions(spelling, shape, grouped=(0, GROUPS, -1)):
    ones = [1] * (len(shape) - 2)
    return parse(
        f"float[{dims(shape)}] x",
        f"c = Conv(x, w) {spelling} t = Sigmoid(n) h = Mul(n, t) y = Conv(h, w)",
        weights=f"float[{dims((CHANNELS, CHANNELS, *ones))}] w, float[{GROUPS}] a, "
        f"float[{CHANNELS}] g, float[{CHANNELS}] b, "
        f"float[{dims((CHANNELS, *ones))}] gain, float[{dims((CHANNELS, *ones))}] shift",
        grouped=grouped,
        ones=[1.0] * grouped[1],
        zeros=[0.0] * grouped[1],
        last=[-1],
        epsilon=1e-5,
    )


def assert_is_one_step(steps):
    first, norm, last = (step for step in steps if step != "copy")
    assert steps[steps.index(first) + 1] == norm
    assert norm.startswith("layernorm mul add") and norm.endswith("silu")
    assert last.startswith("conv") and steps[steps.index(norm) + 1] == last


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("spatial", [(11,), (6, 7), (3, 4, 5)], ids=str)
@pytest.mark.parametrize("name", SPELLINGS)
def test_it_takes_its_activation_and_needs_no_copy(device, name, spatial, precision):
    model = between_convolutions(SPELLINGS[name], (2, CHANNELS, *spatial))
    assert_is_one_step(check(model, device, precision))


@pytest.mark.parametrize("groups", [1, CHANNELS])
def test_one_group_or_one_for_each_channel(device, groups):
    model = between_convolutions(SPELLINGS["PyTorch"], (2, CHANNELS, 6, 7), (0, groups, -1))
    assert_is_one_step(check(model, device))


@pytest.mark.parametrize("grouped", [(0, 7, -1), (0, 48, -1), (1, 3, -1), (4, 3, -1)], ids=str)
def test_rows_that_cut_across_channels_or_images_are_right(device, grouped):
    check(between_convolutions(SPELLINGS["PyTorch"], (2, CHANNELS, 6, 7), grouped), device)


def test_it_stays_one_step_on_changing_shapes(placement):
    model = between_convolutions(SPELLINGS["PyTorch"], ("batch", CHANNELS, "height", "width"))
    oracle, random = onnxruntime_session(model), np.random.default_rng(0)
    with Session(model, precision="fp32", tune="off", **placement) as session:
        for batch, height, width in ((2, 6, 7), (1, 9, 5), (3, 1, 13), (2, 5, 8)):
            inputs = {"x": random.standard_normal((batch, CHANNELS, height, width), np.float32)}
            got = [*session.run(inputs).values()]
            assert_close(got, oracle.run(None, inputs), TOLERANCES["fp32"])
        programs = inspection.built_programs(session)
    assert programs and all(program.bucket for program in programs)
    for program in programs:
        names = [" ".join(node.op.name for node in step.partition.nodes) for step in program.steps]
        assert_is_one_step(names)
