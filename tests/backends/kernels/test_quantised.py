"""Products on the 8-bit tensor cores, and on weights that stay packed."""

import re

import ml_dtypes
import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._backends.effort import EFFORTS, Effort
from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.kernels.gemm import wgmma
from onnx2cudnn._device.nvrtc import _compile
from onnx2cudnn._device.target import CARDS
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._program.plan import Plan
from onnx2cudnn._runtime.devices.recording import RecordingDevice
from tests import inspection, offline
from tests.backends.kernels.test_tensor_cores import check_each
from tests.runtime.recording import Recorder
from tests.support import (
    assert_close,
    check,
    dims,
    needs_fp8,
    needs_hopper,
    onnxruntime_session,
    parse,
    partitions,
    random_inputs,
)

E4M3 = ml_dtypes.float8_e4m3fn
ENDINGS = {
    "codes": "r = Relu(b) y = QuantizeLinear(r, sy, zy)",
    "floats": "y = Relu(b)",
    "halves": "y = Cast<to=10>(b)",
    "residual": """q = QuantizeLinear(b, sy, zy) d = DequantizeLinear(q, sy, zy) e = DequantizeLinear(other, sy, zy)
        s = Add(e, d) y = QuantizeLinear(s, sy, zy)""",
}


def codes(shape, dtype, seed=0):
    random = np.random.default_rng(seed)
    if dtype is E4M3:
        return (random.standard_normal(shape) * 32).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def product(x, w, attributes=None, ending="codes", dtype=np.int8, zero=0, nhwc=False):
    """Gives a convolution if it has `attributes`, or else a matrix product, and its inputs.

    With `nhwc`, a convolution's residual and result have their channels last, as inside a network.
    """
    is_conv, weights = attributes is not None, codes(w, E4M3 if dtype is E4M3 else np.int8, 1)
    channels = w[0] if is_conv else w[1]
    op = f"Conv<{attributes}>" if is_conv else "MatMul"
    constants = {
        "w": weights,
        "sw": np.linspace(0.5, 1, channels, dtype="f")
        / 64
        / np.float32(np.sqrt(weights.size / channels)),
        "bias": np.linspace(-1, 1, channels, dtype="f").reshape((-1, 1, 1) if is_conv else -1),
        "zx": np.array(zero, dtype),
        "zy": np.array(zero, dtype),
    }
    body = f"""fx = DequantizeLinear(x, sx, zx) fw = DequantizeLinear<axis={int(not is_conv)}>(w, sw)
    p = {op}(fx, fw) b = Add(p, bias) {ENDINGS[ending]}"""
    name = "float8e4m3fn" if dtype is E4M3 else np.dtype(dtype).name
    shapes = {"x": x}
    if ending == "residual":
        stride = 2 if "strides" in op else 1
        pixels = (-(-n // stride) for n in x[2:])
        shapes["other"] = (x[0], channels, *pixels) if is_conv else (*x[:-1], channels)
    if nhwc and is_conv:
        body = body.replace(" y = ", " t = ") + " y = Transpose<perm=[0,2,3,1]>(t)"
        if ending == "residual":
            shapes["other"] = (x[0], *shapes["other"][2:], channels)
            body = "o = Transpose<perm=[0,3,1,2]>(other) " + body.replace("(other", "(o")
    declared = ", ".join(f"{name}[{dims(shape)}] {key}" for key, shape in shapes.items())
    inputs = {key: codes(shape, dtype, len(key)) for key, shape in shapes.items()}
    return parse(declared, body, sx=1 / 64, sy=1 / 50, **constants), inputs


def run(model, inputs, device, **options):
    with Session(model, device=device, **{"tune": "off"} | options) as session:
        (y,) = session.run(inputs).values()
        if device == "cpu":
            offline.compile_kernels(session)
        return y, [step.partition for step in inspection.steps(session)]


def assert_same_codes(got, expected):
    """A sum within rounding of a tie may fall either way."""
    if got.dtype.itemsize > 1:
        return assert_close(got, expected, 1e-3 if got.dtype == np.float16 else 1e-5)
    steps = np.abs(got.astype(int) - expected)
    assert steps.max() <= 1 and steps.mean() < 2e-3


PRODUCTS = {
    "a matrix": ((3, 70, 208), (208, 144)),
    "one row": ((1, 2048), (2048, 1000)),
    "a 1x1 convolution": ((2, 64, 19, 23), (256, 64, 1, 1), "group=1"),
    "a 3x3 convolution": ((2, 48, 15, 17), (80, 48, 3, 3), "pads=[1,1,1,1]"),
    "a stem": ((2, 4, 37, 41), (40, 4, 7, 7), "pads=[3,3,3,3], strides=[2,2]"),
    "a small stem": ((1, 4, 12, 12), (32, 4, 3, 3), "pads=[1,1,1,1]"),
    "sixteen channels": ((1, 16, 9, 9), (24, 16, 3, 3), "pads=[2,2,2,2], dilations=[2,2]"),
}


@pytest.mark.parametrize(
    ("dtype", "zero"), [(np.int8, 0), (np.uint8, 0), (np.uint8, 131), (np.int8, -7)]
)
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("shape", PRODUCTS)
def test_integers_are_summed_exactly(device, shape, ending, dtype, zero):
    model, inputs = product(*PRODUCTS[shape], ending=ending, dtype=dtype, zero=zero)
    got, steps = run(model, inputs, device)
    assert_same_codes(got, onnxruntime_session(model).run(None, inputs)[0])
    (fused,) = (step for step in steps if step.kind in ("conv", "matmul"))
    assert [x.layout.dtype for x in fused.anchor.inputs] == [dtype, np.int8]
    assert {node.op.name for step in steps if step is not fused for node in step.nodes} <= {
        "copy",
        "pad",
    }


@needs_fp8
@pytest.mark.parametrize("ending", ["codes", "floats", "residual"])
@pytest.mark.parametrize("shape", ["a matrix", "a 3x3 convolution"])
def test_fp8(device, shape, ending):
    """Against the same model in float32, which ONNX's node tests vouch for."""
    model, inputs = product(*PRODUCTS[shape], ending=ending, dtype=E4M3)
    (got, steps), (expected, exact_steps) = (
        run(model, inputs, device),
        run(model, inputs, "cpu", precision="fp32"),
    )
    assert_close(got.astype("f"), expected.astype("f"), 2e-3 if ending == "floats" else 1e-2)
    assert E4M3 in [step.anchor.inputs[-1].dtype for step in steps if step.anchor]
    assert any("fewer digits" in (step.why_not_8_bit or "") for step in exact_steps)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    "case",
    [
        ((100, 64, 28, 28), (256, 64, 1, 1), "group=1", "residual"),
        ((2, 512, 7, 7), (128, 512, 3, 3), "pads=[1,1,1,1]", "codes"),
        ((20000, 256), (256, 96), None, "floats"),
    ],
)
def test_every_likely_tiling(case):
    model, inputs = product(*case)
    (expected,) = onnxruntime_session(model).run(None, inputs)
    with Session(model, device="cuda", tune="off") as session:
        session.run(inputs)
        steps, engine = inspection.steps(session), inspection.engine_of(session)
        (old,) = (step for step in steps if step.partition.kind in ("conv", "matmul"))
        request = Request(old.partition, engine.device.target, engine.options, Effort(15, 0))
        for kernel in wgmma.variants(request):
            new = Step(old.partition, "kernel", Plan.of_kernel(kernel))
            (got,) = inspection.run_steps(session, [new if s is old else s for s in steps], inputs)
            assert_same_codes(got, expected)


def test_what_stays_in_floats_says_why():
    model, inputs = product((1, 24, 8, 8), (8, 24, 1, 1), "group=1")
    (conv,) = (entry for entry in partitions(model) if entry["kind"] == "conv")
    assert conv["reason"].startswith("not in 8 bits: 24 channels in and 8 out")
    assert conv["input_dtypes"] == ["float32", "float32"]
    model, inputs = product(*PRODUCTS["a matrix"])
    assert "i8>i8" in str(Session(model, device="cpu").report())
    model, inputs = product(*PRODUCTS["a matrix"], dtype=E4M3)
    recorder = Recorder(model, RecordingDevice(CARDS["a100"]))
    recorder.run(**inputs)
    reasons = [step.partition.why_not_8_bit for step in recorder.variant(**inputs).program.steps]
    assert "FP8 tensor cores need Ada or newer, and this is sm_80" in reasons


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("shape", [(2, 24, 9, 11), (12, 1, 7, 7), (1, 5, 8, 8)])
def test_codes_are_pooled_as_they_are(device, shape, dtype):
    body = """f = DequantizeLinear(x, s, z)
    p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(f) y = QuantizeLinear(p, s, z)"""
    model = parse(f"{np.dtype(dtype).name}[{dims(shape)}] x", body, s=0.1, z=np.array(3, dtype))
    inputs = {"x": codes(shape, dtype)}
    got, steps = run(model, inputs, device)
    np.testing.assert_array_equal(got, onnxruntime_session(model).run(None, inputs)[0])
    assert {x.layout.dtype for step in steps for x in step.operands} == {np.dtype(dtype)}


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.uint8, 131)])
def test_an_image_is_padded_and_quantised_in_one_kernel(device, dtype, zero):
    body = "q = QuantizeLinear(x, s, z) f = DequantizeLinear(q, s, z) y = Conv(f, w)"
    weights = "float[32,3,3,3] w"
    model = parse("float[2,3,20,20] x", body, weights=weights, s=0.02, z=np.array(zero, dtype))
    assert check(model, device, "fp16")[0] == "pad quantize dequantize"


@pytest.mark.parametrize("shape", [(9, 40), (64, 130, 1536)])
def test_a_dynamic_range_of_halves_is_exact(device, shape):
    body = "f = Cast<to=1>(x) y, scale, zero = DynamicQuantizeLinear(f)"
    model = parse(f"float16[{dims(shape)}] x", body)
    inputs = {"x": np.random.default_rng(0).standard_normal(shape, "f").astype(np.float16)}
    got, _ = run(model, inputs, device, precision="fp16")
    np.testing.assert_array_equal(got, onnxruntime_session(model).run(None, inputs)[0])


@pytest.mark.parametrize("shape", [(1,), (7, 33), (64, 130, 384)])
def test_a_dynamic_range_is_exact(device, shape):
    model = parse(
        f"float[{dims(shape)}] x",
        "t = Transpose(x) y, scale, zero = DynamicQuantizeLinear(t)",
        "y scale zero",
    )
    check(model, device)


def few_bits(rows, terms, columns, bits=4, block=32, zeros=None, gated=False):
    random, blocks = np.random.default_rng(0), -(-terms // block)
    constants, lines = {}, ["n = RMSNormalization(x, gain)"]
    for name in "wv":
        constants[name] = random.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8)
        constants[f"{name}s"] = np.float32(
            random.uniform(-1, 1, (columns, blocks)) / 2**bits / np.sqrt(terms)
        )
        constants[f"{name}z"] = (
            np.float32(random.uniform(0, 2**bits, (columns, blocks)))
            if zeros == "float"
            else random.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
        )
        attributes = f"K={terms}, N={columns}, bits={bits}, block_size={block}"
        operands = f"n, {name}, {name}s" + (f", {name}z" if zeros else "")
        lines.append(f"{name}y = com.microsoft.MatMulNBits<{attributes}>({operands})")
    lines.append("g = Tanh(wy) y = Mul(g, vy)" if gated else "y = Neg(wy)")
    return parse(
        f"float[{rows},1,{terms}] x",
        " ".join(lines),
        weights=f"float[{terms}] gain",
        opset=23,
        **constants,
    )


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "arguments",
    [
        (1, 576, 960),
        (8, 2016, 51, 4, 32, "packed"),
        (2, 8192, 64, 4, 128, "packed", True),
        (3, 256, 40, 4, 64, "float"),
        (1, 320, 72, 8, 16, "packed"),
        (2, 256, 16, 2, 64),
    ],
)
def test_few_rows_meet_their_weights_packed(device, precision, arguments):
    (fused,) = (ops for ops in check(few_bits(*arguments), device, precision) if "matmul" in ops)
    has_room_for_the_rows = offline.card.shared_bytes > CARDS["t4"].shared_bytes
    assert "unpack" in fused and ("rmsnorm" in fused or not has_room_for_the_rows)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "arguments",
    [
        (9, 576, 960),
        (64, 2016, 51, 4, 32, "packed"),
        (33, 8192, 64, 4, 128, "packed", True),
        (128, 256, 40, 4, 64, "float"),
        (17, 320, 72, 8, 16, "packed", True),
        (20, 256, 16, 2, 64),
    ],
)
def test_more_rows_meet_them_in_tiles(device, precision, arguments):
    (fused,) = (ops for ops in check(few_bits(*arguments), device, precision) if "matmul" in ops)
    assert "unpack" in fused


@pytest.mark.parametrize("gated", [False, True])
def test_short_prompts_meet_them_packed_in_a_bucket(placement, gated):
    model, random = few_bits(1, 512, 384, gated=gated), np.random.default_rng(0)
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, "bn", strict=False):
        dim.dim_param = name
    oracle = onnxruntime_session(model)
    with Session(model, precision="fp16", tune="off", **placement) as session:
        # The last two share their bucket, and lie on each side of the limit.
        for shape in (1, 2), (1, 100), (2, 3), (7, 9), (3, 42), (3, 43):
            inputs, known = (
                {"x": random.standard_normal((*shape, 512), "f")},
                inspection.programs(session),
            )
            assert_close(session.run(inputs)["y"], oracle.run(None, inputs)[0], 4e-3)
            (new,) = (each for each in inspection.programs(session) if each not in known)
            kinds = {step.partition.kind for step in new.steps}
            assert ("unpack" in kinds) == (shape == (3, 43))


@pytest.mark.parametrize("gated", [False, True])
def test_every_tiling_of_packed_weights_agrees(device, gated):
    def kernels_of(partition):
        return offline.variants(partition, Effort(100, 1))[gated::2]

    check_each(few_bits(41, 2176, 200, 4, 32, None, gated), device, kernels_of, kinds=["matvec"])


@pytest.mark.parametrize("card", ["t4", "h100"])
@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_no_card_and_no_option_unpacks_a_matrix_for_one_token(card, prefer, precision):
    model, device = few_bits(1, 576, 960), RecordingDevice(CARDS[card])
    recorder, inputs = (
        Recorder(model, device, precision=precision, prefer=prefer),
        random_inputs(model),
    )
    recorder.run(**inputs)
    kinds = [step.partition.kind for step in recorder.variant(**inputs).program.steps]
    assert "matvec" in kinds and "unpack" not in kinds


@pytest.mark.parametrize("columns", [2048, 3072])
def test_a_warp_meets_each_mma_whole(device, columns):
    """The compiler once copied these into both arms of the test for a lane's row, which hung."""
    model = few_bits(1, 2048, columns)
    with Session(model, device="cpu", precision="fp16", tune="off") as session:
        session.report()
        (step,) = (each for each in inspection.steps(session) if each.partition.kind == "matvec")
    for kernel in offline.variants(step.partition, EFFORTS["full"]):
        depth = int(re.search(r"DEPTH = (\d+)", kernel.code)[1])
        assert _compile(kernel.code, "compute_90", "PTX").count(b"mma.sync") == 8 * depth
    check(model, device, "fp16")


@pytest.mark.parametrize("arguments", [(129, 96, 72), (1, 100, 9, 4, 16, "packed")])
def test_others_have_them_unpacked_for_the_moment(device, arguments):
    assert "unpack" in check(few_bits(*arguments), device, "fp16")


def test_a_large_matrix_is_unpacked_in_parts_of_one_copy(placement):
    model = few_bits(1, 4096, 9000)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    with Session(model, precision="fp16", **placement) as session:
        for length in (130, 1):
            inputs = {"x": np.random.default_rng(0).standard_normal((1, length, 4096), np.float32)}
            session.prepare({"x": inputs["x"].shape})
            assert_close(
                session.run(inputs)["y"], onnxruntime_session(model).run(None, inputs)[0], 4e-3
            )
        many = inspection.programs(session)[0]
        weights = set().union(*(program.weights() for program in inspection.programs(session)))
    assert [step.partition.kind for step in many.steps].count("unpack") == 2
    assert sum(x.size * layout.dtype.itemsize for x, layout in weights) < 0.35 * 2 * 4096 * 9000


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_pool_of_codes_with_no_quantiser_beside_it(device, dtype):
    body = "t = Transpose<perm=[0,3,1,2]>(x) p = MaxPool<kernel_shape=[2,2]>(t) y = Transpose<perm=[0,2,3,1]>(p)"
    check(parse(f"{dtype}[2,6,6,16] x", body), device)
