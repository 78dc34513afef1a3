"""Padding is left out where no output can tell, and with padding="skip" it is zeros."""

import dataclasses
import pickle

import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from onnx2cudnn._backends.effort import EFFORTS
from onnx2cudnn._plan.barriers import steps_behind_barriers
from tests import offline
from tests.backends.kernels.test_tensor_cores import check_each, every_form
from tests.compile.passes.test_attention_structure import PLAIN
from tests.fuzzing import packed, padded
from tests.fuzzing.attention import LOWEST
from tests.runtime.recording import Recorder
from tests.support import (
    TOLERANCES,
    assert_close,
    gpu_target,
    invoke,
    needs_hopper,
    onnxruntime_session,
    parse,
)

ENCODER = dataclasses.replace(PLAIN, causal=False, padding="holes", fill=LOWEST)
DECODER = dataclasses.replace(ENCODER, causal=True, window=90, padding="left", sinks=True)


def fixed(head, shape=(9, 120), case=ENCODER):
    model = packed.model_of(case, head, shape)
    inputs = packed.request(case, shape, np.random.default_rng(0))
    return model, inputs, packed.expected(model, head, inputs)


@pytest.mark.parametrize("seed", [*range(23), 127])
def test_encoders_with_any_attention(placement, seed):
    is_offline = placement["device"] == "cpu"
    packs = placement["prefer"] != "cudnn" and (is_offline or gpu_target().has_wgmma)
    if not packs and seed >= 6:
        pytest.skip("nothing is packed here, so a few seeds show that padding is zeros")
    verdict = packed.compare(seed, **placement, compiles=is_offline and seed < 6)
    assert verdict == ("packed" if packs else "padded")


def test_graphs_whose_padding_may_show():
    assert {packed.judge_graph(seed) for seed in range(60)} == {"packed", "padded"}


@pytest.mark.parametrize(
    ("layer", "head", "verdict"),
    [
        ("norm", "masked mean", True),
        ("masked", "masked maximum", True),
        ("positions", "first", True),
        ("causal attention", "final", True),
        ("dense", "last kept", True),
        ("dense", "tokens", False),
        ("dense", "mean", False),
        ("convolved", "first", False),
        ("running sum", "masked mean", False),
        ("attention with no mask", "masked mean", False),
    ],
)
def test_it_packs_only_where_no_output_can_tell(layer, head, verdict):
    model, inputs = padded.model_of(["attention", layer], head), padded.requests(1)[2]
    with Session(model, device="cpu", tune="off") as session:
        assert_close(
            session.run(inputs)["y"], onnxruntime_session(model).run(None, inputs)[0], 1e-5
        )
        assert packed.is_packed(session) == verdict


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("shape", [(9, 120), (1, 30)], ids=str)
def test_skipped_padding_is_zeros_on_any_backend(placement, precision, shape):
    model, inputs, expected = fixed("tokens", shape)
    with Session(model, precision=precision, padding="skip", tune="off", **placement) as session:
        y = session.run(inputs)["y"]
    assert_close(y, expected, TOLERANCES[precision])
    assert not y[inputs["keep"] == 0].any()


def test_every_step_between_the_gathers_stops_at_the_last_token():
    recorder = Recorder(fixed("masked mean")[0], precision="fp16")
    inputs = {"x": (9, 120, packed.WIDTH), "keep": np.ones((9, 120), np.int64)}
    recorder.run(**inputs)
    steps = recorder.variant(**inputs).program.steps
    layers = [x for x in steps if x.partition.kind in ("matmul", "layernorm")]
    assert len(layers) == 10 and all(x.partition.is_packed for x in layers)
    assert all("live_rows" in x.plan.kernels[0].arguments for x in layers)
    assert len(steps_behind_barriers(steps)) <= 1


@pytest.mark.parametrize(("case", "shape"), [(ENCODER, (9, 120)), (DECODER, (4, 333))], ids=str)
@needs_hopper
def test_every_attention_variant_takes_packed_tokens(device, case, shape):
    model, inputs, expected = fixed("masked mean", shape, case)
    answer = inputs, [expected], TOLERANCES["fp16"]

    def kernels_of(partition):
        assert partition.nodes[0].op.packed
        return offline.variants(partition, EFFORTS["full"])

    check_each(model, device, kernels_of, kinds=["attention"], answer=answer)


@needs_hopper
def test_every_gemm_tiling_stops_at_the_last_token(device):
    model, inputs, expected = fixed("masked mean", (70, 300))
    answer = inputs, [expected], TOLERANCES["fp16"]

    def kernels_of(partition):
        assert partition.is_packed
        return every_form(partition)

    check_each(model, device, kernels_of, kinds=["matmul"], answer=answer)


@pytest.mark.filterwarnings("ignore:output 'y' holds NaN")
@needs_hopper
def test_one_rows_nan_stays_in_that_row(device):
    model, inputs, expected = fixed("masked mean")
    inputs["x"][4] = np.nan
    with Session(model, device=device, precision="fp16", tune="off") as session:
        y = session.run(inputs)["y"]
        assert packed.is_packed(session)
    assert_close(np.delete(y, 4, 0), np.delete(expected, 4, 0), TOLERANCES["fp16"])


def test_asking_only_for_a_pooled_output_packs():
    model, inputs, expected = fixed("masked mean")
    model.graph.output.add(name="h")
    with Session(model, device="cpu", precision="fp16") as session:
        session.run(inputs)
        assert not packed.is_packed(session)
        assert_close(session.run(inputs, only=["y"])["y"], expected, TOLERANCES["fp16"])
        assert packed.is_packed(session)


def test_skipping_is_stored_with_a_session(tmp_path):
    model, inputs, expected = fixed("tokens", (2, 9))
    with Session(model, device="cpu", precision="fp32", padding="skip") as session:
        session.save(tmp_path / "model.o2c")
        copies = pickle.loads(pickle.dumps(session)), Session(tmp_path / "model.o2c", device="cpu")
    for copy in copies:
        assert_close(copy.run(inputs)["y"], expected, 1e-5)


def test_skipping_warns_where_there_is_nothing_to_skip():
    model = parse("float[2,3] x", "y = Relu(x)")
    with pytest.warns(RuntimeWarning, match="padding='skip' changes nothing"):
        Session(model, device="cpu", padding="skip").run({"x": np.ones((2, 3), np.float32)})
    with pytest.raises(InputError, match="padding is 'none'; choose from 'exact', 'skip'"):
        Session(model, device="cpu", padding="none")


def test_attention_to_another_sequence_of_the_same_length_zeroes_nothing():
    body = """t = Transpose<perm=[0,2,1]>(memory) s = MatMul(x, t) m = Where(seen, s, fill)
        p = Softmax(m) y = MatMul(p, memory)"""
    model = parse("float[2,4,8] x, float[2,4,8] memory, bool[2,1,4] seen", body, fill=-1e9)
    ones = np.ones((2, 4, 8), np.float32)
    inputs = {"x": ones, "memory": ones, "seen": np.tile(np.arange(4) < 2, (2, 1, 1))}
    with pytest.warns(RuntimeWarning, match="changes nothing"):
        assert Session(model, device="cpu", padding="skip").run(inputs)["y"].all()


def test_verify_looks_past_the_slots_that_hold_no_token(tmp_path):
    model, inputs, _ = fixed("masked mean")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    np.savez(tmp_path / "inputs.npz", **inputs)
    command = (
        "verify",
        path,
        "-i",
        tmp_path / "inputs.npz",
        "--device",
        "cpu",
        "--precision",
        "fp16",
    )
    said = invoke(*command, "--tolerance", "1e-6", "--no-suggest").output
    assert "has error" in said and "not finite" not in said
    assert "give --padding exact" in invoke(*command, "--padding", "skip").output
