import json
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnx2cudnn
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.types import BFLOAT16, FLOAT32, TensorType
from onnx2cudnn._verify.comparison import difference
from onnx2cudnn._verify.remedy import shortest_remedy
from onnx2cudnn._verify.stepping import unflattened
from tests import offline
from tests.support import (
    DIGIT,
    DIGITS,
    assert_close,
    invoke,
    needs_ampere,
    onnxruntime_session,
    parse,
    partitions,
    random_inputs,
    with_open_shapes,
)


def matrix(scale=1, seed=0, shape=(32, 32)):
    values = np.random.default_rng(seed).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
    return (values * scale).astype(np.float32)


def named(model):
    """Names each node after its result, in capitals."""

    def name(graph):
        for node in graph.node:
            node.name = node.output[0].upper()
            for attribute in node.attribute:
                name(attribute.g)

    name(model.graph)
    return model


def in_a_product():
    body = """a = MatMul(x, w) r = Relu(a) b = MatMul(r, up) c = MatMul(b, more)
        d = MatMul(c, down) e = Mul(d, less) t = Tanh(e) y = MatMul(t, w)"""
    weights = {"w": matrix(), "up": matrix(300, 1), "more": matrix(900, 2), "down": matrix(2e-3, 3)}
    return parse("float[8,32] x", body, less=2e-3, **weights)


def in_a_convolution():
    conv = "Conv<pads=[1,1,1,1]>"
    body = f"""a = {conv}(x, up) r = Relu(a) b = {conv}(r, more, bias) s = Relu(b)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s) c = {conv}(p, down)
        d = Mul(c, less) y = Sigmoid(d)"""
    shape = (8, 8, 3, 3)
    weights = {
        "up": matrix(300, 1, shape),
        "more": matrix(900, 2, shape),
        "down": matrix(2e-3, 3, shape),
    }
    return parse("float[2,8,8,8] x", body, weights="float[8] bias", less=2e-3, **weights)


def in_a_residual_stream():
    """Each layer adds 25,000 to one channel, so no product overflows, and the third sum does.

    The amount passes through the data, so that the weights do not tell it.
    """
    layers = (
        f"""n{i} = LayerNormalization(s{i}, one) m{i} = MatMul(n{i}, w) b{i} = Add(m{i}, spike)
        s{i + 1} = Add(b{i}, s{i})"""
        for i in range(6)
    )
    body = f"""z = Sub(x, x) spike = Add(z, amount) s0 = MatMul(x, w) {" ".join(layers)}
        n = LayerNormalization(s6, one) y = MatMul(n, w)"""
    amount = np.eye(32, dtype=np.float32)[3] * 25_000
    return parse("float[8,32] x", body, w=matrix(100), one=np.ones(32, np.float32), amount=amount)


def in_attention():
    body = """u = MatMul(x, up) v = MatMul(u, more) q = MatMul(x, w) k = Transpose<perm=[0,1,3,2]>(x)
        s = MatMul(q, k) p = Softmax(s) o = MatMul(p, v) y = LayerNormalization(o, one)"""
    weights = {"w": matrix(0.2), "up": matrix(300, 1), "more": matrix(900, 2)}
    return parse("float[1,2,16,32] x", body, one=np.ones(32, np.float32), **weights)


def after_a_shape_that_depends_on_data():
    body = """first = Gather<axis=1>(x, zero) mask = Greater(first, low) a = MatMul(x, up)
        rows = Compress<axis=0>(a, mask) b = MatMul(rows, more) c = MatMul(b, down)
        d = Mul(c, less) y = Tanh(d)"""
    weights = {"up": matrix(300, 1), "more": matrix(900, 2), "down": matrix(2e-3, 3)}
    return parse("float[16,32] x", body, less=2e-3, zero=0, low=0.0, **weights)


def in_a_loop():
    """The state grows tenfold in each of six iterations."""
    body = """z = Loop(trips, go, x) <body = step (int64 i, bool c, float[8,32] h) => (bool more, float[8,32] next) {
            more = Identity(c) next = MatMul(h, w) }>
        y = LayerNormalization(z, one)"""
    return parse("float[8,32] x", body, trips=6, go=True, w=matrix(10), one=np.ones(32, np.float32))


def by_cancellation():
    """A value is stored with a large offset, which the norm then takes away."""
    body = """a = MatMul(x, w) t = Tanh(a) b = MatMul(t, w) c = Add(b, offset)
        n = LayerNormalization(c, one) d = MatMul(n, w) u = Tanh(d) y = MatMul(u, w)"""
    one = np.ones(32, np.float32)
    return parse("float[8,32] x", body, w=matrix(), offset=one * 500, one=one)


def slowly():
    layers = (f"m{i} = MatMul(h{i}, w) h{i + 1} = Tanh(m{i})" for i in range(12))
    return parse("float[8,32] h0", " ".join(layers), "h12", w=matrix(2.5))


@pytest.fixture
def verify(tmp_path):
    def run(model, *flags, device="cpu", text=False):
        onnx.save(model, tmp_path / "m.onnx")
        np.savez(tmp_path / "in.npz", **random_inputs(model))
        given = tmp_path / "m.onnx", "-i", tmp_path / "in.npz", "--device", device, "--tune", "off"
        result = invoke("verify", *given, *flags, *([] if text else ["--json"]))
        if text:
            return result
        found = json.loads(result.stdout)
        assert result.exit_code == (0 if found["passed"] else 1)
        return found

    return run


def assert_mends(model, suggestion, device, tolerance):
    options = {name: suggestion[name] for name in ("precision", "keep_fp32")}
    inputs = random_inputs(model)
    with onnx2cudnn.Session(model, device=device, tune="off", **options) as session:
        expected = onnxruntime_session(model).run(None, inputs)
        assert_close(list(session.run(inputs).values()), expected, tolerance)
        if device == "cpu":
            offline.compile_kernels(session)
            offline.ask_cudnn(session)


@pytest.mark.parametrize(
    ("build", "culprit", "kept"),
    [
        (in_a_product, "C", ["C", "D"]),
        (in_a_convolution, "B", ["B", "C"]),
        (in_a_residual_stream, "S3", ["M2"]),
        (in_attention, "V", ["V", "O"]),
        (after_a_shape_that_depends_on_data, "B", ["B", "C"]),
        (in_a_loop, "Z/NEXT", ["Z/NEXT"]),
    ],
)
def test_an_overflow_is_located_and_mended(device, verify, build, culprit, kept):
    model = named(build())
    result = verify(model, "--precision", "fp16", device=device)
    fault, suggestion = result["fault"], result["suggestion"]
    assert (result["passed"], fault["kind"], fault["stored_as"]) == (False, "overflow", "float16")
    assert fault["exact_peak"] > 65504
    assert culprit in fault["partition"]["nodes"]
    assert suggestion["precision"] == "fp16"
    # A GPU may split a partition, and store a value in between that needs keeping too.
    assert suggestion["keep_fp32"] == kept or device == "cuda"
    assert verify(model, *suggestion["flags"], device=device)["passed"]
    assert_mends(model, suggestion, device, 1e-2)


def test_the_partition_is_the_one_in_the_report(device, verify):
    model = named(in_a_residual_stream())
    found = verify(model, "--precision", "fp16", "--no-suggest", device=device)
    partition = found["fault"]["partition"]
    assert (
        partition == partitions(model, device=device, precision="fp16", tune="off")[partition["id"]]
    )
    assert found["suggestion"] is None


def test_rounding_that_a_later_step_magnifies_is_mended_at_its_source(device, verify):
    model = named(by_cancellation())
    result = verify(model, "--precision", "fp16", device=device)
    fault = result["fault"]
    assert (fault["kind"], fault["partition"]["kind"]) == ("drift", "layernorm")
    assert fault["input_error"] < 1e-3 < 1e-2 < fault["error"]
    assert result["suggestion"]["keep_fp32"] == ["B"]
    assert_mends(model, result["suggestion"], device, 1e-2)


@needs_ampere
def test_slow_drift_is_mended_by_some_layers(device, verify):
    model = named(slowly())
    result = verify(model, "--precision", "bf16", "--tolerance", 0.03, device=device)
    fault = result["fault"]
    assert fault["kind"] == "drift"
    assert fault["input_error"] <= 0.03 < fault["error"]
    assert 0 < len(result["suggestion"]["keep_fp32"]) < 12
    assert_mends(model, result["suggestion"], device, 0.03)


@needs_ampere
def test_drift_is_followed_from_one_iteration_to_the_next(device, verify):
    body = """y, rows = Loop(trips, go, x) <body = step (int64 i, bool c, float[8,32] h) => (bool more, float[8,32] next, float[8,32] row) {
        more = Identity(c) m = MatMul(h, w) next = Tanh(m) row = Neg(next) }>"""
    model = named(parse("float[8,32] x", body, "y rows", trips=24, go=True, w=matrix(2.5)))
    result = verify(model, "--precision", "bf16", "--no-suggest", device=device)
    assert [row["passed"] for row in result["outputs"]] == [False, False]
    assert result["fault"]["input_error"] > 0.02  # far more than one iteration adds
    assert "Y/M" in result["fault"]["partition"]["nodes"]


def test_an_overflow_that_does_no_harm_is_not_blamed(verify):
    body = """u = MatMul(x, up) huge = MatMul(u, more) v = MatMul(x, w) both = Concat<axis=0>(huge, v)
        gate = Sigmoid(both) b = MatMul(x, w2) c = Add(b, offset) n = LayerNormalization(c, one)
        y = MatMul(n, w)"""
    one, weights = np.ones(32, np.float32), {"up": matrix(300, 1), "more": matrix(900, 2)}
    model = parse(
        "float[8,32] x",
        body,
        "gate y",
        w=matrix(),
        w2=matrix(1, 3),
        offset=one * 500,
        one=one,
        **weights,
    )
    result = verify(named(model), "--precision", "fp16")
    assert [row["passed"] for row in result["outputs"]] == [True, False]
    assert (result["fault"]["kind"], result["suggestion"]["keep_fp32"]) == ("drift", ["B"])


def test_only_some_values_of_an_output_overflow(verify):
    model = parse("float[8,32] x", "a = MatMul(x, w) b = MatMul(a, w) y = Relu(b)", w=matrix(200))
    result = verify(model, "--precision", "fp16")
    assert result["outputs"][0]["problem"].endswith("of 256 values are not finite")
    assert result["outputs"][0]["passing_tolerance"] is None
    assert result["suggestion"]["keep_fp32"] == ["MatMul_1"]


def test_a_mismatch_beside_infinities_that_belong(verify):
    body = "h = MatMul(x, w) t = Tanh(h) a = MatMul(t, w) r = Relu(a) y = Log(r)"
    model = parse("float[8,32] x", body, w=matrix())
    assert verify(model, "--precision", "fp16", "--tolerance", 1e-5)["fault"]["kind"] == "drift"


def test_drift_that_changes_a_shape_is_located(verify):
    body = "a = MatMul(x, w) b = Add(a, offset) t = Transpose(b) p = MatMul(t, id) m = Greater(p, limit) y = NonZero(m)"
    model = parse(
        "float[32,32] x",
        body,
        w=matrix(),
        id=np.eye(32, dtype=np.float32),
        offset=2000.0,
        limit=2000.2,
    )
    result = verify(named(model), "--precision", "fp16")
    assert result["outputs"][0]["problem"].startswith("the reference has shape")
    assert "M" in result["fault"]["partition"]["nodes"]
    assert result["suggestion"]["keep_fp32"] == ["A", "P"]


def test_the_printed_tolerance_passes_and_a_tighter_one_does_not(device, verify):
    model, flags = slowly(), ("--precision", "fp16", "--no-suggest", "--tolerance")
    needed = verify(model, *flags, 0, device=device)["outputs"][0]["passing_tolerance"]
    assert verify(model, *flags, needed, device=device)["passed"]
    assert not verify(model, *flags, needed * 0.9, device=device)["passed"]


def test_flags_can_be_pasted_whatever_the_names(verify):
    model = named(in_a_product())
    model.graph.node[3].name, model.graph.node[4].name = "it's $HOME", "-a\n\x1b[2J'\\"
    printed = verify(model, "--precision", "fp16", text=True).stdout
    assert "First to overflow: partition " in printed
    assert "\x1b" not in printed
    echo = subprocess.run(
        ["bash", "-c", f"printf '%s\\0' {printed.splitlines()[-1]}"], capture_output=True, text=True
    )
    assert verify(model, *echo.stdout.split("\0")[:-1])["passed"]


def test_a_suggestion_keeps_what_was_already_kept(verify):
    result = verify(named(in_a_product()), "--precision", "fp16", "--keep-fp32", "C")
    assert (
        shlex.join(result["suggestion"]["flags"]) == "--precision fp16 --keep-fp32 C --keep-fp32 D"
    )


def test_a_compiled_model_is_verified_with_its_own_options_and_shapes(device, tmp_path):
    onnx.save(with_open_shapes(named(in_a_product())), source := tmp_path / "m.onnx")
    flags, path = ("--device", device, "--tune", "off"), tmp_path / "m.compiled"
    invoke("compile", source, "-o", path, "--shape", "8x32", "--precision", "fp16", *flags)
    result = json.loads(invoke("verify", path, "--json", *flags).stdout)
    assert result["reference"].startswith("ONNX Runtime")
    assert result["fault"]["partition"]["shape"] == [8, 32]
    assert invoke("verify", path, *result["suggestion"]["flags"], *flags).exit_code == 0
    assert json.loads(invoke("report", path, "--json", *flags).stdout)["precision"] == "fp16"


def test_nothing_is_suggested_where_the_model_itself_is_in_float16(verify, tmp_path):
    w = np.eye(32, dtype=np.float16) * 300
    model = parse(
        "float16[8,32] x",
        "a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, v)",
        w=w,
        v=w / 300 / 300,
    )
    np.save(tmp_path / "y.npy", random_inputs(model)["x"] * 300)
    printed = verify(model, "-e", tmp_path / "y.npy", text=True).stdout
    assert "First to overflow: partition 1" in printed
    assert "Neither --keep-fp32 nor --precision fp32 mends it." in printed


@pytest.mark.gpu
def test_tf32_drift_is_mended_by_fp32(verify):
    result = verify(slowly(), "--tolerance", 1e-4, device="cuda")
    assert result["fault"]["kind"] == "drift"
    assert result["suggestion"]["flags"] == ["--precision", "fp32"]


def test_stored_outputs(device, tmp_path):
    invoke("run", DIGITS, "-i", DIGIT, "-o", tmp_path / "out.npz", "--device", "cpu")
    logits = np.load(tmp_path / "out.npz")["logits"]
    np.save(tmp_path / "wrong.npy", -logits)
    onnx.save_tensor(onnx.numpy_helper.from_array(logits), tmp_path / "out.pb")
    command = "verify", DIGITS, "-i", DIGIT, "--device", device, "-e"
    np.save(tmp_path / "run=3.npy", logits)
    named = (f"logits={tmp_path / name}" for name in ("out.pb", "run=3.npy"))
    for right in (tmp_path / "out.npz", *named):
        result = invoke(*command, right)
        assert (result.exit_code, result.stderr) == (0, "")
        assert "against stored outputs" in result.stdout and "ok    logits" in result.stdout
    result = invoke(*command, tmp_path / "wrong.npy")
    assert result.exit_code == 1
    assert "The reference may be for other inputs" in result.stdout


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"logit": np.ones(10)}, "there is no output 'logit'; the model gives 'logits'"),
        ({"logits": np.array(["a"])}, "store numbers"),
        ({}, "hold no array"),
    ],
)
def test_stored_outputs_that_check_nothing_are_an_error(tmp_path, arrays, message):
    np.savez(tmp_path / "out.npz", **arrays)
    result = invoke("verify", DIGITS, "-e", tmp_path / "out.npz", "--device", "cpu")
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_without_onnxruntime_the_cpu_executor_is_the_reference(verify, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = verify(named(in_a_product()), "--precision", "fp16")
    assert result["reference"] == "the CPU executor in fp32"
    assert result["suggestion"]["keep_fp32"] == ["C", "D"]


def test_a_model_that_onnxruntime_refuses_still_gets_a_reference(verify):
    model = parse("double[1,2,4,4] x", "y = ConvTranspose(x, w)", weights="double[2,2,3,3] w")
    result = verify(model, text=True)
    assert result.exit_code == 0
    assert "ONNX Runtime cannot run the model" in result.stderr


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([1e300, 0.0], [2e300, 0.0], 0.5),
        ([0.25], [0.0], 0.25),
        ([np.nan, -np.inf, 1.0], [np.nan, -np.inf, 1.0], 0),
        ([np.inf], [1.0], np.inf),
        ([1.0], [np.nan], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([1.0], [[1.0]], np.inf),
        ([2**62, 1, 2, 3], [2**62 + 1, 1, 2, 3], 0.25),
        ([True, False], [True, True], 0.5),
        ([], [], 0),
    ],
)
def test_errors(got, expected, error):
    assert difference(np.array(got), np.array(expected)).error == pytest.approx(error)


def test_a_buffer_from_the_device_is_read_in_its_layout():
    y = Value(TensorType(FLOAT32, (1, 3, 4, 5)))
    y.layout = Layout.dense(BFLOAT16, y.shape, (0, 2, 3, 1))
    array = np.arange(60).reshape(y.shape).astype(BFLOAT16)
    np.testing.assert_array_equal(unflattened(y, array.transpose(0, 2, 3, 1).flatten()), array)


@pytest.mark.parametrize("needed", [{"0"}, {"99"}, {"3", "40"}, {"absent"}])
def test_the_search_finds_just_what_is_needed(needed):
    found = shortest_remedy([*map(str, range(100))], needed.issubset)
    assert (found and set(found)) == (None if "absent" in needed else needed)


def test_a_kept_node_is_stored_wide_and_the_rest_stay_narrow(device):
    found = partitions(named(in_a_product()), device=device, precision="fp16", keep_fp32=["C", "D"])
    types = {p["nodes"][0]: p["dtype"] for p in found if p["kind"] == "matmul"}
    assert (types["A"], types["C"]) == ("float16", "float32")


def test_keeping_a_loop_keeps_its_body(device):
    assert_mends(named(in_a_loop()), {"precision": "fp16", "keep_fp32": ["Z"]}, device, 1e-2)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["MatMul_00"], "there is no node 'MatMul_00' to keep in fp32\n  did you mean 'MatMul_0'"),
        (["r"], "did you mean 'Relu_1'"),
        (["?"], "lists the names"),
        ("MatMul_0", "give a list of node names"),
    ],
)
def test_unknown_nodes_cannot_be_kept(names, message):
    with pytest.raises(onnx2cudnn.InputError, match=message):
        onnx2cudnn.Session(in_a_product(), device="cpu", precision="fp16", keep_fp32=names)


def test_it_does_not_advise_running_itself(tmp_path):
    model = parse(
        "float[8,32] x", "a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w)", w=matrix(200)
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    arguments = path, "--precision", "fp16", "--device", "cpu"
    assert "holds NaN" in invoke("run", *arguments).stderr
    assert "holds NaN" not in invoke("verify", *arguments).stderr
