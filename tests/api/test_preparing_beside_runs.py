import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from onnx2cudnn import Session
from tests.support import assert_close, onnxruntime_session, parse

LAYERS = 150
MODEL = parse(
    "float[n,16] x0",
    " ".join(f"h{n} = MatMul(x{n}, w) x{n + 1} = Tanh(h{n})" for n in range(LAYERS)),
    f"x{LAYERS}",
    w=np.eye(16, dtype="f"),
)
INPUTS = {"x0": np.random.default_rng(0).standard_normal((2, 16), "f")}
RANGES = {"x0": ((1, 48), 16)}


def test_runs_go_on(placement):
    expected = onnxruntime_session(MODEL).run(None, INPUTS)
    with Session(MODEL, tune="off", **placement) as session, ThreadPoolExecutor(1) as thread:
        session.run(INPUTS)
        preparing, runs = thread.submit(session.prepare, RANGES), 0
        while not preparing.done():
            assert_close(list(session.run(INPUTS).values()), expected, 5e-2)
            runs += preparing.running()
        preparing.result()
    assert runs > 3


def test_closing_waits_for_it():
    session, began = Session(MODEL, device="cpu"), threading.Event()

    def prepare():
        began.set()
        session.prepare(RANGES)

    with ThreadPoolExecutor(1) as thread:
        preparing = thread.submit(prepare)
        began.wait()
        session.run(INPUTS)  # in one of its pauses
        session.close()
    assert preparing.exception() is None
