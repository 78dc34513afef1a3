"""The page's search, in a browser."""

import pytest

from tests.report.support import blocks, report_on
from tests.support import parse

STEM = parse(
    "float[1,3,8,8] x",
    """[first] c = Conv(x, w) [act] r = Relu(c) [sizes] s = Shape<end=1>(r)
    [rest] k = Constant<value=int64[1] {-1}>() [target] t = Concat<axis=0>(s, k)
    [pool] p = GlobalAveragePool(r) [flat] f = Reshape(p, t) [head] y = Gemm(f, v)""",
    weights="float[8,3,3,3] w, float[8,4] v",
)


def look_for(page, text):
    """Gives the details, as one line."""
    page.fill("#search", "")
    page.type("#search", text)
    page.press("#search", "Enter")
    return " ".join(page.inner_text("#details").split())


def test_the_exact_name_comes_first(show):
    model = blocks(30)
    for number, node in enumerate(reversed(model.graph.node)):
        node.name = f"n{number}"
    page = show(report_on(model))
    assert "Node n100 " in look_for(page, "n100")
    page.press("#search", "Backspace")
    page.press("#search", "Backspace")
    page.press("#search", "Enter")
    assert page.inner_text("#details code") == "n1"
    page.press("#search", "Enter")
    assert page.inner_text("#details code") == "n119"
    page.press("#search", "ArrowUp")
    assert page.inner_text("#details code") == "n1"
    assert look_for(page, "17").startswith("Partition 17:")


def test_no_match_says_so(show):
    page = show(report_on(STEM))
    assert look_for(page, "head").startswith("Partition")
    assert look_for(page, "heads").startswith("No match")
    assert page.inner_text("#count") == "No match"
    assert page.locator("#list li, .box.selected").count() == 0
    page.press("#search", "Escape")
    assert page.locator("#details h2").first.inner_text().startswith("Where the work is")


@pytest.mark.parametrize(
    ("text", "node"),
    [("GlobalAveragePool", "pool"), ("gemm", "head"), ("Relu", "first")],
)
def test_an_op_type_finds_its_partition(show, text, node):
    assert f"Node {node} " in look_for(show(report_on(STEM)), text)


@pytest.mark.parametrize("text", ["first", "Conv"])
def test_a_convolution_comes_before_its_helper(show, text):
    page = show(report_on(STEM, precision="fp16"))
    assert look_for(page, text).startswith("Partition 1: conv")
    page.press("#search", "Enter")
    details = " ".join(page.inner_text("#details").split())
    assert details.startswith("Partition 0: pad Added for first Cause Conv needs 4 channels")


def test_a_view_says_what_it_became_and_who_reads_it(show):
    page = show(report_on(STEM, precision="fp16"))
    details = look_for(page, "flat")
    assert "Became A view" in details and "f float32[1, 8]" in details
    assert "Data from 2 reduce Ends up in 3 matmul Read by head Gemm, in 3" in details
    assert page.locator(".box:not(.dimmed) .number").all_text_contents() == ["3"]
    page.click("#details button:text('head')")
    assert page.inner_text("#details h2") == "Partition 3: matmul"


@pytest.mark.parametrize(
    ("name", "reader"), [("sizes", "target"), ("rest", "target"), ("target", "flat"), ("v", "head")]
)
def test_a_constant_says_who_reads_it(show, name, reader):
    details = look_for(show(report_on(STEM, precision="fp16")), name)
    assert details.startswith(f"{name} Op type") and "Became A constant" in details
    assert f"Ends up in 3 matmul Read by {reader}" in details


def test_nodes_are_found_in_both_branches(show):
    body = """[choice] y = If(flag) <
        then_branch = a () => (float[4] t) { [taken] t = Softmax(x) },
        else_branch = b () => (float[4] e) { [spare] e = Neg(x) }>"""
    page = show(report_on(parse("bool flag, float[4] x", body)))
    assert look_for(page, "choice").startswith("Partition 0: control")
    assert look_for(page, "taken").startswith("Partition 1: softmax")
    assert "did not lead to it" in look_for(page, "spare")


def test_a_concatenation_that_takes_no_step_says_so(show):
    body = "a = Tanh(x) b = Softmax(a) [both] c = Concat<axis=1>(a, b) [head] y = MatMul(c, w)"
    page = show(report_on(parse("float[5,64] x", body, weights="float[128,8] w")))
    details = look_for(page, "both")
    assert "view" in details and "head" in details
