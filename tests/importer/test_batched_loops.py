"""Loops whose trips are independent, such as PyTorch's `EmbeddingBag`, run as one batch."""

import numpy as np
import pytest

from onnx2cudnn import InputError, Session
from tests import inspection
from tests.support import TOLERANCES, assert_close, check, onnxruntime_session, parse

INPUTS = "int64[n] ids, int64[bags] offsets, float[n] gains"
BOUNDS = "size = Shape(ids) bounds = Concat<axis=0>(offsets, size) count = Size(offsets)"
CONSTANTS = {"zero": 0, "one": 1, "first": [0], "second": [1], "third": [2], "yes": True}


def counted(reduction, going_on="more = Identity(on)"):
    """As the TorchScript exporter writes it."""
    body = f"""{BOUNDS} y = Loop(count, yes) <body = bag (int64 i, bool on) => (bool more, float[8] row) {{
        j = Add(i, one) a = Gather(bounds, i) z = Gather(bounds, j) start = Unsqueeze(a, first) end = Unsqueeze(z, first)
        own = Slice(ids, start, end, first) rows = Gather(table, own) g = Slice(gains, start, end, first)
        column = Unsqueeze(g, second) scaled = Mul(rows, column) row = {reduction}<keepdims=0>(scaled, first) {going_on} }}>"""
    return parse(INPUTS, body, weights="float[50,8] table", **CONSTANTS)


def appending(reduction, joining="axis=0"):
    """As the dynamo exporter writes it, with a counter of its own and a sequence."""
    body = f"""{BOUNDS} all = Gather(table, ids) none = SequenceEmpty() any = Less(zero, count)
    last, pieces = Loop("", any, zero, none) <body = bag (int64 trip, bool on, int64 i, seq(float) before) => (bool more, int64 j, seq(float) after) {{
        at = Reshape(i, second) next = Add(at, second) far = Add(at, third) start = Slice(bounds, at, next) end = Slice(bounds, next, far)
        is_empty = Equal(start, end) j = Add(i, one) is_last = Equal(j, count)
        row = If(is_empty) <then_branch = e () => (float[1,8] z) {{ z = Identity(zeros) }}, else_branch = f () => (float[1,8] r) {{
            rows = If(is_last) <then_branch = l () => (float[] p) {{ p = Slice(all, start, size) }}, else_branch = m () => (float[] q) {{ q = Slice(all, start, end) }}>
            r = {reduction}(rows, first) }}>
        after = SequenceInsert(before, row) more = Less(j, count) }}>
    y = ConcatFromSequence<{joining}>(pieces)"""
    return parse(
        INPUTS, body, weights="float[50,8] table", zeros=np.zeros((1, 8), "f"), **CONSTANTS
    )


def bags(*lengths):
    random, total = np.random.default_rng(len(lengths)), sum(lengths)
    offsets = np.cumsum([0, *lengths[:-1]])
    return {
        "ids": random.integers(50, size=total),
        "offsets": offsets,
        "gains": random.random(total, "f"),
    }


def is_driven_by_the_host(model, given):
    with Session(model, device="cpu") as session:
        session.run(given)
        return not all(variant.entry.block.is_main for variant in inspection.variants(session))


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean", "ReduceMax"])
@pytest.mark.parametrize("spelling", [counted, appending])
def test_bags(device, spelling, reduction):
    empty = [0] if spelling is appending or reduction == "ReduceSum" else []
    model, given = spelling(reduction), bags(3, *empty, 1, 7, 2, *empty)
    check(model, device, **given)
    assert not is_driven_by_the_host(model, given)


@pytest.mark.parametrize("joining", ["axis=1", "axis=-1, new_axis=1", "axis=0, new_axis=1"])
def test_ways_to_join_the_results(device, joining):
    check(appending("ReduceSum", joining), device, **bags(2, 3, 1))


@pytest.mark.parametrize("spelling", [counted, appending])
def test_a_series_of_batches(placement, spelling):
    model = spelling("ReduceSum")
    with Session(model, precision="fp32", **placement) as session:
        for lengths in [2, 3], [1], [4] * 30, [0, 0], [0, 40, 1], [5, 5, 5], [1] * 9:
            expected = onnxruntime_session(model).run(None, given := bags(*lengths))
            assert_close(session.run(given)["y"], expected[0], TOLERANCES["fp32"])


def test_bags_that_overlap_or_leave_ids_out(device):
    given = bags(3, 3, 3, 3)
    given["offsets"], given["ids"][:2] = np.array([2, 9, 4, -3]), 99
    given["gains"][:2] = np.nan
    check(counted("ReduceSum"), device, **given)
    check(counted("ReduceSum"), device, **given | {"offsets": np.array([12, 12])})


def test_an_id_out_of_range(device):
    (given := bags(2, 2))["ids"][3] = 50
    with Session(counted("ReduceSum"), device=device) as session, pytest.raises(InputError):
        session.run(given)


def test_a_loop_that_may_end_early_takes_its_trips_in_turn(device):
    model, given = counted("ReduceSum", "more = Less(a, one)"), bags(2, 3, 4, 5)
    check(model, device, **given)
    assert is_driven_by_the_host(model, given)
