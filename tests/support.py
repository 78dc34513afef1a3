"""Builds small models, and compares them with ONNX Runtime."""

import copy
import functools
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import onnx2cudnn
from onnx2cudnn._cli import main
from onnx2cudnn._device.driver import device_count
from tests import inspection, offline

ROOT = Path(__file__).parent.parent
DIGITS, DIGIT = (ROOT / "models" / name for name in ("digits.onnx", "digit.npy"))
# The largest relative L2 error that each precision may have.
TOLERANCES = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 4e-3, "bf16": 3e-2}
needs_hopper = pytest.mark.architecture(90, 90)
needs_ampere, needs_fp8 = (pytest.mark.architecture(oldest, 999) for oldest in (80, 89))
WITH_TF32 = pytest.param("tf32", marks=needs_ampere)  # for what is fused only on tensor cores


@functools.cache
def has_gpu():
    try:
        return device_count() > 0
    except onnx2cudnn.DeviceError:
        return False


@functools.cache
def gpu_target():
    """What the GPU is planned as, which may be a card that it poses as."""
    with onnx2cudnn.Session(DIGITS, device="cuda") as session:
        return inspection.engine_of(session).device.target


def is_for_want_of_bfloat16(error):
    is_refusal = isinstance(error, onnx2cudnn.DeviceError) and "has no bfloat16" in str(error)
    return is_refusal and not gpu_target().has_bfloat16


def real_model(name, command=None):
    """A file that `tools/fetch_models.py` has fetched, or that another command has made."""
    path = Path(os.environ.get("ONNX2CUDNN_TEST_MODELS", ROOT / "models" / "real")) / name
    if not path.exists():
        command = command or f"python tools/fetch_models.py {name.split('.')[0]}"
        pytest.skip(f"needs `{command}`")
    return path


def call(*command, cwd=ROOT, **options):
    """Runs a command that must succeed, and gives what it printed."""
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, cwd=cwd, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def invoke(*arguments):
    """Runs the command line in this process."""
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


def dims(shape):
    return ",".join(map(str, shape))


def random_array(random, dtype, shape):
    if dtype == np.bool_:
        return np.asarray(random.random(shape) < 0.5)
    if np.issubdtype(dtype, np.integer):
        return np.asarray(random.integers(0 if dtype.kind == "u" else -9, 10, shape, dtype))
    return np.asarray(random.standard_normal(shape)).astype(dtype)


def _declared(info):
    tensor = info.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return dtype, [d.dim_value for d in tensor.shape.dim]


def parse(inputs, body, outputs="y", *, weights="", opset=21, functions="", **constants):
    """A model in ONNX's text form. `weights` are declared like inputs, and get random values."""
    signature = ", ".join(filter(None, (inputs, weights)))
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1, "ai.onnx.preview.training": 1'
    header = f"<ir_version: 10, opset_import: [{imports}]>"
    model = onnx.parser.parse_model(f"{header} g ({signature}) => () {{ {body} }} {functions}")
    graph, random = model.graph, np.random.default_rng(1)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    for info in reversed(graph.input[len(graph.input) - weights.count("[") :]):
        dtype, shape = _declared(info)
        array = random_array(random, dtype, shape)
        if array.ndim > 1 and array.dtype.kind == "f":
            array /= np.sqrt(array.shape[0] if array.ndim == 2 else array[0].size)
        constants[info.name] = array
        graph.input.pop()
    for name, value in constants.items():
        array = np.asarray(value)
        untyped_float = array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic)
        graph.initializer.append(
            onnx.numpy_helper.from_array(array.astype(np.float32) if untyped_float else array, name)
        )
    return model


def random_inputs(model, **given):
    random, defaults = np.random.default_rng(2), {x.name for x in model.graph.initializer}
    needed = [x for x in model.graph.input if x.name not in given and x.name not in defaults]
    return {x.name: random_array(random, *_declared(x)) for x in needed} | given


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 2
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def relative_error(got, expected):
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm((got - expected).ravel()) / max(np.linalg.norm(expected.ravel()), 1e-30)


def assert_close(got, expected, tolerance):
    if isinstance(expected, list):
        for element, wanted in zip(got, expected, strict=True):
            assert_close(element, wanted, tolerance)
        return
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
        return
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    assert relative_error(got[finite], expected[finite]) <= tolerance


def with_open_shapes(model):
    opened = copy.deepcopy(model)
    for info in opened.graph.input:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
    return opened


def check(model, device, precision="fp32", *, expected=None, tolerance=None, **given):
    """Runs three untuned builds of `model`, and compares with ONNX Runtime or `expected`.

    On the CPU, it also compiles the kernels and asks cuDNN. Gives the ops of each step of the last
    build, as in ["conv add relu", "softmax"].
    """
    inputs = random_inputs(model, **given)
    if expected is None:
        expected = onnxruntime_session(model).run(None, inputs)
    tolerance = TOLERANCES[precision] if tolerance is None else tolerance
    # With open shapes and no tuning, the kernels are those that take their sizes as arguments.
    variants = [(with_open_shapes(model), "fastest"), (model, "cudnn"), (model, "fastest")]
    for variant, prefer in variants:
        options = {"device": device, "precision": precision, "tune": "off", "prefer": prefer}
        with onnx2cudnn.Session(variant, **options) as session:
            for _ in range(1 if device == "cpu" else 3):  # the last run is a CUDA graph
                assert_close(list(session.run(inputs).values()), list(expected), tolerance)
            if device == "cpu":
                offline.compile_kernels(session)
                offline.ask_cudnn(session)
            steps = inspection.steps(session)
    return [" ".join(node.op.name for node in step.partition.nodes) for step in steps]


def partitions(model, shapes=None, **options):
    with onnx2cudnn.Session(model, **{"device": "cpu"} | options) as session:
        return session.report(shapes).to_dict()["partitions"]


def primitives(model, **options):
    """The ops that are left to compute, copies aside."""
    return [op for entry in partitions(model, **options) for op in entry["ops"] if op != "copy"]


def readme_blocks(language):
    text = (ROOT / "README.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
