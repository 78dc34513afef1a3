"""Each runs in a process of its own, since a failure can trouble whatever shares one."""

import sys

import pytest

from tests.support import ROOT, call

WAITS_FOR_THE_DEVICE = """
import faulthandler, sys, threading
faulthandler.enable()
import numpy as np, onnx2cudnn
from onnx2cudnn._device.driver import cu
from onnx2cudnn._device.gpu import open_gpu
from tests import inspection
from tests.support import parse, relative_error

body = '''c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c) g = Conv<group=4>(r, grouped) s = Sigmoid(g)
    f = Reshape(s, rows) t = Transpose<perm=[2,0,1]>(f) m = MatMul(t, v)
    y = LSTM<hidden_size=32, direction="bidirectional">(m, inner, recurrent)'''
weights = '''float[32,8,3,3] w, float[32] b, float[32,8,1,1] grouped, float[32,64] v,
    float[2,128,64] inner, float[2,128,32] recurrent'''
model, random = parse("float[n,8,4,4] x", body, weights=weights, rows=[0, 0, -1]), np.random.default_rng(0)
images = [random.random((batch, 8, 4, 4), np.float32) for batch in (1, 3, 4)]
expected = [onnx2cudnn.Session(model, device="cpu").run({"x": x})["y"] for x in images]
outcomes, stop = set(), threading.Event()

def wait_for_the_device():  # what torch.cuda.synchronize() does
    with open_gpu(0):
        while not stop.is_set():
            outcomes.add(cu.cuCtxSynchronize()[0].name)

thread = threading.Thread(target=wait_for_the_device)
thread.start()
sys.setswitchinterval(1e-5)
try:
    for _ in range(3):
        with onnx2cudnn.Session(model, precision=sys.argv[1], prefer=sys.argv[2], device="cuda") as session:
            for x, y in zip(images, expected):
                for _ in range(5):
                    assert relative_error(session.run({"x": x})["y"], y) < 0.01
            context = inspection.context_of(session)
            with context.device:
                assert any(context.binding(x).graph for x in inspection.variants(session))
finally:
    stop.set()
    thread.join()
print(*outcomes)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("options", [("fp16", "fastest"), ("fp32", "fastest"), ("fp16", "cudnn")])
def test_a_thread_that_waits_for_the_whole_device_is_not_disturbed(options):
    printed = call(sys.executable, "-c", WAITS_FOR_THE_DEVICE, *options, cwd=ROOT, timeout=200)
    assert printed == "CUDA_SUCCESS\n"


IMPORT_AT_ONCE = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import onnx2cudnn

names = ["Batcher", "DeviceArray", "Report", "Session", "State", "TensorInfo"]
start = threading.Barrier(len(names))
sys.setswitchinterval(1e-5)

def look_up(name):
    start.wait()
    return getattr(onnx2cudnn, name).__name__

with ThreadPoolExecutor(len(names)) as threads:
    print(list(threads.map(look_up, names)) == names)
"""


def test_threads_may_be_the_first_to_use_each_public_name():
    assert call(sys.executable, "-c", IMPORT_AT_ONCE, cwd=ROOT) == "True\n"


OPEN_AT_ONCE = """
import threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from onnx2cudnn import Session
from onnx2cudnn._api.internals import context_of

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


@pytest.mark.gpu
def test_threads_that_open_the_gpu_at_once_share_it():
    assert call(sys.executable, "-c", OPEN_AT_ONCE, timeout=200) == "8\n"
