"""Convolutions whose images have open sides run at their true sizes, with no padded copy."""

import dataclasses

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._backends.effort import Effort
from onnx2cudnn._program.plan import Plan
from tests import compiling, inspection, offline
from tests.runtime.recording import Recorder
from tests.support import TOLERANCES, assert_close, needs_hopper, onnxruntime_session, parse

SAME = "<pads=[1,1,1,1]>"
# Each has its input's channels and spatial axes, a body and weights.
MODELS = {
    "residual": (32, 2, f"a = Relu(x) c = Conv{SAME}(a, w, b) s = Add(c, a) r = Relu(s) y = Conv(r, v)", "float[32,32,3,3] w, float[32] b, float[8,32,1,1] v"),
    "strided": (16, 2, "y = Conv<pads=[1,0,1,2], strides=[2,3], dilations=[1,2]>(x, w, b)", "float[72,16,3,2] w, float[72] b"),
    "deep": (256, 2, f"y = Conv{SAME}(x, w)", "float[64,256,3,3] w"),
    "a gate for each image": (16, 2, f"g = GlobalAveragePool(x) c = Conv{SAME}(x, w) m = Mul(c, g) y = Conv{SAME}(m, w)", "float[16,16,3,3] w"),
    "stem": (3, 2, "c = Conv<pads=[2,2,2,2], strides=[2,2]>(x, w, b) r = Relu(c) y = Conv(r, v)", "float[32,3,5,5] w, float[32] b, float[8,32,1,1] v"),
    "groups": (64, 2, "y = Conv<pads=[1,1,1,1], group=2>(x, w)", "float[48,32,3,3] w"),
    "narrow groups": (72, 2, "y = Conv<pads=[1,1,1,1], strides=[1,2], group=3>(x, w)", "float[72,24,3,3] w"),
    "sound in groups": (40, 1, "y = Conv<pads=[2,2], group=5>(x, w)", "float[80,8,5] w"),
    "sound": (32, 1, "y = Conv<pads=[3,3], dilations=[3]>(x, w, b)", "float[40,32,3] w, float[40] b"),
    "volume": (16, 3, "y = Conv<pads=[1,1,1,1,1,1]>(x, w)", "float[16,16,3,3,3] w"),
    "transposed": (32, 2, "y = ConvTranspose<pads=[1,1,1,1], strides=[2,2]>(x, w, b)", "float[32,16,4,4] w, float[16] b"),
    "transposed sound": (32, 1, "y = ConvTranspose<pads=[2,2], strides=[4]>(x, w)", "float[32,16,8] w"),
    "depthwise": (32, 2, "y = Conv<pads=[3,3,3,3], group=32>(x, w)", "float[32,1,7,7] w"),
}  # fmt: skip
SIDES = {1: [(700,), (513,), (768,)], 2: [(40, 21), (33, 24), (48, 17)], 3: [(6, 7, 12), (5, 8, 9)]}
U_NET = parse(
    "float[n,16,h,w] x",
    f"a = Conv{SAME}(x, w0) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a) b = Conv{SAME}(p, w0) "
    f'c = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w0) u = Resize(c, "", twice) j = Concat<axis=1>(u, b) '
    f'd = Conv{SAME}(j, w1) v = Resize(d, "", twice) k = Concat<axis=1>(a, v) y = Conv{SAME}(k, w1)',
    weights="float[16,16,3,3] w0, float[16,32,3,3] w1",
    twice=[1.0, 1.0, 2.0, 2.0],
)


def model_of(name):
    channels, axes, body, weights = MODELS[name]
    return parse(f"float[n,{channels},{','.join('dhk'[:axes])}] x", body, weights=weights)


def images(name, batch, sides):
    return np.random.default_rng(batch).standard_normal((batch, MODELS[name][0], *sides), "f")


def assert_right(session, model, x, precision="fp16"):
    expected = onnxruntime_session(model).run(None, {"x": x})
    assert_close([*session.run({"x": x}).values()], expected, TOLERANCES[precision])


def convolutions(session):
    return [x for x in inspection.steps(session) if x.partition.kind.startswith("conv")]


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize("name", MODELS)
def test_sizes_in_turn_on_one_program(placement, name, precision):
    """From the third run on, one CUDA graph meets other tensor maps each time."""
    model, sides = model_of(name), SIDES[MODELS[name][1]]
    with Session(model, precision=precision, tune="off", **placement) as session:
        for batch, each in zip((3, 4, 3, 4, 3), sides * 3, strict=False):
            assert_right(session, model, images(name, batch, each), precision)
        for tiny in (1, 3):
            assert_right(session, model, images(name, 1, (tiny,) * len(sides[0])), precision)
        if placement["device"] == "cpu":
            assert convolutions(session)[0].serves == "sized"
            offline.compile_kernels(session)


@pytest.mark.parametrize("name", MODELS)
@needs_hopper
def test_every_variant_of_a_prepared_range(device, name):
    model, sides = model_of(name), SIDES[MODELS[name][1]]
    with Session(model, device=device, precision="fp16", tune="off") as session:
        session.run({"x": images(name, 3, sides[0])})
        (program,) = inspection.programs(session)
        step = next(x for x in program.steps if x.partition.kind.startswith("conv"))
        prepared = dataclasses.replace(step.partition, bucket=program.bucket, is_prepared=True)
        kernels = offline.variants(prepared, Effort(6, 1, specialise=False))
        assert len(kernels) > 1
        for kernel in kernels:
            if device == "cpu":
                compiling.submit(kernel.code)
                continue
            changed = dataclasses.replace(step, plan=Plan.of_kernel(kernel))
            steps = [changed if x is step else x for x in program.steps]
            for batch, each in zip((4, 3, 4), sides, strict=False):
                inputs = {"x": images(name, batch, each)}
                got = inspection.run_steps(session, steps, inputs, backwards=batch == 3)
                assert_close(got, onnxruntime_session(model).run(None, inputs), TOLERANCES["fp16"])


def test_a_prepared_u_net_joins_its_skip_connections_in_place(placement):
    with Session(U_NET, precision="fp16", **placement) as session:
        session.prepare({"x": [4, 16, (132, 160), (100, 128)]})
        for sides in ((160, 128), (132, 100), (148, 104), (160, 128)):
            x = np.random.default_rng(0).standard_normal((4, 16, *sides), "f")
            assert_right(session, U_NET, x)
        if placement["device"] == "cpu":
            kinds = [x.partition.kind for x in inspection.programs(session)[0].steps]
            assert "concat" not in kinds and "pad" not in kinds and kinds.count("gather") == 2


def test_a_range_times_variants_and_then_loads_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path))  # where no earlier choice is stored
    recorder = Recorder(U_NET, precision="fp16")
    recorder.prepare({"x": [(4, 4), (16, 16), (132, 160), (100, 128)]})
    assert any(plan.sized_maps for plan in recorder.events("time"))
    assert recorder.run(x=(4, 16, 148, 104)).keys() == {"replay", "launch"}


def test_buckets_that_are_not_prepared_share_their_code():
    recorder = Recorder(model_of("strided"), precision="fp16", tune="off")
    codes = set()
    for side in (100, 140, 200):
        recorder.run(x=(1, 16, side, side))
        codes |= {kernel.code for kernel in recorder.events("load") if kernel.sized_maps}
    assert len(codes) == 1


@pytest.mark.parametrize("name", ["stem", "deep"])
def test_a_window_that_does_not_fit_gives_an_empty_result(placement, name):
    channels = MODELS[name][0]
    model = parse(
        f"float[n,{channels},h,k] x", "y = Conv(x, w)", weights=f"float[8,{channels},3,3] w"
    )
    with Session(model, precision="fp16", tune="off", **placement) as session:
        assert_right(session, model, images(name, 1, (8, 4)))
        for side in (2, 3):
            assert session.run({"x": images(name, 1, (8, side))})["y"].shape == (1, 8, 6, side - 2)
        assert all(
            x.sizes.of(x.linked.output_types[0].size)
            for x in inspection.variants(session)
            if x.sizes and x.linked.calls
        )


def test_a_product_that_must_be_exact_stays_on_a_library():
    body = "c = Conv<pads=[1,1,1,1]>(x, w) f = Floor(c) y = Cast<to=7>(f)"
    model = parse("float[n,16,h,k] x", body, weights="float[16,16,3,3] w")
    with Session(model, device="cpu", precision="fp16", tune="off") as session:
        session.run({"x": np.zeros((1, 16, 9, 9), "f")})
        assert [(x.partition.exact, x.backend) for x in convolutions(session)] == [(True, "cudnn")]
