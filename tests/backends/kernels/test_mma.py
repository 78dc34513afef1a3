"""The GEMM on mma.sync, which every GPU has: each of its forms, its prologue, and integers."""

import dataclasses
import itertools

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._backends.kernels.gemm import mma
from onnx2cudnn._backends.kernels.gemm.mma.tiling import Work
from onnx2cudnn._backends.kernels.gemm.problem import Problem
from onnx2cudnn._device.target import CARDS
from onnx2cudnn._runtime.devices.recording import RecordingDevice
from tests import inspection, offline
from tests.backends.kernels.test_quantised import E4M3, codes, product
from tests.backends.kernels.test_tensor_cores import PIPELINED, check_each, conv
from tests.runtime.recording import Recorder
from tests.support import (
    TOLERANCES,
    assert_close,
    check,
    dims,
    needs_fp8,
    onnxruntime_session,
    parse,
    random_inputs,
)

PROLOGUES = {
    "batch norm": "u = Mul(a, scale) p = Add(u, shift) r = Relu(p)",
    "some channels": "u = Slice(wide, from, to, one) p = Mul(u, scale) r = Relu(p)",
    "gate": "m = GlobalAveragePool(a) g = Sigmoid(m) r = Mul(a, g)",
}


def with_prologue(name, shape="2,16,106,107"):
    """A prologue fuses only where its tiles fill the GPU. This shape fills an RTX 5090."""
    body = f"""a = Conv(x, v) wide = Conv(x, other) t = GlobalMaxPool(a) h = GlobalMaxPool(wide)
    {PROLOGUES[name]} c = Conv(r, w, b) y = Relu(c) z = GlobalMaxPool(y) e = Tanh(y)"""
    weights = (
        "float[40,16,1,1] v, float[56,16,1,1] other, float[40,1,1] scale, float[40,1,1] shift, "
        "float[24,40,1,1] w, float[24] b"
    )
    bounds = {"from": [8], "to": [48], "one": [1]}
    return parse(f"float[{shape}] x", body, "t h z e", weights=weights, **bounds)


def every_form(tuned):
    """Tilings that differ in one feature or more. Few multiprocessors bring out the large ones."""
    chosen, seen = [], set()
    for count in (offline.card.multiprocessors, 2):
        work = mma.work_of(tuned, dataclasses.replace(offline.card, multiprocessors=count))
        for t in mma.tilings(work):
            features = {
                ("loads", t.patch > 0, t.stages > 2),
                ("parts", t.slices > 1, t.split > 1),
                ("epilogue", t.lanes, t.accumulators > 32),
            }
            if features - seen:
                seen |= features
                chosen.append(mma.generate(tuned, work, t))
    return chosen


FLOATS = {
    name: PIPELINED[name]
    for name in (
        *("ragged", "few rows", "residual", "padded", "strided", "line", "small image"),
        *("patches", "among other channels", "volume", "strided volume"),
    )
} | {"unpadded": conv("3,16,12,9", "16,16,2,5", "strides=[2,1]")}


@pytest.mark.parametrize("name", FLOATS)
def test_every_form_is_right(device, name):
    check_each(FLOATS[name], device, every_form)


@pytest.mark.parametrize("card", ["t4", "h100"])
def test_every_size_has_a_tiling(card):
    for m, n, k in itertools.product((1, 16, 33, 10**6), (8, 24, 128256), (4, 20, 4096)):
        assert mma.tilings(Work(Problem(m, n, k, k, k, m, m), CARDS[card]))


def test_an_infinity_in_a_patch_reaches_only_its_windows(device):
    model = PIPELINED["padded"]
    inputs = random_inputs(model)
    inputs["x"][1, 0, 0, 12] = np.inf
    answer = inputs, onnxruntime_session(model).run(None, inputs), TOLERANCES["fp16"]
    check_each(model, device, every_form, answer=answer)


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.uint8, 131)])
@pytest.mark.parametrize(
    "shapes", [((3, 70, 208), (208, 144)), ((2, 48, 15, 17), (80, 48, 3, 3), "pads=[1,1,1,1]")]
)
def test_every_form_sums_codes_exactly(device, shapes, dtype, zero):
    model, inputs = product(*shapes, ending="floats", dtype=dtype, zero=zero)
    answer = inputs, onnxruntime_session(model).run(None, inputs), 1e-5
    check_each(model, device, every_form, "tf32", answer=answer)


@needs_fp8
def test_every_form_in_fp8(device):
    model, inputs = product((70, 208), (208, 144), ending="floats", dtype=E4M3)
    with Session(model, device="cpu", precision="fp32") as session:
        answer = inputs, list(session.run(inputs).values()), 2e-3
    check_each(model, device, every_form, "tf32", answer=answer)


@pytest.mark.parametrize("name", PROLOGUES)
def test_every_form_takes_a_prologue(device, name):
    check_each(with_prologue(name), device, every_form, kinds=["prologue_conv"])


@pytest.mark.parametrize("name", PROLOGUES)
def test_a_prologue_is_fused_at_one_size_and_in_a_bucket(placement, name):
    model, on_cudnn = with_prologue(name, "n,16,96,97"), placement["prefer"] == "cudnn"
    oracle, random = onnxruntime_session(model), np.random.default_rng(0)
    for prepared, batches in ((3, [3]), ((5, 8), [8, 5, 7])):
        with Session(model, precision="fp16", **placement) as session:
            session.prepare({"x": (prepared, 16, 96, 97)})
            for batch in batches:
                inputs = {"x": random.standard_normal((batch, 16, 96, 97), np.float32)}
                got = list(session.run(inputs).values())
                assert_close(got, oracle.run(None, inputs), TOLERANCES["fp16"])
            steps = [x for each in inspection.built_programs(session) for x in each.steps]
        backends = {step.backend for step in steps if step.partition.kind == "prologue_conv"}
        if on_cudnn:
            assert backends == (set() if name == "gate" else {"cudnn"})
        else:
            assert backends == {"kernel"}


def test_cudnn_has_an_engine_for_a_prologue():
    model = with_prologue("batch norm")
    with Session(model, device="cpu", precision="fp16", prefer="cudnn") as session:
        entries = session.report().to_dict()["partitions"]
        offline.ask_cudnn(session)
    (entry,) = (each for each in entries if each["kind"] == "prologue_conv")
    assert entry["cudnn_graph"] == ["mul", "add", "relu", "conv", "add", "relu"]


def test_a_small_prologue_stays_apart():
    assert "mul add relu" in check(with_prologue("batch norm", "2,16,9,9"), "cpu", "fp16")


def multiplies_codes(steps):
    return [[x.dtype.itemsize for x in each.partition.anchor.inputs] for each in steps] == [[1, 1]]


def integer_results(model, placement, *feeds):
    """Checks each against ONNX Runtime, to the bit. Gives the products of the first."""
    oracle = onnxruntime_session(model)
    with Session(model, tune="off", **placement) as session:
        session.report({name: x.shape for name, x in feeds[0].items()})
        steps = [x for x in inspection.steps(session) if x.partition.kind in ("conv", "matmul")]
        for inputs in feeds:
            assert_close(list(session.run(inputs).values()), oracle.run(None, inputs), 0)
        if placement["device"] == "cpu":
            offline.compile_kernels(session)
    return steps


@pytest.mark.parametrize("types", ["uint8 uint8", "uint8 int8", "int8 int8"])
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(("terms", "columns"), [(64, 40), (37, 21)])
def test_matmul_integer_runs_in_8_bits(placement, types, is_constant, terms, columns):
    first, second = map(np.dtype, types.split())
    w = codes((terms, columns) if is_constant else (3, terms, columns), second, 1)
    constants = {"zx": first.type(9), "zw": second.type(77)} | ({"w": w} if is_constant else {})
    declared = f"{first}[3,rows,{terms}] x" + f", {second}[{dims(w.shape)}] w" * (not is_constant)
    model = parse(declared, "y = MatMulInteger(x, w, zx, zw)", **constants)
    feeds = [
        {"x": codes((3, rows, terms), first)} | ({} if is_constant else {"w": w})
        for rows in (50, 35, 41)
    ]
    assert multiplies_codes(integer_results(model, placement, *feeds))


@pytest.mark.parametrize("zero", [0, 131])
@pytest.mark.parametrize(("channels", "outputs"), [(32, 24), (5, 11)])
def test_conv_integer_runs_in_8_bits(placement, zero, channels, outputs):
    w = codes((outputs, channels, 3, 3), np.int8, 1)
    body = "y = ConvInteger<pads=[1,0,2,1], strides=[1,2]>(x, w, zx)"
    model = parse(f"uint8[n,{channels},h,w] x", body, w=w, zx=np.uint8(zero))
    feeds = [{"x": codes((n, channels, h, 14), np.uint8)} for n, h in ((2, 13), (3, 9), (4, 11))]
    assert multiplies_codes(integer_results(model, placement, *feeds))


def test_two_quantised_activations_are_multiplied_in_8_bits(placement):
    body = "t = Transpose<perm=[0,1,3,2]>(k) y = QLinearMatMul(q, s, zq, t, s, zk, sy, zq)"
    declared = "uint8[n,2,45,32] q, uint8[n,2,45,32] k"
    model = parse(declared, body, s=1 / 64, sy=1 / 4, zq=np.uint8(131), zk=np.uint8(120))
    shapes = ((n, 2, 45, 32) for n in (2, 5, 7))
    feeds = [{"q": codes(each, np.uint8), "k": codes(each, np.uint8, 1)} for each in shapes]
    assert multiplies_codes(integer_results(model, placement, *feeds))


@pytest.mark.parametrize("card", ["t4", "a100", "rtx4090", "rtx5090"])
def test_every_card_multiplies_codes_on_tensor_cores(card):
    model, inputs = product((2, 48, 15, 17), (80, 48, 3, 3), "pads=[1,1,1,1]", dtype=np.uint8)
    recorder = Recorder(model, RecordingDevice(CARDS[card]), tune="off")
    recorder.run(**inputs)
    (step,) = (x for x in recorder.variant(**inputs).program.steps if x.partition.kind == "conv")
    assert multiplies_codes([step]) and step.plan.engine.startswith("mma")
