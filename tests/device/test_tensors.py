"""Tensors and streams of PyTorch, CuPy and JAX."""

import os

import numpy as np
import pytest

from onnx2cudnn import DeviceArray, InputError, Session
from onnx2cudnn._api.internals import to_device
from tests import inspection
from tests.inspection import address_of
from tests.support import assert_close, onnxruntime_session, parse

pytestmark = pytest.mark.gpu
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

SIZE, RUNS = 1 << 18, 1000
DOUBLE = parse(f"float[{SIZE}] x", "y = Add(x, x)")
LOOKUP = parse("int64[2] i", "y = Gather(table, i)", table=[5.0, 6.0, 7.0])
BRIEFLY, LONG = 200_000, 1_500_000_000  # clock cycles for which a stream is held up


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def double():
    with Session(DOUBLE, device="cuda") as session:
        yield session


def test_tensors_stay_on_the_device(torch):
    x = torch.randn(3, 5, device="cuda")
    with Session(parse("float[3,5] x", "y = Neg(x)", "y x"), device="cuda") as session:
        outputs = session.run({"x": x})
        again = session.run({"x": outputs["y"]})["y"]
        with pytest.raises(InputError, match="has type float16"):
            session.run({"x": x.half()})
        with pytest.raises(InputError, match="input 'x': its type, complex64, is not supported"):
            session.run({"x": x.cfloat()})
    assert isinstance(outputs["y"], DeviceArray)
    assert torch.equal(torch.from_dlpack(outputs["y"]), -x)
    assert torch.from_dlpack(outputs["y"]).data_ptr() == address_of(outputs["y"])
    assert torch.from_dlpack(outputs["x"]).data_ptr() != x.data_ptr()
    np.testing.assert_array_equal(again.numpy(), x.cpu().numpy())


@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
def test_a_bucket_uses_large_tensors_in_place_and_stops_at_their_ends(torch, prefer):
    body = "e = Softmax(x) m = MatMul(e, w) y = Softmax(m) z = ReduceMax(x)"
    model = parse("float[n,1024] x", body, "y z", weights="float[1024,1024] w")
    memory = torch.empty(1536, 1024, device="cuda")
    with Session(model, device="cuda", precision="fp16", prefer=prefer) as session:
        session.prepare({"x": [(1025, 1536), 1024]})
        for rows in (*[1100] * 8, 1536, 1025, 1100):
            x = memory.fill_(torch.nan)[:rows].normal_(std=4)
            got = [torch.from_dlpack(y).cpu().numpy() for y in session.run({"x": x}).values()]
            assert_close(got, onnxruntime_session(model).run(None, {"x": x.cpu().numpy()}), 4e-3)
        assert (
            inspection.context_of(session).binding(inspection.variants(session)[0]).graphs_in_place
        )


def test_tensors_that_keep_their_addresses_are_used_in_place(torch):
    body = """y = Neg(x) flat = Flatten<axis=0>(y) a, b = Split<num_outputs=2>(y) z = Exp(b)
              view = Flatten<axis=2>(x) folded = Where(yes, w, x)"""
    x, w = torch.empty(4, 8, device="cuda"), torch.randn(4, 8)
    model = parse("float[4,8] x", body, "y flat b z view folded", yes=True, w=w.numpy())
    with Session(model, device="cuda") as session:
        for _ in range(12):
            got = session.run({"x": x.normal_()})
            expected = {"y": -x, "flat": -x.view(1, 32), "b": -x[2:], "z": (-x[2:]).exp()}
            expected |= {"view": x.view(32, 1), "folded": w}
            for name, y in expected.items():
                assert_close(got[name].numpy(), y.cpu().numpy(), 1e-6)
        (variant,) = inspection.variants(session)
        assert inspection.context_of(session).binding(variant).graphs_in_place


@pytest.mark.parametrize("waits", [True, False])
def test_pytorch_on_a_side_stream(torch, double, waits):
    """Every tensor is written late, read late, and dropped at once."""
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        for n in range(RUNS):
            torch.cuda._sleep(BRIEFLY)
            x = torch.full((SIZE,), float(n), device="cuda")
            y = torch.from_dlpack(double.run({"x": x}, stream=None if waits else side)["y"])
            x.fill_(-1)
            torch.cuda._sleep(BRIEFLY * (n % 2))
            wrong += (y != 2 * n).sum()
            del x, y
        assert wrong.item() == 0


@pytest.mark.parametrize("waits", [True, False])
def test_cupy_on_a_side_stream(double, waits):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as side:
        ballast, wrong = cupy.zeros(1 << 26, cupy.float32), cupy.zeros((), cupy.int64)
        for n in range(RUNS):
            ballast += 1
            x = cupy.full(SIZE, n, cupy.float32)
            y = cupy.from_dlpack(double.run({"x": x}, stream=None if waits else side)["y"])
            x.fill(-1)
            ballast += 1
            wrong += (y != 2 * n).sum()
            del x, y
        assert wrong.item() == 0


@pytest.mark.parametrize("stream", [None, 0])
def test_jax(double, stream):
    jnp = pytest.importorskip("jax.numpy")
    ballast, wrong = jnp.zeros(1 << 26), 0
    for n in range(RUNS):
        ballast += 1
        result = double.run({"x": ballast[:SIZE]}, stream=stream)["y"]
        y = jnp.from_dlpack(result)
        assert n or y.unsafe_buffer_pointer() == address_of(result)
        wrong += (y != 2 * (n + 1)).sum()
        del result, y
    assert wrong.item() == 0
    with pytest.raises(InputError, match="read-only"):
        double.run({"x": ballast[:SIZE]}, outputs={"y": jnp.zeros(SIZE)})


def test_a_result_is_not_recycled_under_its_reader(torch, double):
    ones, twos = (np.full(SIZE, n, np.float32) for n in (1, 2))
    ones, twos = (to_device(double, {"x": x}) for x in (ones, twos))
    for _ in range(4):
        y = torch.from_dlpack(double.run(ones)["y"])
        kept = y.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # not the stream that took it
        torch.cuda._sleep(LONG // 5)
        kept.copy_(y)
    del y
    for _ in range(20):
        double.run(twos)
    torch.cuda.synchronize()
    assert (kept == 2).all()


def test_nothing_waits_for_an_unrelated_stream(torch, double):
    x, side, unrelated = torch.ones(SIZE, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()

    def runs():
        with torch.cuda.stream(side):
            for n in range(20):
                torch.from_dlpack(double.run({"x": x}, stream=side if n % 2 else None)["y"])
        side.synchronize()

    torch.cuda.synchronize()
    runs()
    with torch.cuda.stream(unrelated):
        torch.cuda._sleep(LONG)
    runs()
    assert not unrelated.query()
    unrelated.synchronize()


def test_a_run_on_a_stream_returns_before_its_work(torch, double):
    x, side = torch.ones(SIZE, device="cuda"), torch.cuda.Stream()
    for _ in range(6):
        double.run({"x": x})
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG // 3)
        x.fill_(4)
    y = double.run({"x": x}, stream=side.cuda_stream)["y"]
    taken = torch.from_dlpack(y)  # by the default stream, which must now wait
    assert not side.query()
    assert (taken == 8).all() and (y.numpy() == 8).all()


def test_a_stream_of_cuda_core(double):
    from cuda.core import Device

    Device().set_current()
    y = double.run({"x": np.ones(SIZE, np.float32)}, stream=Device().create_stream())["y"]
    assert (y.numpy() == 2).all()


@pytest.mark.parametrize("raiser", ["synchronize", "close", "run", "run on a stream"])
def test_a_bad_index_on_a_stream_is_raised_later(torch, raiser):
    session, good = Session(LOOKUP, device="cuda"), {"i": np.int64([0, 2])}
    session.run({"i": np.int64([0, 3])}, stream=0)
    torch.cuda.synchronize()
    calls = {
        "run": lambda: session.run(good),
        "run on a stream": lambda: session.run(good, stream=0),
    }
    with pytest.raises(InputError, match=r"index 3 is out of range .* an earlier run on a stream"):
        (calls.get(raiser) or getattr(session, raiser))()
    if raiser != "close":
        assert session.run(good)["y"].tolist() == [5, 7]


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32", "int64"])
def test_strided_inputs(torch, dtype):
    model = parse(f"{dtype.replace('float32', 'float')}[n,c,h,w] x", "y = Concat<axis=0>(x, x)")
    base = (torch.randn(4, 3, 9, 7, device="cuda") * 9).relu().to(getattr(torch, dtype))
    views = [
        base.contiguous(memory_format=torch.channels_last),
        base[1:, :, ::2, 1:],
        base[:1, :, :1].expand(4, 3, 9, 7),
        base[0, 0, 0, 1].expand(2, 2, 2, 2),
        base[1:],  # contiguous, and not aligned
        base[:0],
    ]
    with Session(model, device="cuda", tune="off") as session:
        for x in views * 4:
            assert torch.equal(torch.from_dlpack(session.run({"x": x})["y"]), torch.cat([x, x]))


class OnlyDlpack:
    """Hides that a tensor is PyTorch's, as those are not read through DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16"])
def test_narrow_floats_go_both_ways_through_dlpack(torch, dtype):
    model = parse(f"{dtype.replace('_', '')}[4,n] x", "y = Transpose(x) f = Cast<to=1>(x)", "y f")
    whole = torch.randn(4, 16, device="cuda").to(getattr(torch, dtype))
    with Session(model, device="cuda") as session:
        for x in whole, whole[:, 1::2]:
            y, f = map(torch.from_dlpack, session.run({"x": OnlyDlpack(x)}).values())
            assert y.dtype == x.dtype
            assert torch.equal(y.float(), x.float().T) and torch.equal(f, x.float())


def test_reversed_inputs():
    cupy = pytest.importorskip("cupy")
    x = cupy.arange(60, dtype=cupy.float32).reshape(6, 10)[::-1, ::-2]
    with Session(parse("float[6,5] x", "y = Neg(x)"), device="cuda") as session:
        np.testing.assert_array_equal(session.run({"x": x})["y"].numpy(), -x.get())


@pytest.mark.parametrize("stream", [None, 0])
def test_buffers_on_the_device(torch, stream):
    memory, z = torch.zeros(16, device="cuda"), np.zeros(4, np.float32)
    x, y = memory[:4], memory[5:9]
    with Session(parse("float[4] x", "y = Neg(x) z = Abs(x)", "y z"), device="cuda") as session:
        for n in range(5):
            got = session.run({"x": x.fill_(n)}, outputs={"y": y, "z": z}, stream=stream)
            assert got["y"] is y and z.tolist() == [n] * 4
            assert memory.tolist() == [n] * 4 + [0] + [-n] * 4 + [0] * 7
        for buffer, message in [
            (memory[3:7], "shares memory with input 'x'"),
            (memory[8::2], "must be contiguous"),
            (memory[8:], r"its buffer is float32\[8\]"),
            (y.clone().requires_grad_(), "requires a gradient"),
        ]:
            with pytest.raises(InputError, match=message):
                session.run({"x": x}, outputs={"y": buffer}, stream=stream)


def test_managed_memory_is_taken_as_input_and_as_buffer():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        x, y = cupy.arange(6, dtype="f").reshape(2, 3), cupy.zeros((2, 3), "f")
    assert x.__dlpack_device__()[0] == 13  # kDLCUDAManaged
    with Session(parse("float[2,3] x", "y = Neg(x)"), device="cuda") as session:
        for _ in range(5):
            x += 1
            np.testing.assert_array_equal(session.run({"x": x})["y"].numpy(), -x.get())
        session.run({"x": x[::-1]}, outputs={"y": y})
    np.testing.assert_array_equal(y.get(), -x.get()[::-1])
