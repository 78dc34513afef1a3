import json
import re
from typing import get_args

import onnx
import pytest

from onnx2cudnn._ir.options import Stage
from tests.inspection import ir
from tests.support import DIGITS, ROOT, invoke, parse

BRANCHING = parse("float[2,3] x", "p = Relu(x) i = NonZero(p) y = Neg(i)")


@pytest.mark.parametrize("stage", get_args(Stage))
def test_every_stage_prints_with_the_names_of_nodes(device, stage):
    arguments = "report", DIGITS, "--ir", stage, "--device", device
    text = invoke(*arguments).stdout
    assert text.startswith("input %0: f32[1,1,8,8]")
    assert re.search(r"= max_pool\(%\d+, window=2x2, strides=2,2\): .*# /MaxPool\n", text)
    document = json.loads(invoke(*arguments, "--json").stdout)
    assert document["ir"] == text.strip() and document["partitions"]


def test_each_segment_has_a_heading():
    headings = [line for line in ir(BRANCHING, "trace") if line.startswith("segment")]
    assert headings == ["segment 0, up to NonZero_1", "segment 1, to the end of its graph"]


def test_a_view_shows_its_strides():
    model = parse("float[4,6] x", "s = Slice(x, a, b, c) y = Exp(s)", a=[2], b=[5], c=[1])
    assert ir(model, "layout")[1].endswith("f32[4,3] strides 6,1 from 2")


def test_names_cannot_reach_the_terminal(tmp_path):
    model = parse("float[2] x", "y = Neg(x)")
    model.graph.node[0].name = "a\x1b[2J\nb"
    onnx.save(model, tmp_path / "model.onnx")
    text = invoke("report", tmp_path / "model.onnx", "--ir", "trace", "--device", "cpu").stdout
    assert "%1 = neg(%0): f32[2]  # a\\x1b[2J\\nb\n" in text


def test_the_architecture_page_prints_what_the_stages_give():
    page = (ROOT / "docs" / "architecture.md").read_text()
    (source,) = re.findall(r"^```onnx\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    inputs, weights, body = re.fullmatch(
        r"\w+ \((.*?)\) => \(.*?\)\s*<(.*?)>\s*\{(.*)\}\n", source, re.DOTALL
    ).groups()
    model = parse(inputs, body, weights=weights)
    shown = re.findall(r"`--ir (\w+)`[^`]*?\n```text\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert len(shown) >= 3
    for stage, text in shown:
        assert text.splitlines() == ir(model, stage, precision="fp16")
