"""A report describes the programs that serve a request, and changes none of them."""

import json

import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from onnx2cudnn._api.reporting import Reporter
from tests import decoders, inspection
from tests.report.support import attention, report_on
from tests.runtime.recording import Recorder
from tests.support import DIGITS, assert_close, invoke, parse

ROWS = parse("float[batch,64] x", "h = MatMul(x, w) y = Softmax(h)", weights="float[64,64] w")


def finding(report, topic):
    return next((x for x in report.to_dict()["findings"] if x["topic"] == topic), None)


def test_a_request_in_a_range_is_reported_on_its_bucket(placement):
    inputs, on_gpu = {"x": np.ones((14, 64), np.float32)}, placement["device"] != "cpu"
    with Session(ROWS, precision="fp16", **placement) as session:
        session.prepare(dims={"batch": (9, 16)})
        before = session.run(inputs)["y"]
        report = session.report({"x": (14, 64)}, profile=on_gpu).to_dict()
        np.testing.assert_array_equal(session.run(inputs)["y"], before)
        assert all(variant.template for variant in inspection.variants(session))
    assert report["buckets"] == [{"size": "batch", "least": 13, "most": 16}]
    (product,) = (p for p in report["partitions"] if p["kind"] == "matmul")
    assert product["flops"] == 2 * 14 * 64 * 64 and ("seconds" in product) == on_gpu


def test_the_first_real_shape_is_still_tuned_after_a_report():
    recorder = Recorder(ROWS)
    Reporter(recorder.context, None, None).on_shapes({"x": ((1, 1), (64, 64))}, profile=False)
    recorder.run(x=(32, 64))
    assert recorder.engine.is_final(recorder.variant(x=(32, 64)))


def test_real_inputs_decide_shapes_and_made_up_ones_are_named(tmp_path):
    model = parse(
        "int64[1] n", "s = ConstantOfShape(n) c = Cast<to=1>(n) a = Add(s, c) y = Softmax(a)"
    )
    with Session(model, device="cpu") as session:
        made_up, real = session.report(), session.report(inputs={"n": [3000]})
        with pytest.raises(InputError, match="inputs have shapes of their own"):
            session.report({"n": (1,)}, inputs={"n": [1]})
    assert [x.to_dict()["model"]["outputs"][0]["shape"] for x in (made_up, real)] == [[1], [3000]]
    assert ["made up" in str(x) for x in (made_up, real)] == [True, False]
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.save(tmp_path / "n.npy", [77])
    assert "f32[77]" in invoke("report", path, "-i", tmp_path / "n.npy", "--device", "cpu").stdout


@pytest.mark.parametrize("name", decoders.LLAMAS)
def test_a_state_reports_its_last_step_and_goes_on(placement, name):
    model, ids = decoders.LLAMAS[name], decoders.text(1, 9)
    on_gpu = placement["device"] != "cpu"
    with (
        Session(model, precision="fp16", tune="off", **placement) as session,
        session.state() as state,
    ):
        with pytest.raises(InputError, match="run it first"):
            state.report()
        state.run(decoders.feeds(model, ids[:, :5], 0))
        prefill = state.report().to_dict()
        for seen in (5, 6, 7):
            state.run(decoders.feeds(model, ids[:, seen : seen + 1], seen))
        step = state.report(profile=on_gpu)
        last = state.run(decoders.feeds(model, ids[:, 8:], 8))["logits"]
    assert_close(last, decoders.logits_at_once(model, ids)[:, 8:], 1e-2)
    shapes = [
        {x["name"]: x["shape"] for x in each["model"]["inputs"]}
        for each in (prefill, step.to_dict())
    ]
    assert [each["input_ids"] for each in shapes] == [[1, 5], [1, 1]]
    assert shapes[1]["past_key_values.0.key"][2] == 7 and "one step of a state" in str(step)
    assert "append" in {p["kind"] for p in step.to_dict()["partitions"]}
    assert step.to_dict()["nodes"] == len(model.graph.node) and step.to_html()


def test_the_command_reports_a_step_from_the_shapes_that_prepare_takes(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(decoders.LLAMAS["builder"].SerializeToString())
    shapes = "--shape", "input_ids=1x1..16", "--shape", "attention_mask=1x1..100"
    report = json.loads(
        invoke("report", path, *shapes, "--precision", "fp16", "--gpu", "h100", "--json").stdout
    )
    assert report["step"] and "matvec" in {p["kind"] for p in report["partitions"]}
    assert {x["name"]: x["shape"] for x in report["model"]["inputs"]}["past_key_values.0.key"][
        2
    ] == 99


def test_attention_that_no_pass_noticed_is_reported():
    body = """t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) p = Softmax(s)
        a = Sqrt(p) b = Tanh(a) c = Sqrt(b) d = Tanh(c) y = MatMul(d, k)"""
    report = report_on(parse("float[2,5,8] q, float[2,5,8] k", body), precision="fp16")
    assert "not a known form of attention" in finding(report, "attention")["items"][0]["text"]
    assert "stored for each query and key: 2x5x5" in finding(report, "memory")["items"][0]["text"]


def test_a_stored_mask_and_a_giant_tensor_are_findings():
    masked = report_on(attention(scores="Add(s, m)"), precision="fp16")
    assert (
        "its mask is stored for each query and key" in finding(masked, "memory")["items"][0]["text"]
    )
    body = "t = Transpose(x) s = MatMul(x, t) y = ReduceMax(s, last)"
    giant = report_on(parse("float[4096,8] x", body, last=[-1]))
    assert "dwarfs every other tensor: 4096x4096" in finding(giant, "memory")["items"][0]["text"]
    assert not finding(report_on(DIGITS), "memory")


def test_a_loops_body_is_listed_once_however_its_shapes_grow():
    body = """y = Loop(count, go, x) <body = turn (int64 i, bool c, float[n] a) => (bool d, float[m] z) {
        d = Identity(c) e = Softmax(a) z = Concat<axis=0>(e, a) }>"""
    report = report_on(parse("float[3] x", body, count=5, go=True)).to_dict()
    (softmax,) = (p for p in report["partitions"] if p["kind"] == "softmax")
    assert softmax["shape"] == [48]


@pytest.mark.parametrize(
    ("card", "precision", "fuses"),
    [
        ("t4", "tf32", False),
        ("t4", "fp16", True),
        ("a100", "tf32", True),
        ("rtx5090", "fp16", True),
    ],
)
def test_a_prediction_for_another_card(tmp_path, card, precision, fuses):
    (path := tmp_path / "m.onnx").write_bytes(attention().SerializeToString())
    report = json.loads(
        invoke("report", path, "--gpu", card, "--precision", precision, "--json").stdout
    )
    assert card in report["gpu"].lower().replace(" ", "") and report["predicted"]
    assert ("attention" in {p["kind"] for p in report["partitions"]}) == fuses
    assert invoke("report", path, "--gpu", card, "--profile").exit_code == 2


@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
def test_each_partition_names_the_graph_that_cudnn_would_get(prefer):
    report = report_on(DIGITS, precision="fp16", prefer=prefer).to_dict()
    convolutions = [p for p in report["partitions"] if p["kind"] == "conv"]
    assert all(p["cudnn_graph"][0] == "conv" for p in convolutions)
    count = sum(p["backend"] == "cudnn" for p in report["partitions"])
    assert report["summary"][-1].startswith(f"On cuDNN: {count} of")
    assert "--prefer cudnn" in report["summary"][-1]
