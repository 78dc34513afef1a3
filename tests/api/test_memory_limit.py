import pickle
import re

import numpy as np
import pytest

from onnx2cudnn import DeviceError, InputError, Session
from tests import offline
from tests.inspection import held_bytes
from tests.support import DIGITS, assert_close, invoke, onnxruntime_session, parse

MODEL = parse(
    "float[n,256] x",
    "h = MatMul(x, w) r = Relu(h) y = MatMul(r, v)",
    weights="float[256,1024] w, float[1024,256] v",
)
LIMIT = 12 << 20
FOR_CUDNN = 72 << 20  # 32 MiB of workspace, two handles, and a limit leaves a part for code


def rows(count):
    return {"x": np.random.default_rng(count).standard_normal((count, 256), "f")}


def check_run(session, count):
    expected = onnxruntime_session(MODEL).run(None, rows(count))
    assert_close(list(session.run(rows(count)).values()), expected, 2e-3)


def test_changing_shapes_stay_within_it(placement):
    asks_cudnn = placement["prefer"] == "cudnn" or not offline.card.has_wgmma
    limit = LIMIT + (FOR_CUDNN if asks_cudnn else 0)
    with Session(MODEL, memory_limit=limit, **placement) as session:
        for count in (5, 700, 3, 1000, 64, 64, 64, 900):
            check_run(session, count)
            assert 2 << 20 < held_bytes(session) <= limit
    assert held_bytes(session) == 0


@pytest.mark.gpu
def test_cudnns_handles_count():
    options = {"device": "cuda", "prefer": "cudnn", "tune": "off"}
    with (
        Session(MODEL, **options) as free,
        Session(MODEL, memory_limit=128 << 20, **options) as held,
    ):
        for session in (free, held):
            check_run(session, 64)
        assert held_bytes(held) - held_bytes(free) >= 16 << 20


def test_what_cannot_fit_says_how_much_it_needs_and_the_session_goes_on(device):
    with Session(MODEL, device=device, tune="off", memory_limit=LIMIT) as session:
        with pytest.raises(DeviceError, match=f"memory_limit is {LIMIT:,}") as refusal:
            session.run(rows(8000))
        check_run(session, 10)
    needed = int(re.search("at least ([0-9,]+) bytes", str(refusal.value))[1].replace(",", ""))
    with Session(MODEL, device=device, tune="off", memory_limit=needed) as session:
        check_run(session, 8000)


def test_the_constants_of_other_programs_make_room(device):
    weights = "float[256,4096] w, float[256,4096] v"
    model = parse("float[2,256] x", "y = MatMul(x, w) z = MatMul(x, v)", "y z", weights=weights)
    with Session(model, device=device, memory_limit=7 << 20, tune="off") as session:
        for name in "yzy":
            expected = onnxruntime_session(model).run([name], rows(2))
            assert_close(list(session.run(rows(2), only=[name]).values()), expected, 2e-3)


def test_a_pickle_keeps_it():
    session = pickle.loads(pickle.dumps(Session(MODEL, device="cpu", memory_limit=1000)))
    with pytest.raises(DeviceError, match="memory_limit is 1,000"):
        session.run(rows(1))


@pytest.mark.parametrize("limit", [0, -1, 1.5, "4GiB", True])
def test_it_is_a_number_of_bytes(limit):
    with pytest.raises(InputError, match="whole number of bytes"):
        Session(MODEL, device="cpu", memory_limit=limit)


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("4GiB", 0, "logits"),
        ("1.5 KiB", 1, "memory_limit is 1,536"),
        ("2kB", 1, "memory_limit is 2,000"),
        ("999", 1, "memory_limit is 999"),
        ("much", 2, "such as 4GiB"),
    ],
)
def test_the_flag(text, status, message):
    result = invoke("run", DIGITS, "--device", "cpu", "--memory-limit", text)
    assert result.exit_code == status and message in result.output
