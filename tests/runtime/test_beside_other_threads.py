"""Each runs in a process of its own, since a spoilt capture can trouble whatever shares one."""

import sys

import pytest

from tests.support import call

pytestmark = pytest.mark.gpu

WAITS_FOR_THE_DEVICE = """
import faulthandler, sys, threading, time
faulthandler.enable()
import numpy as np, onnx2cudnn
from onnx2cudnn._device.driver import cu
from onnx2cudnn._device.gpu import open_gpu

model, random = "models/digits.onnx", np.random.default_rng(0)
images = [random.random((batch, 1, 8, 8), np.float32) for batch in (1, 2, 3, 4, 5, 6)]
expected = [onnx2cudnn.Session(model, device="cpu").run({"image": x})["logits"] for x in images]
spoilt, stop = [], threading.Event()

def wait_for_the_device():  # what torch.cuda.synchronize() does
    with open_gpu(0):
        while not stop.is_set():
            spoilt.extend(filter(None, cu.cuCtxSynchronize()))
            time.sleep(1e-4)

thread = threading.Thread(target=wait_for_the_device)
thread.start()
sys.setswitchinterval(1e-5)
try:
    while not spoilt:  # the other thread may miss every capture of one session
        with onnx2cudnn.Session(model, precision=sys.argv[1], prefer=sys.argv[2], device="cuda") as session:
            for x, y in zip(images, expected):
                for _ in range(12):
                    assert abs(session.run({"image": x})["logits"] - y).max() < 0.1
finally:
    stop.set()
    thread.join()
print(len(spoilt))
"""


@pytest.mark.parametrize("options", [("fp16", "fastest"), ("tf32", "fastest"), ("fp16", "cudnn")])
def test_runs_survive_a_thread_that_waits_for_the_whole_device(options):
    assert int(call(sys.executable, "-c", WAITS_FOR_THE_DEVICE, *options, timeout=200)) > 0


OPEN_AT_ONCE = """
import threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from onnx2cudnn import Session
from onnx2cudnn._session import context_of

start = threading.Barrier(8)

def read(_):
    start.wait()
    with Session("models/digits.onnx", device="cuda", tune="off") as session:
        digits = [session.run({"image": np.load("models/digit.npy")})["logits"].argmax() for _ in range(4)]
        return digits[-1], context_of(session).device.gpu

with ThreadPoolExecutor(8) as threads:
    ((digit, _),) = set(threads.map(read, range(8)))
print(digit)
"""


def test_threads_that_open_the_gpu_at_once_share_it():
    assert call(sys.executable, "-c", OPEN_AT_ONCE, timeout=200) == "8\n"
