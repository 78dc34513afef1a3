from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnx2cudnn
from onnx2cudnn import DeviceError, InputError, Session
from tests import inspection
from tests.support import (
    DIGITS,
    ROOT,
    TOLERANCES,
    assert_close,
    has_gpu,
    onnxruntime_session,
    parse,
)

DIGIT = np.load(ROOT / "models" / "digit.npy")
IMAGES = parse("float[batch,3,4,5] pixels", "y = Relu(pixels)")


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize("tune", ["off", "quick", "full"])
def test_the_sample_reads_its_digit(placement, precision, tune):
    with Session(DIGITS, precision=precision, tune=tune, **placement) as session:
        assert session.run({"image": DIGIT})["logits"].argmax() == 8


def test_shapes_come_and_go_and_come_back(placement):
    reference, random = onnxruntime_session(DIGITS), np.random.default_rng(0)
    with Session(DIGITS, precision="fp32", **placement) as session:
        for batch in [1, 7, 0, 300, 1, 300, *[7] * 20, 1]:
            inputs = {"image": random.random((batch, 1, 8, 8), np.float32)}
            expected = reference.run(None, inputs)[0] if batch else np.zeros((0, 10), np.float32)
            assert_close(session.run(inputs)["logits"], expected, 1e-5)


def test_a_second_shape_reuses_the_weights(device):
    with Session(DIGITS, device=device, precision="fp16") as session:
        for batch in (1, 2):
            session.run({"image": DIGIT.repeat(batch, 0)})
            session.report({"image": (batch, 1, 8, 8)})
        first, second = (program.weights() for program in inspection.programs(session))
    assert first and first == second


def test_a_shape_that_has_run_can_be_reported(device):
    with Session(DIGITS, device=device, precision="fp16") as session:
        for batch in (1, 5):
            session.run({"image": DIGIT.repeat(batch, 0)})
        steps = session.report({"image": (5, 1, 8, 8)}).to_dict()["partitions"]
    assert steps[-1]["shape"] == [5, 10]


def test_results_belong_to_the_caller(device):
    body = "y = Neg(x) z = Identity(y) c = Constant<value_floats=[1.0]>() s = Shape(x)"
    with Session(parse("float[2] x", body, "y z x c s"), device=device) as session:
        x = np.float32([1, 2])
        first = session.run({"x": x})
        assert list(first) == ["y", "z", "x", "c", "s"]
        for name in "zxcs":
            first[name] += 10
        second = session.run({"x": x * 2})
    assert (first["y"].tolist(), x.tolist()) == ([-1, -2], [1, 2])
    assert (second["c"].tolist(), second["s"].tolist()) == ([1], [2])


def test_a_repeated_run_still_checks_what_differs(device):
    model = parse("float[n] a, float[n] b", "z = Sub(a, b) y = Div(a, b)", "y z")
    a, b = np.float32([6, 8]), np.float32([2, 4])
    with Session(model, device=device) as session:
        for inputs in 3 * [{"a": a, "b": b}, {"b": b, "a": a}, {"a": a, "b": b.astype(">f8")}]:
            got = session.run(inputs)
            assert [(name, y.tolist()) for name, y in got.items()] == [("y", [3, 2]), ("z", [4, 4])]
        with pytest.raises(InputError, match="has type int32"):
            session.run({"a": a, "b": b.astype(np.int32)})


def test_results_go_to_the_callers_buffers(device):
    model = parse("float[2] x", "y = Neg(x) z = Abs(y) s = Shape(x)", "y z x s")
    buffers = {"s": np.zeros(1, np.int64), "x": np.zeros(2, "f"), "y": np.zeros(2, "f")}
    with Session(model, device=device) as session:
        for n in range(4):
            got = session.run({"x": np.float32([n, -1])}, outputs=buffers)
            assert all(got[name] is buffer for name, buffer in buffers.items())
            assert [y.tolist() for y in got.values()] == [[-n, 1], [n, 1], [n, -1], [2]]


MEMORY = np.arange(8, dtype=np.float32)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"w": MEMORY[2:4]}, "there is no output 'w'; the model gives 'y', 'z'"),
        (
            {"y": MEMORY[2:4], "z": MEMORY[4:7]},
            r"'z' is float32\[2\], and its buffer is float32\[3\]",
        ),
        ({"y": np.zeros(2)}, r"its buffer is float64\[2\]"),
        ({"y": MEMORY[4::2]}, "the buffer for output 'y': it must be contiguous"),
        ({"y": np.frombuffer(bytes(8), np.float32)}, "read-only"),
        ({"y": MEMORY[1:3]}, "shares memory with input 'x'"),
        ({"y": MEMORY[2:4], "z": MEMORY[3:5]}, "shares memory with the buffer for output 'y'"),
        ({"y": [0.0, 0.0]}, "must be a NumPy array or a tensor on the GPU"),
        ([MEMORY], "outputs must map names to buffers"),
    ],
)
def test_a_bad_buffer_is_refused_before_any_is_written(device, outputs, message):
    session = Session(parse("float[2] x", "y = Neg(x) z = Exp(x)", "y z"), device=device)
    with session, pytest.raises(InputError, match=message):
        session.run({"x": MEMORY[:2]}, outputs=outputs)
    assert MEMORY.tolist() == list(range(8))


def test_running_out_of_host_memory_is_an_error(device):
    with Session(parse("float[n] x", "y = Identity(x)"), device=device) as session:
        with pytest.raises(onnx2cudnn.Error, match="out of host memory: Unable to allocate"):
            session.run({"x": np.broadcast_to(np.float64(0), 1 << 46)})
        assert session.run({"x": [1.0]})["y"].tolist() == [1]


def test_the_cpu_has_no_streams():
    with pytest.raises(InputError, match="the session is on the CPU"):
        Session(IMAGES, device="cpu").run({"pixels": np.zeros((1, 3, 4, 5))}, stream=0)


@pytest.mark.parametrize(
    "arrange",
    [
        np.asarray,
        np.asfortranarray,
        lambda x: x[:, ::-1],
        lambda x: np.broadcast_to(x[:, :1], x.shape),
    ],
)
def test_large_arrays_arrive_whole(device, arrange):
    random = np.random.default_rng(0)
    with Session(
        parse("float[1,1031,1549] x", "y = Neg(x) z = ReduceMax(x)", "y z"), device=device
    ) as session:
        for _ in range(3):
            x = arrange(random.standard_normal((1, 1031, 1549), np.float32))
            y, z = session.run({"x": x}).values()
            assert np.array_equal(y, -x) and z.item() == x.max()


def test_threads_share_a_session(placement):
    random, reference = np.random.default_rng(0), onnxruntime_session(DIGITS)
    inputs = [{"image": random.random((1 + i % 3, 1, 8, 8), np.float32)} for i in range(200)]
    with Session(DIGITS, precision="fp16", **placement) as session, ThreadPoolExecutor(8) as pool:
        for fed, got in zip(inputs, pool.map(session.run, inputs), strict=True):
            assert_close(got["logits"], reference.run(None, fed)[0], TOLERANCES["fp16"])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "input 'pixels' is missing; the model takes 'pixels'"),
        ({"pixel": 0}, "did you mean 'pixels'"),
        (
            {"pixels": np.zeros((4, 5, 3))},
            r"takes \(batch, 3, 4, 5\)\n  it looks channels-last: try x.transpose",
        ),
        ({"pixels": np.zeros((3, 4, 5))}, r"try x\[None\]"),
        ({"pixels": np.zeros((1, 3, 4, 5), np.uint8)}, "has type uint8; the model takes float32"),
        ({"pixels": np.full((1, 3, 4, 5), 1e300)}, "do not fit in float32"),
        ({"pixels": [[1], [1, 2]]}, "is not an array"),
        (np.zeros(3), "must map names to arrays"),
    ],
)
def test_bad_inputs_say_what_to_do(inputs, message):
    with pytest.raises(InputError, match=message):
        Session(IMAGES, device="cpu").run(inputs)


def test_the_suggested_transpose_suits_the_rank():
    with pytest.raises(InputError, match=r"try x.transpose\(1, 0\)\[None\]"):
        Session(parse("float[1,4,9] x", "y = Neg(x)"), device="cpu").run({"x": np.zeros((9, 4))})


def test_an_index_out_of_range_is_an_error_that_passes(device):
    with Session(
        parse("int64[2] i", "y = Gather(table, i)", table=[5.0, 6.0, 7.0]), device=device
    ) as session:
        with pytest.raises(InputError, match="index 3 is out of range for an axis of size 3"):
            session.run({"i": [0, 3]})
        assert session.run({"i": np.int32([-3, 2])})["y"].tolist() == [5, 7]


@pytest.mark.parametrize("option", ["device", "precision", "tune", "prefer"])
def test_unknown_options(option):
    with pytest.raises(InputError, match=f"{option} is 'best'; choose from"):
        Session(IMAGES, **{option: "best"})


def test_use_after_close(device, tmp_path):
    session = Session(IMAGES, device=device)
    session.close()
    session.close()
    for use in (
        session.report,
        session.prepare,
        session.synchronize,
        session.__reduce__,
        lambda: session.run({}),
        lambda: session.save(tmp_path / "model.o2c"),
    ):
        with pytest.raises(onnx2cudnn.Error, match="closed"):
            use()


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_without_a_gpu():
    with pytest.raises(DeviceError, match="device 'cpu'"):
        Session(IMAGES, device="cuda")
    with pytest.warns(RuntimeWarning, match="running on the CPU") as warnings:
        assert Session(IMAGES).device == "cpu"
    assert len(warnings) == 1
