"""Selection, linking, promotion and CUDA graphs, on the recording device."""

import gc
import threading

import numpy as np
import pytest

from onnx2cudnn import DeviceError
from onnx2cudnn._backends.effort import EFFORTS, GENERIC
from onnx2cudnn._ir.graph import Node
from onnx2cudnn._ir.types import FLOAT32, TensorType
from onnx2cudnn._plan import memory
from onnx2cudnn._plan.offsets import plan_offsets
from onnx2cudnn._program.launch import Span
from onnx2cudnn._runtime.devices.recording import Hazard, RecordingDevice
from onnx2cudnn._runtime.programs.policy import HOT_RUNS
from tests.inspection import address_of
from tests.runtime.recording import Recorder
from tests.support import DIGITS, parse

RESIDUAL = parse(
    "float[n,32,16,16] x",
    "a = Conv(x, w) r = Relu(a) c = Conv(r, v) d = Conv(c, w) s = Add(d, a) y = Conv(s, v)",
    weights="float[32,32,1,1] w, float[32,32,1,1] v",
)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path))


def test_a_first_shape_is_tuned_and_a_later_one_once_it_is_hot():
    recorder = Recorder(DIGITS, precision="fp16")
    first = recorder.run(image=(1, 1, 8, 8))
    assert recorder.variant(image=(1, 1, 8, 8)).effort is EFFORTS["quick"]
    assert first["time"] and first["upload"] and not first["graph"]
    steps = first["launch"]
    assert recorder.run(image=(1, 1, 8, 8)) == {"graph": 1, "replay": 1, "launch": steps}
    assert recorder.run(image=(1, 1, 8, 8)) == {"replay": 1, "launch": steps}

    runs = [recorder.run(image=(5, 1, 8, 8)) for _ in range(HOT_RUNS)]
    assert recorder.variant(image=(5, 1, 8, 8)).effort is GENERIC
    assert not any(events["time"] for events in runs)
    assert [events["graph"] for events in runs] == [0, 0, 1] + [0] * (HOT_RUNS - 3)

    timed = 0
    while recorder.engine.is_tuning:
        timed += recorder.run(image=(5, 1, 8, 8))["time"]
    assert timed and recorder.variant(image=(5, 1, 8, 8)).effort is EFFORTS["quick"]
    assert recorder.run(image=(5, 1, 8, 8))["graph"] == 1
    # The second shape moved the arena, so the first is bound again, with a new graph.
    again = [recorder.run(image=(1, 1, 8, 8)) for _ in range(2)]
    assert again == [{"launch": steps}, {"graph": 1, "replay": 1, "launch": steps}]


class SlowToCompile(RecordingDevice):
    """Once `may_compile` is cleared, no kernel loads until it is set again."""

    def __init__(self):
        super().__init__()
        self.may_compile, self.is_compiling = threading.Event(), threading.Event()
        self.may_compile.set()

    def load(self, kernel):
        self.is_compiling.set()
        assert self.may_compile.wait(60)


def hot_and_still_compiling():
    recorder = Recorder(RESIDUAL, SlowToCompile(), precision="fp16")
    for batch in (1, *[5] * HOT_RUNS):
        recorder.run(x=(batch, 32, 16, 16))
    recorder.device.may_compile.clear()
    recorder.device.is_compiling.clear()
    while not recorder.device.is_compiling.is_set():
        recorder.run(x=(5, 32, 16, 16))
    return recorder


def test_no_run_waits_for_a_hot_shape_to_compile():
    recorder = hot_and_still_compiling()
    assert all(recorder.run(x=(5, 32, 16, 16))["replay"] for _ in range(50))
    assert recorder.variant(x=(5, 32, 16, 16)).template
    recorder.device.may_compile.set()
    while recorder.engine.is_tuning:
        recorder.run(x=(5, 32, 16, 16))
    assert not recorder.variant(x=(5, 32, 16, 16)).template


def test_closing_while_tuning_leaves_no_thread():
    before = set(threading.enumerate())
    recorder = hot_and_still_compiling()
    recorder.device.may_compile.set()
    recorder.engine.close()
    assert set(threading.enumerate()) <= before


def test_a_branch_that_a_later_run_reaches_is_not_tuned_for_it():
    body = """y = If(flag) <then_branch = a () => (float[?,?] u) { u = Neg(x) },
        else_branch = b () => (float[?,?] v) { v = MatMul(x, w) }>"""
    model = parse("float[64,64] x, bool flag", body, weights="float[64,64] w")
    first, later = (Recorder(model, precision="fp16") for _ in range(2))
    later.run(x=(64, 64), flag=np.array(True))
    assert not later.run(x=(64, 64), flag=np.array(False))["time"]
    assert first.run(x=(64, 64), flag=np.array(False))["time"]


def test_a_shape_that_comes_seldom_is_never_tuned():
    recorder = Recorder(RESIDUAL, precision="fp16")
    for _ in range(HOT_RUNS + 4):
        for _ in range(20):
            recorder.run(x=(1, 32, 16, 16))
        assert not recorder.run(x=(2, 32, 16, 16))["time"]


def test_more_shapes_leave_no_more_graphs_behind():
    def nodes():
        gc.collect()
        return sum(type(x) is Node for x in gc.get_objects())

    recorder = Recorder(DIGITS, precision="fp16")
    for batch in (1, 2):
        recorder.run(image=(batch, 1, 8, 8))
    before = nodes()
    for batch in range(3, 40):
        recorder.run(image=(batch, 1, 8, 8))
    assert nodes() <= before


@pytest.mark.parametrize(
    "mistake",
    [
        lambda lives: [life._replace(last=life.first) for life in lives],
        lambda lives: [life._replace(last=min(life.last, life.first + 1)) for life in lives],
        lambda lives: [life._replace(nbytes=life.nbytes // 2) for life in lives],
    ],
    ids=["freed when written", "a skip connection freed early", "too small"],
)
def test_a_mistake_in_the_memory_plan_is_caught(monkeypatch, mistake):
    Recorder(RESIDUAL, precision="fp16").run(x=(2, 32, 16, 16))

    def mistaken(lifetimes):
        return plan_offsets(mistake(lifetimes))[0], 1 << 30

    monkeypatch.setattr(memory, "plan_offsets", mistaken)
    with pytest.raises(Hazard, match=r"reads \d+ bytes at offset \d+ that were"):
        Recorder(RESIDUAL, precision="fp16").run(x=(2, 32, 16, 16))


def test_a_result_takes_the_place_of_a_spent_residual():
    recorder = Recorder(RESIDUAL, precision="fp16")
    recorder.run(x=(64, 32, 16, 16))
    launches = recorder.events("launch")
    assert sum(x.writes[0].start in [span.start for span in x.reads] for x in launches) == 1


def test_steps_that_overflow_the_cache_alternate_in_direction():
    recorder = Recorder(RESIDUAL, precision="fp16")
    recorder.run(x=(1024, 32, 16, 16))
    directions = [launch.backwards for launch in recorder.events("launch")]
    assert directions == [step % 2 == 1 for step in range(len(directions))]


def test_a_split_norm_ends_where_it_began():
    body = "a = Conv(x, w) n = InstanceNormalization(a, g, g) y = Conv(n, w)"
    model = parse("float[1,32,1024,1024] x", body, weights="float[32,32,1,1] w, float[32] g")
    recorder = Recorder(model, precision="fp16", tune="off")
    recorder.run(x=(1, 32, 1024, 1024))
    directions = [launch.backwards for launch in recorder.events("launch")]
    assert directions == [False, True, False, False]  # a copy, and then the three


class FixedAddresses(RecordingDevice):
    """As a caching allocator does, it gives results the same memory on every run."""

    def __init__(self):
        super().__init__()
        self.tensors = {}

    def allocate(self, type):
        return self.tensors.setdefault(type, super().allocate(type))


def test_tensors_that_keep_their_addresses_get_a_graph_of_their_own():
    model = parse(
        "float[4,8] x", "e = Exp(x) y = ReduceSum(e) a, b = Split<num_outputs=2>(e)", "y b"
    )
    recorder = Recorder(model, FixedAddresses())
    device = recorder.device
    x = device.allocate(TensorType(FLOAT32, (4, 8)))
    filled = device.upload(np.zeros((4, 8), np.float32))
    device.read([(Span(filled.address, filled.address, filled.nbytes, 0), x)])
    for _ in range(5):
        y, _ = recorder.run_on_device(x=x)
    launches = recorder.events("launch")
    assert len(recorder.context.binding(recorder.variant(x=(4, 8))).graphs_in_place) == 1
    assert launches[0].reads[0].address == address_of(x)
    assert address_of(y) in [launch.writes[0].address for launch in launches]


def test_constants_of_earlier_shapes_make_room_for_a_new_one():
    body = "s = Shape(x) n = Squeeze(s) r = Range(zero, n, one) f = Cast<to=1>(r) y = Add(x, f)"
    model = parse("float[n] x", body, zero=0, one=1)
    recorder = Recorder(model, RecordingDevice(memory_bytes=48 << 20))
    for length in [*range(1 << 20, (1 << 20) + 12), 1 << 20]:
        assert recorder.run(x=(length,))["launch"] == 1
    with pytest.raises(DeviceError, match="out of device memory"):
        recorder.run(x=(1 << 24,))
    assert recorder.run(x=(1 << 20,))["launch"] == 1


def test_closing_frees_everything():
    recorder = Recorder(DIGITS, precision="fp16")
    recorder.run(image=(1, 1, 8, 8))
    recorder.context.close()
    recorder.engine.close()
    assert recorder.device.used_bytes == 0


def test_a_loop_body_gets_a_graph_and_its_rows_are_stacked():
    body = """last, y = Loop(trips, "", x) <body = b (int64 i, bool c, float[4] s) => (bool k, float[4] t, float[4] row) {
        k = Identity(c) t = Tanh(s) row = Neg(t) }>"""
    events = Recorder(parse("float[4] x", body, "last y", trips=6)).run(x=(4,))
    assert (events["graph"], events["replay"]) == (1, 5)


def test_a_bucket_copies_only_what_a_plan_for_its_capacity_touches():
    model = parse(
        "float[n,1024] x", "e = Softmax(x) y = MatMul(e, w)", weights="float[1024,1024] w"
    )
    recorder = Recorder(model)
    recorder.prepare({"x": [(1025, 1536), (1024, 1024)]})
    x = recorder.device.stack([np.zeros(1024, "f")] * 1100)
    for _ in range(3):
        before = recorder.device.copied_bytes
        recorder.run_on_device(x=x)
    assert recorder.device.copied_bytes - before < 1024  # its table of sizes
    assert next(iter(recorder.engine.variants)).linked.replaceable == [True, False]
