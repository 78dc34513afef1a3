"""A library's kernel starts while the one before it runs, and must not read what that has yet to write."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._device import memory
from onnx2cudnn._device.kernel import load_function
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.types import UINT8, TensorType
from onnx2cudnn._plan.barriers import read_early, steps_behind_barriers
from tests import inspection
from tests.quantising import quantised
from tests.runtime.recording import Recorder
from tests.support import assert_close, onnxruntime_session, parse, random_inputs

IMAGE, FILTER = "float[2,80,12,12] x", "float[80,80,1,1] w"


@pytest.mark.parametrize(
    ("between", "fenced"),
    [
        ("b = Identity(a)", True),
        ("b = Softmax<axis=1>(a)", True),  # which lets its successor start before it has waited
        ("b = Conv(a, w)", False),
    ],
)
def test_a_residual_that_is_still_in_flight_gets_a_barrier(between, fenced):
    body = f"a = Softmax<axis=1>(x) {between} c = Conv(b, w) s = Add(c, a) y = Sigmoid(s)"
    found = steps_behind_barriers(steps_of(parse(IMAGE, body, weights=FILTER)))
    assert [step.partition.kind for step in found] == ["conv"] * fenced


def steps_of(model):
    """Its steps, with each convolution left to a library."""
    recorder = Recorder(model, precision="fp16")
    recorder.run(x=(2, 80, 12, 12))
    steps = recorder.variant(x=(2, 80, 12, 12)).program.steps
    return [replace(x, backend="cudnn") if x.partition.kind == "conv" else x for x in steps]


@pytest.mark.parametrize("declared", [IMAGE, "float[n,80,h,w] x"], ids=["exact", "bucket"])
@pytest.mark.parametrize("form", ["float", "QDQ"])
def test_a_replayed_residual_is_that_of_its_own_run(placement, form, declared):
    body = "c = Conv(x, w) s = Add(c, x) r = Tanh(s) y = Conv(r, w)"
    model, random = parse(declared, body, weights=FILTER), np.random.default_rng(0)
    runs = [{"x": random.standard_normal((2, 80, 12, 12), np.float32)} for _ in range(6)]
    if form == "QDQ":
        model = quantised(model, form, runs, activation_type="QInt8", weight_type="QInt8")
    oracle = onnxruntime_session(model)
    with Session(model, precision="fp16", tune="off", **placement) as session:
        for inputs in runs:
            assert_close([session.run(inputs)["y"]], oracle.run(None, inputs), 2e-2)


LATE_WRITER = """
extern "C" __global__ void late_writer(char* to, const char* from, long long count) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long start = clock64(); clock64() - start < 1000000;) {}
  for (long long at = threadIdx.x; at < count; at += blockDim.x) to[at] = from[at];
}
"""
SCORES = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t)"
HEADS = "float[2,4,128,64] q, float[2,4,128,64] k, float[2,4,128,64] v"
CALLS = {
    "conv": (f"{IMAGE}, float[80,80,3,3] w", "y = Conv(x, w)"),
    "conv, compiled": (f"{IMAGE}, {FILTER}, float[2,80,12,12] r", "c = Conv(x, w) s = Add(c, r) y = Tanh(s)"),
    "transposed": (f"{IMAGE}, float[80,32,2,2] w", "c = ConvTranspose<strides=[2,2]>(x, w) y = Tanh(c)"),
    "pool": (f"{IMAGE}, {FILTER}", "c = Conv(x, w) p = MaxPool<kernel_shape=[3,3]>(c) y = Conv(p, w)"),
    "matmul": ("float[4,128,64] a, float[4,64,128] b", "y = MatMul(a, b)"),
    "matmul, compiled": ("float[128,256] a, float[256,64] b, float[128,64] r", "m = MatMul(a, b) s = Add(m, r) y = Tanh(s)"),
    "norm": ("float[128,768] x, float[128,768] r", "s = Add(x, r) y = LayerNormalization(s, g, g)"),
    "attention": (HEADS, f"{SCORES} p = Softmax(s) y = MatMul(p, v)"),
    "attention, masked": (f"{HEADS}, float[2,1,128,128] m", f"{SCORES} a = Add(s, m) p = Softmax(a) y = MatMul(p, v)"),
    "lstm": ("float[5,4,64] x, float[1,4,64] h", 'y = LSTM<hidden_size=64>(x, u, u, "", "", h, h)'),
}  # fmt: skip


def stale_reads(session, inputs):
    """Each library call's step with an input, and whether it reads that before it has waited."""
    context, (variant,) = inspection.context_of(session), inspection.variants(session)
    device, stream = context.device, context.device.stream
    writer = load_function(device.gpu, LATE_WRITER, "late_writer", 256, 0)

    def read(span):
        return memory.download(stream, span.start, TensorType(UINT8, (span.nbytes,))).tobytes()

    binding = context.binding(variant)
    for span, source in zip(binding.inputs, variant.segment.sources, strict=True):
        device.write(span, inputs[source.name])
    for step, launch in zip(variant.program.steps, binding.launches(), strict=True):
        (call := device.encode(launch._replace(barrier=False)))()
        expected = read(launch.writes[-1])
        for x, span in zip(step.partition.inputs, launch.reads, strict=True):
            if step.backend == "kernel" or isinstance(x.root, Weight):
                continue
            kept = device.upload(np.frombuffer(read(span), np.uint8))
            memory.fill(stream, span.start, 0, span.nbytes)
            late = writer.bind(stream, 1, [span.start, kept.address, span.nbytes])
            with closing(device.graph([late, call])) as graph:
                graph()
                yield step, x, read(launch.writes[-1]) != expected
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize("name", CALLS)
def test_libraries_wait_for_all_other_inputs(name, precision):
    model = parse(*CALLS[name], weights="float[768] g, float[1,256,64] u")
    inputs = random_inputs(model)
    with Session(model, device="cuda", precision=precision, prefer="cudnn", tune="off") as session:
        if not (device := inspection.context_of(session).device).target.has_dependent_launch:
            pytest.skip("its kernels never overlap")
        session.run(inputs)
        with device:
            found = list(stale_reads(session, inputs))
    assert found
    assert all(x in read_early(step.partition) for step, x, is_stale in found if is_stale)
