"""Requests of different lengths in one batch."""

import numpy as np
import pytest

from onnx2cudnn import Batcher, InputError, Session
from tests.fuzzing import padded
from tests.serving.test_batcher import LONG_MS, assert_answers, negation, served, zeros
from tests.shape_models import TEXT
from tests.support import parse, real_model


def sentence(length, rows=1):
    ids = np.random.default_rng(length).integers(0, 50, (rows, length))
    return {"mask": np.ones_like(ids), "ids": ids}


def test_sentences_share_a_batch_and_keep_their_lengths(placement):
    requests = [sentence(n) for n in (3, 17, 1, 40, 17)] + [sentence(9, rows=3)]
    session = Session(TEXT, precision="fp16", tune="off", **placement)
    with session, Batcher(session, max_wait_ms=LONG_MS) as batcher:
        futures = [*map(batcher.submit, requests)]
    assert_answers(TEXT, requests, [future.result() for future in futures], 4e-3)
    assert served(batcher) == (6, 1)


@pytest.mark.parametrize(
    ("layers", "head"),
    [
        (["dense", "norm", "positions", "running sum", "gated by the first"], "pairs"),
        (["attention", "attention by where"], "masked mean"),
        (["causal attention", "causal attention"], "last kept"),
        (["attention by lengths"], "first"),
        (["attention", "unit length"], "tokens"),
        (["dense"], "learnt pooling"),
        ([], "sum"),
    ],
)
def test_what_no_padding_can_reach_is_joined(placement, layers, head):
    model, asked = padded.model_of(layers, head), padded.requests(0, with_gaps=False)
    assert padded.count_batches(model, asked, **placement) == 1


@pytest.mark.parametrize(
    ("layers", "head"),
    [
        (["attention with no mask"], "first"),
        (["attention with masked queries"], "first"),
        (["attention"], "mean"),
        (["attention"], "final"),
        (["shifted"], "sum"),
        (["positions from the end"], "tokens"),
        (["scaled by the length"], "tokens"),
        (["running sum from the end"], "tokens"),
        (["convolved"], "tokens"),
        (["masked", "unit length"], "masked mean"),
        (["dense"], "masked maximum"),
    ],
)
def test_what_padding_would_change_is_not(layers, head):
    asked = padded.requests(0, with_gaps=False)
    assert padded.count_batches(padded.model_of(layers, head), asked) == len(asked)


@pytest.mark.parametrize("head", ["masked mean", "learnt pooling"])
@pytest.mark.parametrize(
    "layers", [["filled", "running sum"], ["filled pairs"], ["filled", "attention to a table"]]
)
def test_an_infinity_in_the_padding_reaches_no_result(layers, head):
    asked = padded.requests(0, with_gaps=False)
    assert padded.count_batches(padded.model_of(layers, head, -np.inf), asked) == len(asked)


@pytest.mark.parametrize("first", range(0, 160, 40))
def test_random_graphs(first):
    assert {padded.judge(seed) for seed in range(first, first + 40)} == {"joined", "apart"}


def test_a_request_that_sees_no_key_is_not_padded():
    requests = [sentence(n) for n in (4, 6, 9)]
    requests[0]["mask"][:] = 0
    with Batcher(Session(TEXT, device="cpu"), max_wait_ms=LONG_MS) as batcher:
        futures = [*map(batcher.submit, requests)]
    assert_answers(TEXT, requests, [future.result() for future in futures])
    assert served(batcher) == (3, 2)


def test_one_that_is_too_long_fails_alone():
    requests = [sentence(n) for n in (4, 65, 9)]
    with Batcher(Session(TEXT, device="cpu"), max_wait_ms=LONG_MS) as batcher:
        short, long, other = map(batcher.submit, requests)
    assert isinstance(long.exception(), InputError)
    assert_answers(TEXT, requests[::2], [short.result(), other.result()])


def test_a_model_of_few_positions_is_padded_too():
    body = "n = Shape<start=1>(x) p = Slice(table, zero, n) y = Add(x, p)"
    model = parse("float[b,n] x", body, weights="float[8] table", zero=[0])
    with Batcher(Session(model, device="cpu"), max_wait_ms=LONG_MS) as batcher:
        futures = [batcher.submit(zeros(1, n)) for n in (9, 3, 8)]
    assert [future.exception() is None for future in futures] == [False, True, True]
    assert served(batcher) == (3, 2)


def test_a_long_request_does_not_make_short_ones_long():
    with Batcher(negation(), max_wait_ms=LONG_MS) as batcher:
        futures = [batcher.submit(zeros(1, n)) for n in (10, 12, 9000, 11, 8000, 10)]
    assert [future.result()["y"].size for future in futures] == [10, 12, 9000, 11, 8000, 10]
    assert served(batcher) == (6, 2)


def test_minilm(device):
    path, names = real_model("minilm.onnx"), ("input_ids", "attention_mask", "token_type_ids")
    each = (sentence(n) for n in (5, 11, 8))
    requests = [
        dict(zip(names, (x["ids"] + 999, x["mask"], x["mask"] * 0), strict=True)) for x in each
    ]
    with (
        Session(path, device=device, tune="off") as session,
        Batcher(session, 3, LONG_MS) as batcher,
    ):
        futures = [*map(batcher.submit, requests)]
    assert_answers(path, requests, [future.result() for future in futures])
    assert served(batcher) == (3, 1)


@pytest.mark.parametrize(("head", "batches"), [("masked mean", 1), ("tokens", 2)])
def test_padding_that_is_not_computed_has_no_budget(head, batches):
    model = padded.model_of(["attention"], head)
    lengths = [300, *[2] * 30]
    asked = [
        {"x": np.ones((1, n, 8), np.float32), "mask": np.ones((1, n), np.int64)} for n in lengths
    ]
    with Session(model, device="cpu") as session:
        session.prepare({"x": ((25, 32), (257, 300), 8)})
        with Batcher(session, max_wait_ms=60_000) as batcher:
            futures = [*map(batcher.submit, asked)]
    assert all(future.result() for future in futures) and batcher.stats()["batches"] == batches
