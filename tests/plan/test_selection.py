"""Contests between candidates, and choices that are kept, on the recording device."""

import threading

import numpy as np
import pytest

from onnx2cudnn import DeviceError
from onnx2cudnn._runtime.devices.recording import RecordingDevice
from tests.runtime.recording import Recorder
from tests.support import parse

GEMM = parse("float16[n,256] x", "m = MatMul(x, w) y = Relu(m)", weights="float16[256,256] w")
X = np.zeros((128, 256), np.float16)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path))


class Refusing(RecordingDevice):
    def __init__(self, refuses):
        super().__init__()
        self.refuses = refuses

    def load(self, kernel):
        if self.refuses(kernel):
            raise DeviceError("it uses too much shared memory")
        super().load(kernel)


def gemm_step(device=None, **options):
    recorder = Recorder(GEMM, device, precision="fp16", **options)
    recorder.run(x=X)
    return next(step for step in recorder.variant(x=X).program.steps if step.partition.anchor)


def test_a_variant_that_fails_is_dropped_and_named(tmp_path, monkeypatch):
    likeliest = gemm_step().plan.engine
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path / "another"))
    step = gemm_step(Refusing(lambda kernel: kernel.label == likeliest))
    assert step.plan.engine != likeliest and step.plan.engine.startswith("wgmma")
    assert (
        step.declined["gemm_wgmma"] == f"'{likeliest}' was dropped: it uses too much shared memory"
    )


@pytest.mark.parametrize("tune", ["off", "quick"])
def test_a_family_that_fails_gives_way_to_the_next(tune):
    model = parse("float16[128,256] x", "y = MatMul(x, w)", weights="float16[256,256] w")
    device = Refusing(lambda kernel: kernel.label.startswith("wgmma"))
    recorder = Recorder(model, device, precision="fp16", tune=tune)
    recorder.run(x=X)
    (step,) = recorder.variant(x=X).program.steps
    assert not step.plan.engine.startswith("wgmma") and "dropped" in step.declined["gemm_wgmma"]


def test_when_nothing_is_left_every_reason_is_given():
    with pytest.raises(
        DeviceError, match=r"(?s)nothing can run a matmul.*gemm_wgmma: .*too much shared"
    ):
        gemm_step(Refusing(lambda kernel: True))


def test_a_later_engine_takes_its_choices_from_the_disk_or_a_bundle(tmp_path, monkeypatch):
    first = Recorder(GEMM, precision="fp16")
    assert first.run(x=X)["time"]
    engines = [launch.plan.engine for launch in first.events("launch")]
    from_disk = Recorder(GEMM, precision="fp16")
    assert not from_disk.run(x=X)["time"]

    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path / "empty"))
    from_bundle = Recorder(GEMM, choices=first.engine.selector.saved.bundle(), precision="fp16")
    assert not from_bundle.run(x=X)["time"]
    for later in (from_disk, from_bundle):
        assert [launch.plan.engine for launch in later.events("launch")] == engines


def test_equal_partitions_are_built_once(tmp_path, monkeypatch):
    def loads(layers):
        monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path / str(layers)))
        body = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(layers))
        weights = ", ".join(f"float[64,64] w{i}" for i in range(layers))
        model = parse("float[32,64] t0", body, f"t{layers}", weights=weights)
        return Recorder(model, precision="fp16", tune="off").run(t0=(32, 64))["load"]

    assert loads(8) == loads(4)


def test_a_kernel_that_buckets_share_is_compiled_by_one_thread():
    class Watched(RecordingDevice):
        def load(self, kernel):
            loads.append((kernel.code, threading.current_thread()))

    loads = []
    Recorder(GEMM, Watched(), precision="fp16").prepare({"x": ((1, 2048), (256, 256))})
    side_by_side = [code for code, thread in loads if thread is not threading.current_thread()]
    assert len(loads) > len(side_by_side) == len({code for code, _ in loads})
