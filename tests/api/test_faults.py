"""Sessions under load, interrupts and forks."""

import gc
import inspect
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import onnx2cudnn
from onnx2cudnn import Session
from onnx2cudnn._runtime.programs.engine import _collector_paused
from tests.support import ROOT, assert_close, call, onnxruntime_session, parse


def python(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    return call(sys.executable, *arguments, env=environment, timeout=100)


def test_a_little_stress(placement):
    flags = "--runs=400", "--cycles=3", "--no-pytorch", "--no-leaks"
    printed = python("tools/stress.py", *(f"--{k}={v}" for k, v in placement.items()), *flags)
    assert printed.count(": 0 wrong") == 3


def test_threads_compile_at_once_and_leave_the_collector_running():
    model = parse("float[n,8] x", "m = MatMul(x, w) y = Softmax(m)", weights="float[8,8] w")
    xs = np.random.default_rng(0).standard_normal((40, 8), np.float32)
    (expected,) = onnxruntime_session(model).run(None, {"x": xs})
    sessions, interval = [Session(model, device="cpu") for _ in range(4)], sys.getswitchinterval()

    def run(turn):
        rows = 1 + turn // 4
        assert_close(sessions[turn % 4].run({"x": xs[:rows]})["y"], expected[:rows], 1e-5)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(run, range(160)))
    finally:
        sys.setswitchinterval(interval)
    assert gc.isenabled()


def test_one_compilation_ends_just_as_another_starts(monkeypatch):
    first, is_enabled = _collector_paused(), gc.isenabled
    first.__enter__()
    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", lambda: (is_enabled(), first.__exit__(None, None, None))[0])
        with _collector_paused():
            pass
    assert gc.isenabled()


def test_a_command_that_runs_out_of_memory(tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        file.truncate(1 << 40)
    script = f"""
import resource
from onnx2cudnn._cli import main
resource.setrlimit(resource.RLIMIT_DATA, (1 << 36, 1 << 36))
main(["run", "models/digits.onnx", "--device=cpu", "-i", "{file.name}"])"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "error: out of host memory\n")


@contextmanager
def interrupted_at_call(number):
    """Raises KeyboardInterrupt on that call of one of our functions. Gives what was raised."""
    calls, raised, tracer = itertools.count(), [], sys.gettrace()
    package = os.path.dirname(onnx2cudnn.__file__) + os.sep

    def trace(frame, *_):
        code = frame.f_code
        if code.co_filename.startswith(package) and not code.co_flags & inspect.CO_GENERATOR:
            if next(calls) >= number and not in_finaliser(frame):
                raise KeyboardInterrupt

    def in_finaliser(frame):  # where Python would swallow it
        return frame is not None and (
            frame.f_code.co_name == "__del__" or in_finaliser(frame.f_back)
        )

    sys.settrace(trace)
    try:
        yield raised
    except KeyboardInterrupt as interrupt:
        raised.append(interrupt.with_traceback(None))
    finally:
        sys.settrace(tracer)
        gc.enable()


@pytest.mark.parametrize("earlier_runs", [0, 1, 4], ids=["building", "making a graph", "running"])
def test_an_interrupt_leaves_the_session_usable(device, earlier_runs):
    model = parse("float[4,8] x", "m = MatMul(x, w) y = Softmax(m)", weights="float[8,8] w")
    xs = np.random.default_rng(0).standard_normal((2, 4, 8), np.float32)
    (expected,) = onnxruntime_session(model).run(None, {"x": xs[1]})
    number = 0
    while True:
        with Session(model, device=device, precision="fp32", tune="off") as session:
            for _ in range(earlier_runs):
                session.run({"x": xs[0]})
            with interrupted_at_call(number) as raised:
                session.run({"x": xs[0]})
            for _ in range(3):
                assert_close(session.run({"x": xs[1]})["y"], expected, 1e-5)
        if not raised:
            break
        number += 1 + number // 4
    assert number > 8


FORK = """
import os, sys, threading, numpy, onnx2cudnn
session = onnx2cudnn.Session("models/digits.onnx", device=sys.argv[1], tune="off")
def read():
    try:
        print(session.run({"image": numpy.load("models/digit.npy")})["logits"].argmax(), flush=True)
    except onnx2cudnn.DeviceError as error:
        print(error, flush=True)
read()
in_run, forked = threading.Event(), threading.Event()
class SlowInput:
    def __array__(self, *_, **__):
        in_run.set()
        forked.wait()
        return numpy.load("models/digit.npy")
threading.Thread(target=session.run, args=[{"image": SlowInput()}]).start()
in_run.wait()
if child := os.fork():
    forked.set()
    print(os.waitpid(child, 0)[1], flush=True)
read()
session.close()
"""


def test_use_after_a_fork(device):
    in_child = (
        "8"
        if device == "cpu"
        else "a GPU session does not survive a fork; use the 'spawn' start method"
    )
    assert python("-c", FORK, device).splitlines() == ["8", in_child, "0", "8"]
