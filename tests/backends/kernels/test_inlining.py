"""What attention and norms compute in their own kernels, and what small siblings share."""

import random

import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from onnx2cudnn._backends.effort import EFFORTS
from tests import inspection, offline
from tests.backends.kernels.test_tensor_cores import check_each
from tests.fuzzing import layers
from tests.support import (
    TOLERANCES,
    assert_close,
    check,
    onnxruntime_session,
    parse,
    partitions,
    with_open_shapes,
)

BIASES = layers.separable_bias, layers.gathered_bias, layers.shifted_bias


def case_of(layer, *sizes):
    return layers.case_of(layer, random.Random(0), sizes)


def check_every_variant(case, device):
    answer = case.inputs, onnxruntime_session(case.model).run(None, case.inputs), TOLERANCES["fp16"]
    check_each(case.model, device, lambda x: offline.variants(x, EFFORTS["quick"]), answer=answer)


@pytest.mark.parametrize("length", [49, 300])
@pytest.mark.parametrize("layer", BIASES)
def test_a_bias_is_computed_where_it_is_added(device, layer, length):
    case = case_of(layer, (2, length))
    (step,) = (x for x in partitions(case.model, precision="fp16") if {*x["ops"]} != {"copy"})
    assert step["kind"] == "attention"
    check_every_variant(case, device)


def test_a_head_is_normalised_and_rotated_in_one_kernel(device):
    case = layers.case_of(layers.normalised_rotation, random.Random(5), [(2, 49)])
    steps = [x for x in check(case.model, device, "fp16", **case.inputs) if "norm" in x]
    assert len(steps) == 2 and all("slice" in step for step in steps)


@pytest.mark.parametrize("layer", layers.LAYERS)
def test_a_prepared_range(placement, layer):
    case = case_of(layer, (2, 297), (2, 304), (2, 300))
    series, peer = (
        [case.inputs, *case.later_inputs],
        onnxruntime_session(with_open_shapes(case.model)),
    )
    with Session(with_open_shapes(case.model), precision="fp16", **placement) as session:
        for inputs in series:
            assert_close(session.run(inputs)["y"], peer.run(None, inputs)[0], TOLERANCES["fp16"])
        assert any(step.serves for step in inspection.steps(session))
        if placement["device"] == "cpu":
            offline.compile_kernels(session, is_prepared=True)


def test_a_bias_that_two_layers_share_is_stored(device):
    body = """both = Add(down, across) bias = Reshape(both, flat)
        a = Attention(q, q, q, bias) y = Attention(a, a, a, bias)"""
    inputs = "float[1,2,12,16] q, float[1,2,12,3,1] down, float[1,2,12,1,4] across"
    steps = check(parse(inputs, body, opset=23, flat=[0, 0, 0, -1]), device, "fp16")
    assert steps.count("attention") == 2


@pytest.mark.parametrize("norm", ["LayerNormalization(s, g)", "Softmax(s)"])
def test_embeddings_are_gathered_by_the_kernel_that_normalises_them(device, norm):
    model = parse(
        "int64[3,7] words, int64[7] places",
        f"w = Gather(table, words) p = Gather(table, places) s = Add(w, p) y = {norm}",
        weights="float[10,40] table, float[40] g",
    )
    assert check(model, device)[-1].startswith("gather add")
    with Session(model, device=device) as session, pytest.raises(InputError, match="out of range"):
        session.run({"words": np.full((3, 7), 10), "places": np.arange(7)})


@pytest.mark.parametrize(("axis", "count"), [(1, 2), (2, 1)], ids=["other rows", "its own row"])
def test_a_norm_takes_only_readers_that_stay_in_a_row(device, axis, count):
    model = parse(
        "float[3,5,16] x",
        "n = LayerNormalization(x, g) f = Slice(n, last, start, axis, last) y = Mul(n, f)",
        weights="float[16] g",
        last=[-1], start=[-99], axis=[axis],
    )  # fmt: skip
    assert len(check(model, device)) == count


def test_siblings_share_a_launch(device):
    body = """m = MatMul(x, w) a, b, c = Split<axis=1>(m, cuts) p = Tanh(a) q = Pad(b, pads)
        r = Gather<axis=1>(c, picks) s = Softmax(p) t = Exp(s)"""
    model = parse(
        "float[70,8] x", body, "p q r t", weights="float[8,29] w",
        cuts=[16, 6, 7], pads=[1, 0, 0, 2], picks=[[6, 0], [1, 1]],
    )  # fmt: skip
    matmul, siblings, softmax = check(model, device)
    assert (matmul, softmax) == ("matmul", "softmax exp")
    assert sorted(siblings.split()) == ["gather", "pad", "tanh"]


def test_siblings_do_not_keep_many_large_tensors_alive():
    body = " ".join(f"a{n} = Add(x, c{n}) y{n} = MatMul(a{n}, w)" for n in range(8))
    constants = {f"c{n}": n + 1.0 for n in range(8)}
    outputs = " ".join(f"y{n}" for n in range(8))
    model = parse("float[4096,1024] x", body, outputs, weights="float[1024,8] w", **constants)
    assert max(step["ops"].count("add") for step in partitions(model)) == 4
