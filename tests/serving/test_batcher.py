import asyncio
import gc
import multiprocessing
import pickle
import queue
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnx2cudnn import Batcher, DeviceError, Error, InputError, Session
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


def negation(**placement):
    return Session(parse("float[n,m] x", "y = Neg(x)"), **placement or {"device": "cpu"})


def noisy():
    """No proof covers random numbers, though these change nothing."""
    body = "r = RandomUniformLike<low=0.0, high=0.0>(x) y = Add(x, r)"
    return Session(parse("float[n,m] x", body), device="cpu")


def served(batcher):
    stats = batcher.stats()
    return stats["requests"], stats["batches"]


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
    session = Session(parse("float[n,m] x", "y = Softmax(x)"), device="cpu")
    with Batcher(session, max_batch=4, max_wait_ms=LONG_MS) as batcher:
        shapes = [(1, 2), (3, 5), (3, 2), (9, 2), (2, 5)]
        futures = [batcher.submit(zeros(*shape)) for shape in shapes]
        assert [future.result(60)["y"].shape for future in futures[:4]] == shapes[:4]
        assert batcher.stats() == {"requests": 4, "rows": 16, "batches": 3, "queued": 1}
        assert not futures[4].done()
    assert batcher.stats() == {"requests": 5, "rows": 18, "batches": 4, "queued": 0}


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
    with Batcher(negation(), max_wait_ms=LONG_MS) as batcher:
        future = batcher.submit(request := zeros(1))
        request["x"] += 1
    assert future.result()["y"] == 0


def test_a_full_queue_holds_callers_back_and_closing_answers_the_rest():
    batcher = Batcher(negation(), max_wait_ms=LONG_MS, max_queued=3)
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
    assert served(batcher) == (3, 1)


def test_a_closed_session_fails_each_request():
    with Batcher(session := negation()) as batcher:
        session.close()
        with pytest.raises(Error, match="the session is closed"):
            batcher.run(zeros(1))


def test_one_that_is_dropped_ends_its_threads():
    before = set(threading.enumerate())
    future = Batcher(negation(), max_wait_ms=LONG_MS).submit(zeros(2))
    gc.collect()
    assert future.result(60)["y"].shape == (2, 1)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("assume", [False, True])
@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("float[1,4] x", "y = Relu(x)", "'x' has a first size that is fixed at 1"),
        ("float[n,4] x, float s", "y = Mul(x, s)", "'s' is a scalar"),
        ("float[n,4] x", "y = Transpose(x)", "output 'y' .* has them on axis 1"),
        ("float[n,4] x", "y = Concat<axis=0>(x, x)", "output 'y' .* has no axis"),
        ("float[n,m] x", "top = ReduceMax(x) y = Div(x, top)", "node 'ReduceMax_0'"),
        ("float[n,4] x", "y, s, z = DynamicQuantizeLinear(x)", "one scale from all the rows"),
    ],
)
def test_a_model_whose_rows_are_not_independent_is_refused(inputs, body, reason, assume):
    with pytest.raises(InputError, match=f"not an independent batch: .*{reason}") as refusal:
        Batcher(Session(parse(inputs, body), device="cpu"), assume_independent=assume)
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


def test_requests_run_one_at_a_time_where_nothing_is_shown():
    shapes = [(1, 1), (1, 1), (2, 3)]
    with pytest.warns(RuntimeWarning, match="node 'RandomUniformLike_0'") as warned:
        batcher = Batcher(noisy(), max_wait_ms=LONG_MS)
    assert [each.filename for each in warned] == [__file__]
    with batcher, warnings.catch_warnings(action="error"):
        futures = [batcher.submit(zeros(*shape)) for shape in shapes]
        assert [future.result(60)["y"].shape for future in futures] == shapes
    assert served(batcher) == (3, 3)


@pytest.mark.filterwarnings("error")
def test_a_caller_may_vouch_for_what_is_not_shown():
    with Batcher(noisy(), max_wait_ms=LONG_MS, assume_independent=True) as batcher:
        for _ in range(3):
            batcher.submit(zeros(1))
    assert served(batcher) == (3, 1)


@pytest.mark.parametrize("assume", [False, True])
@pytest.mark.filterwarnings("ignore:requests run one at a time")
def test_outputs_that_are_not_rows_go_whole_to_their_request(assume):
    model = parse("float[n,1,1,2] x", "y = NonZero(x)")
    requests = [{"x": np.float32([[[[n, 1]]]])} for n in range(3)]
    with Batcher(Session(model, device="cpu"), 3, LONG_MS, assume_independent=assume) as batcher:
        futures = [*map(batcher.submit, requests)]
    assert_answers(model, requests, [future.result() for future in futures])


@pytest.mark.filterwarnings("error")
def test_each_size_of_request_gets_its_own_verdict():
    body = """m = Shape<start=1>(x) wide = Greater(m, limit) r = Reshape(x, pairs)
        y = If<then_branch=a () => (p) { p = Softmax<axis=0>(r) },
               else_branch=b () => (q) { q = Softmax<axis=1>(r) }>(wide)"""
    model = parse("float[n,m] x", body, limit=[40], pairs=[0, -1, 2])
    with Batcher(Session(model, device="cpu"), max_wait_ms=LONG_MS) as batcher:
        *narrow, wide, odd = (batcher.submit(zeros(1, width)) for width in (6, 6, 42, 7))
    assert_answers(model, [zeros(1, 6)] * 2, [future.result() for future in narrow])
    assert isinstance(wide.exception(), InputError) and "Softmax" in str(wide.exception())
    assert "cannot be reshaped" in str(odd.exception())
    assert served(batcher) == (3, 2)


def test_a_request_whose_index_would_reach_another_runs_alone(placement):
    body = """sizes = Shape(x) n = Gather(sizes, zero) length = Gather(sizes, one)
        rows = Range(zero, n, one) starts = Mul(rows, length)
        count = ReduceSum<keepdims=0>(mask, second) last = Sub(count, one) at = Add(starts, last)
        flat = Flatten<axis=2>(x) y = Gather(flat, at)"""
    model = parse("float[n,t,4] x, int64[n,t] mask", body, zero=0, one=1, second=[1])
    random, masks = np.random.default_rng(0), [[1, 1, 0], [0, 0, 0], [1, 1, 1], [1, 0, 0]]
    requests = [{"x": random.random((1, 3, 4), "f"), "mask": np.int64([m])} for m in masks]
    with Session(model, **placement) as session, Batcher(session, 8, LONG_MS) as batcher:
        futures = [*map(batcher.submit, requests)]
    assert_answers(model, requests, [future.result() for future in futures])
    assert served(batcher) == (4, 2)


@pytest.mark.parametrize("ask", ["submit", "run", "result"])
def test_callbacks_may_ask_again_while_the_queue_is_full(ask):
    answers = queue.SimpleQueue()

    def again(first):
        request = {"x": first.result()["y"]}
        if ask == "submit":
            batcher.submit(request).add_done_callback(lambda second: answers.put(second.result()))
        else:
            answers.put(batcher.run(request) if ask == "run" else batcher.submit(request).result())

    with Batcher(negation(), max_batch=2, max_wait_ms=0, max_queued=2) as batcher:
        for n in range(200):
            batcher.submit({"x": np.float32([[n]])}).add_done_callback(again)
        assert sorted(answers.get(timeout=60)["y"].item() for _ in range(200)) == [*range(200)]


def test_a_callback_may_close_the_batcher_or_fail():
    batcher, seen = Batcher(negation(), max_batch=2, max_wait_ms=LONG_MS), queue.SimpleQueue()
    first, waiting = batcher.submit(zeros(1)), batcher.submit(zeros(1, 9000))
    first.add_done_callback(lambda _: sys.exit())
    first.add_done_callback(lambda _: seen.put((batcher.close(), waiting.done())))
    batcher.submit(zeros(1))
    assert seen.get(timeout=60) == (None, True)


def test_closing_waits_for_callbacks():
    called = []
    with Batcher(negation(), max_wait_ms=LONG_MS) as batcher:
        (future := batcher.submit(zeros(1))).add_done_callback(called.append)
    assert called == [future]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_answer_or_an_error(device):
    def ask():
        if device == "cpu":
            assert batcher.run({"x": np.float32([[2]])})["y"] == -2
            assert served(batcher) == (1, 1)
        else:
            with pytest.raises(DeviceError, match="does not survive a fork"):
                batcher.run(zeros(1))
        batcher.close()

    with negation(device=device) as session, Batcher(session) as batcher:
        batcher.run(zeros(1))
        child = multiprocessing.get_context("fork").Process(target=ask, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        assert batcher.run({"x": np.float32([[3]])})["y"] == -3


def test_large_rows_get_smaller_batches():
    model = parse("uint8[n,m] x", "y = Slice(x, zero, one, one)", zero=[0], one=[1])
    request = {"x": np.ones((1, 60 << 20), np.uint8)}
    with Batcher(Session(model, device="cpu"), max_wait_ms=LONG_MS) as batcher:
        futures = [batcher.submit(request) for _ in range(2)]
        assert [future.result(60)["y"].tolist() for future in futures] == [[[1]]] * 2
    assert served(batcher) == (2, 1)


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_batch": 0},
        {"max_batch": 2.5},
        {"max_wait_ms": -1},
        {"max_queued": None},
        {"assume_independent": "no"},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(InputError, match=f"{min(arguments)} is"):
        Batcher(negation(), **arguments)
