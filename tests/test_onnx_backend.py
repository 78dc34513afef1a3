"""ONNX's own node tests, at their own tolerances, through `onnx2cudnn.onnx_backend`."""

import re
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from onnx2cudnn import Error, InputError, onnx_backend
from onnx2cudnn._ir.types import DTYPES
from tests.support import has_gpu, parse
from tools import operator_table

_OLD_ONNX = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
_RANDOM = "expects the very numbers that NumPy's generator drew"

# Patterns for the names of the tests that fail. One that passes fails the run.
KNOWN_FAILURES = {
    "bernoulli.*|training_dropout(_default)?(_mask)?": _RANDOM,
    "image_decoder_.*": "decoding image files is not tensor work",
    "dequantizepacked_empty": "the GGUF formats with blocks of over 32 are not implemented",
    "dft_inverse(_opset19)?": "expects the rounding error of a float32 FFT where the result is 0",
    "logsoftmax_small_log_probability_float(32|64)_.*_expanded(_ver18)?": (
        "the graph takes Log of a sum that has rounded to 1, and expects the exact result"
    ),
} | (
    {
        "maxunpool_export_with_output_shape": "its indices are wrong before onnx 1.24",
        "resize_downsample_scales_(linear|cubic)_align_corners": (
            "its corners are not aligned before onnx 1.24"
        ),
    }
    if _OLD_ONNX
    else {
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
            "counts what a window overhangs the padding by, unlike the other tests and ONNX Runtime"
        ),
    }
)
# ONNX takes these tests' expected values from ml_dtypes, whose older releases wrap as we do.
with np.errstate(invalid="ignore"):
    _CASTS_WRAP = np.float32([9]).astype(ml_dtypes.int4) != 0
if not _CASTS_WRAP:
    KNOWN_FAILURES["cast(like)?_FLOAT(16)?_to_U?INT[24](_expanded)?"] = (
        "casts floats that are out of range, which ONNX leaves undefined"
    )
# These fail on a GPU only.
KNOWN_GPU_FAILURES = {
    "attention_4d_(fp16|causal_fp16(_expanded)?|gqa_with_past_and_present_fp16_expanded)": (
        "allows one float16 step, and fused attention rounds its weights before normalising them"
    ),
}


def _has_supported_type(declared):
    if declared.HasField("tensor_type"):
        return onnx.helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type) in DTYPES
    return _has_supported_type(getattr(declared, declared.WhichOneof("value")).elem_type)


def _cases_in_scope():
    """The tests of the default domain, on tensors, sequences and optionals of supported types."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return {
        case.name.removeprefix("test_"): case
        for case in cases
        if not any(node.domain for node in case.model.graph.node)
        and all(
            _has_supported_type(x.type) for x in (*case.model.graph.input, *case.model.graph.output)
        )
    }


CASES = _cases_in_scope()


def _known_failure(name):
    return next((why for names, why in KNOWN_FAILURES.items() if re.fullmatch(names, name)), None)


def _arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _compare(expected, got, case):
    assert len(got) == len(expected)
    for wanted, result in zip(expected, got, strict=True):
        if isinstance(wanted, list):  # ONNX's comparison cannot take a sequence that holds a scalar
            assert isinstance(result, list)
            _compare(wanted, result, case)
        else:
            Runner.assert_similar_outputs([wanted], [result], case.rtol, case.atol)


def _parameter(name):
    why = _known_failure(name)
    failure = pytest.mark.xfail(reason=why, strict=True, raises=(AssertionError, Error))
    return pytest.param(name, marks=[failure] if why not in (None, _RANDOM) else [])


@pytest.mark.parametrize("name", [*map(_parameter, CASES)])
def test_node(device, name, request):
    case = CASES[name]
    for names, why in KNOWN_GPU_FAILURES.items() if device == "cuda" else ():
        if re.fullmatch(names, name):
            request.applymarker(pytest.mark.xfail(reason=why, strict=True, raises=AssertionError))
    for inputs, outputs in case.data_sets:
        got, expected = (
            onnx_backend.run_model(case.model, _arrays(inputs), device),
            _arrays(outputs),
        )
        if _known_failure(name) == _RANDOM:  # a few random bits can match by chance
            assert [(y.dtype, y.shape) for y in got] == [(y.dtype, y.shape) for y in expected]
            pytest.xfail(_RANDOM)
        _compare(expected, got, case)


def test_nearly_all_node_tests_pass():
    """Those on strings and of other domains count as failures."""
    with warnings.catch_warnings(action="ignore"):
        every = load_model_tests(kind="node")
    assert sum(not _known_failure(name) for name in CASES) >= 0.95 * len(every)


@pytest.mark.skipif(not operator_table.knows_every_operator(), reason="needs another onnx")
def test_operator_table_is_current():
    page = operator_table.PAGE.read_text()
    assert operator_table.table() in page, "run `python tools/operator_table.py`"


def test_backend_takes_lists_mappings_and_single_arrays(device):
    model, x = parse("float[2] x", "y = Neg(x) z = Abs(x)", "y z"), np.float32([1, -2])
    prepared = onnx_backend.prepare(model, device.upper())
    with prepared.session:
        for inputs in ([x], {"x": x}, x):
            outputs = prepared.run(inputs)
            assert (outputs[0].tolist(), outputs["z"].tolist()) == ([-1, 2], [1, 2])
        with pytest.raises(InputError, match="2 inputs were given"):
            prepared.run([x, x])


def test_backend_runs_one_node(device):
    node = onnx.helper.make_node("Mul", ["x", "x"], ["y"])
    (y,) = onnx_backend.run_node(node, [np.int32([3, -4])] * 2, device)
    assert y.tolist() == [9, 16]


def test_backend_says_what_it_supports():
    answers = [*map(onnx_backend.supports_device, ("CPU", "CUDA", "CUDA:99", "TPU"))]
    assert answers == [True, has_gpu(), False, False]
    assert onnx_backend.is_compatible(parse("float[2] x", "y = Neg(x)"))
    assert not onnx_backend.is_compatible(parse("float[2] x", "y = local.Unknown(x)"))
