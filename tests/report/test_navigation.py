"""Following tensors through the page, and coming back."""

import json
import re

import numpy as np
import onnx
import pytest

from onnx2cudnn import Session
from onnx2cudnn._report.html import as_html
from tests.report.support import attention, blocks, rectangles, report_on
from tests.report.test_search import look_for
from tests.support import DIGITS, ROOT, parse, real_model

# The halves of the Split are read in different segments, with a NonZero between them.
SEGMENTS = parse(
    "float[4,16] x",
    """[first] h = MatMul(x, w) [halves] left, right = Split<axis=1, num_outputs=2>(h) [gate] g = Relu(left)
    [where] i = NonZero(g) [count] f = Cast<to=1>(i) [total] t = ReduceSum(f)
    [late] m = MatMul(right, v) [join] y = Add(m, t)""",
    weights="float[16,16] w, float[8,8] v",
)


def linked(page, fact):
    return page.locator(f"dt:text-is('{fact}') + dd button").all_inner_texts()


def title(page):
    return page.locator("#details h2").first.inner_text()


def id_of(report, node):
    return next(
        p["id"] for p in report.to_dict()["partitions"] if p["node"] == node and not p["helper"]
    )


def test_the_first_screen_says_what_did_and_did_not_fuse(show):
    page = show(report_on(attention(), precision="fp32"), size={"width": 1366, "height": 700})
    said = page.inner_text("#fusion")
    assert said.startswith("6 ONNX nodes in ") and "ONNX nodes" in page.inner_text("#summary")
    assert "Attention fused: 0 of 1. The first cause: fused attention exists only in TF32" in said
    assert (
        rectangles(page, "#fusion")[0]["bottom"] < rectangles(page, "#details")[0]["bottom"] <= 700
    )


def test_a_tensor_leads_to_its_own_readers_in_any_segment(show):
    page = show(report := report_on(SEGMENTS))
    late = id_of(report, "late")
    assert look_for(page, "left").startswith("left Type float32[4, 8] Given by halves")
    assert linked(page, "Read by") == ["gate"]
    look_for(page, "right")
    assert (linked(page, "Read by"), linked(page, "Ends up in")) == (["late"], [f"{late} matmul"])
    page.click("#details button:text('late')")
    page.locator(
        "dt:text-is('Reads') + dd button"
    ).first.click()  # the copy that leaves its segment
    assert linked(page, "Reads") == [f"{id_of(report, 'first')} matmul"]


def test_live_memory_names_a_writer_in_an_earlier_segment(show):
    page = show(report := report_on(SEGMENTS))
    look_for(page, "late")
    page.click("#details button:text('in use')")
    (row,) = (x for x in page.locator(".tensors tr").all_inner_texts() if "right" in x)
    writer = int(re.search(r"from (\d+)", row)[1])
    assert "input" not in row and id_of(report, "first") <= writer < id_of(report, "where")


def test_each_of_many_readers_is_a_link(show):
    body = " ".join(
        f"[r{i}] y{i} = Softmax<axis={i % 2}>(s{i}) s{i} = Add(h, b{i})" for i in range(47)
    )
    weights = ", ".join(f"float[8] b{i}" for i in range(47))
    outputs = " ".join(f"y{i}" for i in range(47))
    page = show(
        report_on(parse("float[4,8] x", f"h = Softmax(x) {body}", outputs, weights=weights))
    )
    look_for(page, "h")
    assert len(linked(page, "Read by")) == len(linked(page, "Ends up in")) == 47


def test_a_box_that_a_link_leads_to_is_not_dimmed(show):
    page = show(report_on(blocks(2)))
    look_for(page, "concat_6")
    page.click("#details button:text('5 softmax')")
    assert page.locator(".box:not(.dimmed) .number").all_text_contents() == ["5", "6"]


def test_back_and_reloading_keep_the_subject(show):
    page = show(report_on(blocks(2)))
    look_for(page, "concat_6")
    page.click("#details button:text('5 softmax')")
    page.reload()
    assert (title(page), page.input_value("#search")) == ("Partition 5: softmax", "concat_6")
    page.go_back()
    assert title(page) == "Partition 6: concat"
    page.go_back()  # typing took one place
    assert title(page).startswith("Where the work is") and not page.input_value("#search")
    page.goto(page.url.partition("#")[0] + "#partition=99&tensor=-1")
    assert title(page).startswith("Where the work is")


def test_a_convolution_on_cudnn_only_says_where_it_ends(show):
    body = "[conv] c = Conv(x, w) y = Tanh(c)"
    model = parse("float[n,8,6,6] x", body, weights="float[8,8,3,3] w")
    with Session(model, device="cpu:a100", precision="fp32") as session:
        page = show(session.report())
    details = look_for(page, "conv")
    assert "Backend cuDNN Its graph conv" in details and "Ends ends here: " in details


def test_attention_off_cudnn_is_explained_plainly(show):
    model = attention()
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "queries"
    with Session(model, device="cpu", precision="fp16") as session:
        page = show(session.report(dims={"queries": (5, 8)}))
    assert "Why its sizes vary, and a library would need a plan" in look_for(page, "attention")


def test_the_keys_are_named_and_equals_zooms(show):
    page = show(report_on(blocks(3)), size={"width": 1366, "height": 700})
    assert page.is_visible("#keys") and "zoom" in page.inner_text("#keys")
    before = rectangles(page, ".body")[3]["width"]
    page.press("#graph", "=")
    assert rectangles(page, ".body")[3]["width"] == pytest.approx(1.5 * before, rel=0.02)


def test_every_producer_and_reader_is_as_in_the_file(show):
    graph = onnx.load(path := real_model("piper.onnx")).graph
    inputs = {"input": np.ones((1, 9), np.int64), "input_lengths": [9], "scales": [0.6, 1.0, 0.8]}
    with Session(path, device="cpu", precision="fp32") as session:
        report = session.report(inputs=inputs)
    assert sum(p["backend"] == "host" for p in report.to_dict()["partitions"]) > 5
    data = json.loads(show(report).text_content("#data"))
    names = [node["name"] for node in data["model_nodes"]]
    shown = {
        x["name"]: (names[x["producer"]], {names[i] for i in x["readers"]}) for x in data["tensors"]
    }
    in_file = {y: (node.name, set()) for node in graph.node for y in node.output}
    for node in graph.node:
        for x in filter(in_file.__contains__, node.input):
            in_file[x][1].add(node.name)
    assert {name: shown[name] for name in in_file} == in_file


def test_a_profile_that_a_gpu_measured(show):
    """The file is `onnx2cudnn report models/digits.onnx --precision fp16 --tune off --profile --json`."""
    stored = json.loads((ROOT / "tests/report/digits-profile.json").read_text())
    predicted = report_on(DIGITS, precision="fp16")
    ops = [[p["ops"] for p in each["partitions"]] for each in (stored, predicted.to_dict())]
    assert ops[0] == ops[1], "the partitions have changed: store a new profile"
    page = show(as_html(stored, predicted._run, "digits"))
    slowest = max(stored["partitions"], key=lambda p: p["seconds"])
    assert title(page).startswith("Where the time goes") and "made up" in page.inner_text("header")
    page.locator("#list li").first.click()
    assert title(page) == f"Partition {slowest['id']}: {slowest['kind']}"
    assert slowest["engine"] in page.inner_text("#details") and "Floor" in page.inner_text(
        "#details"
    )
