import asyncio
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnx2cudnn import Batcher, Error, InputError, Session
from tests.support import DIGITS, assert_close, onnxruntime_session, parse

LONG_MS = 60_000  # a wait that no test sits out


def images(*sizes):
    random = np.random.default_rng(0)
    return [{"image": random.random((size, 1, 8, 8), np.float32)} for size in sizes]


def assert_answers(model, requests, answers, tolerance=2e-3):
    oracle = onnxruntime_session(model)
    for request, answer in zip(requests, answers, strict=True):
        assert_close(list(answer.values()), oracle.run(None, request), tolerance)


def lookup():
    """Each row is the mean of its tokens' embeddings."""
    body = "e = Gather(table, ids) y = ReduceMean<keepdims=0>(e, axes)"
    return parse("int64[n,length] ids", body, weights="float[10,4] table", axes=[1])


def counting():
    """Rows stay as they are, and the batch's size shows in a digit too small for the trial."""
    body = "n = Shape<end=1>(x) f = Cast<to=1>(n) g = Div(f, large) y = Add(x, g)"
    return Session(parse("float[n,m] x", body, large=1024.0), device="cpu")


def sizes_of_batches(futures):
    return [round(future.result(60)["y"].flat[0] * 1024) for future in futures]


def zeros(rows, columns=1):
    return {"x": np.zeros((rows, columns), "f")}


def test_threads_get_their_own_rows(placement):
    requests = images(*[1, 2, 1, 5, 11] * 12)
    session = Session(DIGITS, tune="off", **placement)
    with session, Batcher(session, 8) as batcher, ThreadPoolExecutor(12) as threads:
        assert_answers(DIGITS, requests, threads.map(batcher.run, requests))


def test_large_requests_are_uploaded_beside_the_run(placement):
    body = "c = Conv<strides=[4,4]>(x, w) y = GlobalAveragePool(c)"
    model = parse("float[n,8,128,128] x", body, weights="float[8,8,4,4] w")
    noise = np.random.default_rng(0).random((8, 128, 128), "f")
    requests = [{"x": np.stack([noise + n] * (1 + n % 3))} for n in range(60)]
    with Session(model, tune="off", **placement) as session, Batcher(session, 4) as batcher:
        futures = [*map(batcher.submit, requests)]
        assert_answers(model, requests, [future.result(60) for future in futures])


def test_asyncio_with_more_requests_than_the_queue_holds():
    requests = images(*[1] * 40)

    async def ask(batcher):
        return await asyncio.gather(*map(batcher.run_async, requests))

    with Batcher(Session(DIGITS, device="cpu"), max_batch=4, max_queued=3) as batcher:
        assert_answers(DIGITS, requests, asyncio.run(ask(batcher)))


def test_requests_run_together_where_their_other_sizes_agree():
    with Batcher(counting(), max_batch=4, max_wait_ms=LONG_MS) as batcher:
        shapes = [(1, 2), (3, 5), (3, 2), (9, 2), (2, 5)]
        futures = [batcher.submit(zeros(*shape)) for shape in shapes]
        assert sizes_of_batches(futures[:4]) == [4, 3, 4, 9]
        assert not futures[4].done()
    assert sizes_of_batches(futures[4:]) == [2]


def test_a_bad_request_fails_alone(placement):
    good = [{"ids": np.int64([[n, 3]])} for n in range(7)]
    bad = {
        "is out of range|index": {"ids": np.int64([[10, 3]])},
        "no input 'tokens'": {"tokens": np.int64([[1, 3]])},
        "lacks the batch axis": {"ids": np.int64([1, 3])},
        "1 or more": {"ids": np.zeros((0, 2), np.int64)},
        "has type float32": {"ids": np.float32([[1, 3]])},
        "must map names": [1, 3],
    }
    with Session(lookup(), **placement) as session, Batcher(session, 8, LONG_MS) as batcher:
        futures = [*map(batcher.submit, [*good[:3], *bad.values(), *good[3:]])]
        for message in bad:
            with pytest.raises(InputError, match=message):
                futures.pop(3).result(60)
        assert_answers(lookup(), good, [future.result(60) for future in futures])


def test_an_input_may_change_once_it_is_submitted():
    with Batcher(counting(), max_wait_ms=LONG_MS) as batcher:
        future = batcher.submit(request := zeros(1))
        request["x"] += 1
    assert sizes_of_batches([future]) == [1]


def test_a_full_queue_holds_callers_back_and_closing_answers_the_rest():
    batcher = Batcher(counting(), max_wait_ms=LONG_MS, max_queued=3)
    futures = [batcher.submit(zeros(1)) for _ in range(3)]
    assert futures.pop().cancel()
    with ThreadPoolExecutor(1) as thread:
        held_back = thread.submit(batcher.submit, zeros(1))
        with pytest.raises(TimeoutError):
            held_back.result(0.1)
        batcher.close()
        with pytest.raises(Error, match="the batcher is closed"):
            held_back.result(60)
    assert all(future.done() for future in futures)
    assert sizes_of_batches(futures) == [3, 3]


def test_a_closed_session_fails_each_request():
    with Batcher(session := counting()) as batcher:
        session.close()
        with pytest.raises(Error, match="the session is closed"):
            batcher.run(zeros(1))


def test_one_that_is_dropped_ends_its_threads():
    before = set(threading.enumerate())
    future = Batcher(counting(), max_wait_ms=LONG_MS).submit(zeros(2))
    gc.collect()
    assert sizes_of_batches([future]) == [2]
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("float[1,4] x", "y = Relu(x)", "'x' has a first size that is fixed at 1"),
        ("float[n,4] x, float s", "y = Mul(x, s)", "'s' is a scalar"),
        ("float[n,4] x", "y = Transpose(x)", r"output 'y' has shape \(4, 1\)"),
        ("float[n,4] x", "y = ReduceSum(x)", r"for 3 rows, output 'y' has shape \(1, 1\)"),
        ("float[n,4] x", "y = Softmax<axis=0>(x)", "'y' changes with the other rows"),
        ("float[n,m] x", "top = ReduceMax(x) y = Div(x, top)", "changes with the other rows"),
        ("int64[n,m] x", "y = CumSum(x, zero)", "changes with the other rows"),
        ("float[n,4] x", "y = RandomNormalLike(x)", "changes from run to run"),
        ("float[n,4] x", "s = Size(x) f = Cast<to=1>(s) y = Div(x, f)", "size of the batch"),
        ("float[n,4] x", "y = Reshape(x, one_row)", "fails on 64 rows"),
        ("float[n,m] x", "y = Reshape(x, long_row)", "runs on one row, and fails on three"),
    ],
)
def test_a_model_whose_rows_are_not_independent_is_refused(inputs, body, reason):
    model = parse(inputs, body, zero=0, one_row=[1, 4], long_row=[1, 32])
    with pytest.raises(InputError, match=f"not an independent batch: .*{reason}") as refusal:
        Batcher(Session(model, device="cpu"))
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_model_that_takes_no_made_up_sizes_is_tried_on_its_first_request(axis):
    body = f"r = Reshape(x, threes) y = Softmax<axis={axis}>(r)"
    model, request = parse("float[n,m] x", body, threes=[0, -1, 3]), {"x": np.float32([range(6)])}
    with Batcher(Session(model, device="cpu")) as batcher:
        future = batcher.submit(request)
    if axis:
        assert_answers(model, [request], [future.result()])
    else:
        assert "changes with the other rows" in str(future.exception())


@pytest.mark.parametrize(
    "arguments",
    [{"max_batch": 0}, {"max_batch": 2.5}, {"max_wait_ms": -1}, {"max_queued": None}],
)
def test_bad_arguments(arguments):
    with pytest.raises(InputError, match=f"{min(arguments)} is"):
        Batcher(counting(), **arguments)
