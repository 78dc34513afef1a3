"""Runs a generated case, and judges the results by ONNX Runtime's."""

import copy
import dataclasses
import warnings
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx2cudnn import InputError, Session
from tests import compiling, offline
from tests.support import TOLERANCES, onnxruntime_session, relative_error, with_open_shapes

# How far one rounding can move a value: relative to it, and near zero. Float32's is four
# roundings, as its functions and sums are not exact to the last bit.
_ROUNDING = {
    "fp32": (2**-22, 2**-24),
    "tf32": (2**-11, 2**-24),
    "fp16": (2**-11, 2**-24),
    "bf16": (2**-8, 2**-24),
}


def open_session(case, device, *, open_shapes=False, tune="off", prefer="fastest"):
    model = _in_float16(case.model) if case.precision == "half" else case.model
    model = with_open_shapes(model) if open_shapes or case.later_inputs else model
    precision = case.precision.replace("half", "fp16")
    return Session(model, device=device, precision=precision, tune=tune, prefer=prefer)


def build_offline(case, **build):
    """Compiles the case's kernels and puts its partitions before cuDNN, with no GPU."""
    assert not (why := offline.why_cudnn_cannot_be_asked()), why
    with open_session(case, "cpu", **build) as session:
        for inputs in (case.inputs, *case.later_inputs):
            session.run(inputs)
        offline.compile_kernels(session)
        compiling.finish()
        offline.ask_cudnn(session)
    return "built"


def compare(case, device, **build):
    """Gives "close", or "sensitive" where the graph magnifies rounding errors past the tolerance.

    Such a graph is held to four times what rounding does to ONNX Runtime's own results.
    """
    series = [case.inputs, *case.later_inputs]
    with open_session(case, device, **build) as session:
        rounds = in_rounds(session, series)
    verdicts = {
        _judge(_fixed_to(case, inputs), runs)
        for inputs, runs in zip(series, zip(*rounds, strict=True), strict=True)
    }
    return "sensitive" if "sensitive" in verdicts else "close"


def in_rounds(session, series):
    """The results of each round of `series`. On a GPU, the last runs CUDA graphs.

    Other numbers go through before each, so that a kernel which reads stale memory is wrong.
    """
    if session.device == "cpu":
        return [[*map(session.run, series)]]

    def after_a_decoy(inputs):
        with warnings.catch_warnings(action="ignore"), suppress(InputError):
            session.run({name: x[..., ::-1] if x.ndim else x for name, x in inputs.items()})
        return session.run(inputs)

    return [[*map(after_a_decoy, series)] for _ in range(2)]


def _fixed_to(case, inputs):
    """The case of one shape out of a series."""
    if not case.later_inputs:
        return case
    graph = (model := copy.deepcopy(case.model)).graph
    for x in graph.input:
        for dim, size in zip(x.type.tensor_type.shape.dim, inputs[x.name].shape, strict=True):
            dim.dim_value = size
    for y in graph.output:
        y.type.tensor_type.ClearField("shape")
    return dataclasses.replace(case, model=model, inputs=inputs, later_inputs=())


def _judge(case, runs):
    expected = onnxruntime_session(case.model).run(None, case.inputs)
    half, precision = case.precision == "half", case.precision.replace("half", "fp16")
    verdict = "close"
    for position, wanted in enumerate(expected):
        name = case.model.graph.output[position].name
        for got in (run[name] for run in runs):
            assert (got.dtype, got.shape) == (np.float16 if half else np.float32, wanted.shape)
            if not (error := distance(got, wanted)) <= TOLERANCES[precision]:
                noise = _effect_of_rounding(case, position, wanted, *_ROUNDING[precision])
                assert error <= 4 * noise, (
                    f"{name}{list(got.shape)} is off by {error:.2g}; rounding explains {noise:.2g}"
                )
                verdict = "sensitive"
    return verdict


def distance(got, expected):
    """The relative L2 error or, so that one wrong element shows, a quarter of the largest."""
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return np.inf
    got, expected = got[finite].astype(np.float64), expected[finite].astype(np.float64)
    worst = np.abs(got - expected).max(initial=0) / np.abs(expected).max(initial=1e-30)
    return np.maximum(relative_error(got, expected), worst / 4)


def _in_float16(model):
    graph = (model := copy.deepcopy(model)).graph
    for tensor in (x.type.tensor_type for x in (*graph.input, *graph.output)):
        if tensor.elem_type == onnx.TensorProto.FLOAT:
            tensor.elem_type = onnx.TensorProto.FLOAT16
    for tensor in graph.initializer:
        if tensor.data_type == tensor.FLOAT:
            wide = numpy_helper.to_array(tensor)  # converters saturate, as a mask needs
            narrow = np.where(np.isinf(wide), wide, wide.clip(-65504, 65504)).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(narrow, tensor.name))
    return model


def _effect_of_rounding(case, position, exact, relative, absolute):
    """How far an output moves, at most in 16 draws, when every operand is jittered."""
    graph = (model := onnx.shape_inference.infer_shapes(case.model, data_prop=True)).graph
    shapes = {x.name: x.dims for x in graph.initializer if x.data_type == x.FLOAT}
    for x in (*graph.input, *graph.value_info, *graph.output):
        if (tensor := x.type.tensor_type).elem_type == onnx.TensorProto.FLOAT:
            shapes[x.name] = [d.dim_value for d in tensor.shape.dim]
    nodes, noises = [], {}

    def jittered(x):
        shape = shapes[x]
        for op, bounds in (("Mul", (1 - relative, 1 + relative)), ("Add", (-absolute, absolute))):
            noises[noise := f"noise{len(noises)}"] = *bounds, shape
            graph.input.append(helper.make_tensor_value_info(noise, onnx.TensorProto.FLOAT, shape))
            nodes.append(helper.make_node(op, [x, noise], [x := f"after_{noise}"]))
        return x

    for node in case.model.graph.node:
        count = 1 if node.op_type == "Pow" else len(node.input)  # an exponent stays whole
        operands = [jittered(x) if x in shapes else x for x in node.input[:count]]
        nodes.append(helper.make_node(node.op_type, operands + node.input[count:], node.output))
        nodes[-1].attribute.extend(node.attribute)
    graph.output[position].name = jittered(graph.output[position].name)
    del graph.node[:]
    graph.node.extend(nodes)
    session, random, effect = onnxruntime_session(model), np.random.default_rng(0), 0
    for _ in range(16):
        drawn = {name: np.asarray(random.uniform(*how), np.float32) for name, how in noises.items()}
        effect = max(effect, distance(session.run(None, case.inputs | drawn)[position], exact))
    assert np.isfinite(effect), "the graph is not continuous"
    return effect
