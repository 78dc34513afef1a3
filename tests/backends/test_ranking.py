"""The tables of families, and what the compiler may know of them."""

import re

import pytest

from onnx2cudnn._backends import ranking
from onnx2cudnn._backends.family import Family
from onnx2cudnn._compile.partition.quotient import Match
from tests.support import ROOT, check, parse, partitions

BODY = "m = MatMul(x, w) s = Softmax(m)"


def products_with_their_softmax(graph, options, target):
    for partition in graph.partitions:
        if partition.kind == "softmax" and (product := graph.writer(partition.inputs[0])):
            yield Match([product, partition])


@pytest.fixture(params=[True, False], ids=["sized", "for exact sizes"])
def new_family(request, monkeypatch):
    family = Family(
        name="new", group="matmul_softmax", match=products_with_their_softmax, sized=request.param
    )
    monkeypatch.setattr(ranking, "HOPPER", (ranking.Row(family, ranking.LIKELY), *ranking.HOPPER))
    ranking.table_for.cache_clear()
    yield
    ranking.table_for.cache_clear()


def kinds(model, **options):
    return [entry["kind"] for entry in partitions(model, **options)]


@pytest.mark.usefixtures("new_family")
def test_a_family_of_two_anchors_takes_one_row():
    model = parse("float[4,16] x", f"{BODY} y = MatMul(s, w)", weights="float[16,16] w")
    assert kinds(model) == ["matmul_softmax", "matmul"]
    assert kinds(model, prefer="cudnn") == ["matmul", "softmax", "matmul"]
    check(model, "cpu")


@pytest.mark.usefixtures("new_family")
def test_a_group_overtakes_an_earlier_reader_of_its_first_member():
    body = f"{BODY} r = MatMul(m, w) y = MatMul(r, s)"
    model = parse("float[16,16] x", body, weights="float[16,16] w")
    assert kinds(model) == ["matmul_softmax", "matmul", "matmul"]
    check(model, "cpu")


@pytest.mark.usefixtures("new_family")
def test_a_group_that_would_close_a_cycle_is_not_made():
    body = f"{BODY} r = MatMul(m, w) y = Add(s, r)"
    model = parse("float[16,16] x", body, weights="float[16,16] w")
    assert kinds(model) == ["matmul", "matmul", "softmax"]
    check(model, "cpu")


def test_no_pass_reads_the_preference_or_names_an_architecture():
    for path in (ROOT / "onnx2cudnn" / "_compile").rglob("*.py"):
        if path.name != "options.py":
            assert not re.findall(r"\.prefer\b|Hopper|Ampere|wgmma|\bsm_\d", path.read_text()), path
