"""Judges a model that may be invalid: it must be refused with an `Error`, or run rightly."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import tempfile
import warnings
from unittest import mock

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from onnx2cudnn import DeviceError, Error, Session
from onnx2cudnn._runtime import control_flow
from tests import compiling, offline
from tests.fuzzing.differential import distance
from tests.support import onnxruntime_session, with_open_shapes

_FLOAT_CODES = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "FLOAT16", "DOUBLE")}


def describe(content, inputs):
    try:
        text = onnx.printer.to_text(onnx.load_from_string(content))
    except Exception:
        text = repr(content)
    lines = [
        *text.splitlines()[:60],
        *(
            f"{name} = {np.ravel(x)[:12]}" if isinstance(x, np.ndarray) else name
            for name, x in inputs.items()
        ),
    ]
    return "\n".join(line[:300] for line in lines)


@contextlib.contextmanager
def _on_disk(content):
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        file.write(content)
        file.flush()
        yield file.name


class _LoopsOn(BaseException):
    pass


@contextlib.contextmanager
def _bounded_loops():
    """A damaged trip count may ask for billions of iterations, and to obey it is no hang."""
    call, calls = control_flow._Driver.call, itertools.count()

    def counted(*arguments):
        if next(calls) == 200:
            raise _LoopsOn
        return call(*arguments)

    with mock.patch.object(control_flow._Driver, "call", counted):
        yield


def judge_file(content, inputs, meaning=None):
    """`meaning` is the plain model that a compiled file stands for."""
    try:
        with _on_disk(content) as path, _bounded_loops(), warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", "the model was compiled")
            with Session(path, device="cpu", precision="fp32") as session:
                feeds = {x.name: inputs.get(x.name) for x in session.inputs}
                outputs = session.run(feeds)
                offline.kernel_sources(session)
                _use_otherwise(session, feeds)
    except Error:
        return "refused"
    except _LoopsOn:
        return "loops on"
    return _verdict(meaning or content, inputs, outputs)


def judge_variant(content, inputs, device, open_shapes=False):
    """A variant is small, so a `DeviceError` is no fair refusal of it."""
    model = onnx.load_from_string(content)
    model = with_open_shapes(model) if open_shapes else model
    try:
        with Session(model, device=device, precision="fp32", tune="off") as session:
            outputs = session.run({x.name: inputs.get(x.name) for x in session.inputs})
            if device == "cpu":
                offline.compile_kernels(session)
                compiling.finish()
                offline.ask_cudnn(session)
    except DeviceError:
        raise
    except Error:
        return "refused"
    return _verdict(content, inputs, outputs)


def _verdict(content, inputs, outputs):
    """Gives "agreed" with both oracles, or "ran" where they have no common answer."""
    expected = _consensus(content, inputs)
    for name, wanted in expected.items():
        assert _agree(outputs[name], wanted, 10), f"{name} is {outputs[name]!r}, and not {wanted!r}"
    return "agreed" if expected else "ran"


def _use_otherwise(session, feeds):
    with contextlib.suppress(Error):
        pickle.dumps(session)
    with contextlib.suppress(Error):
        report = session.report({name: x.shape for name, x in feeds.items() if hasattr(x, "shape")})
        assert str(report).encode() and report.to_html().encode()


def _agree(got, expected, slack=1):
    if not isinstance(got, np.ndarray) or not isinstance(expected, np.ndarray):
        return False
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    if got.dtype.kind in "biu":
        return np.array_equal(got, expected)
    tolerance = slack * (1e-3 if got.itemsize == 2 else 1e-5)
    return np.isfinite(expected).all() and distance(got, expected) <= tolerance


def _is_specified(model, feeds):
    """ONNX leaves open a pool of NaN, a quantised infinity, and a norm's overflowing squares.

    It also leaves open whether a window's peak rounds to just below 1, which an integer makes 0.
    """
    for node in model.graph.node:
        types = [a.i for a in node.attribute if a.name == "output_datatype"]
        if node.op_type.endswith("Window") and set(types) - _FLOAT_CODES:
            return False
    quantises = any("Quantize" in node.op_type for node in model.graph.node)
    arrays = *feeds.values(), *map(numpy_helper.to_array, model.graph.initializer)
    return all(
        ((np.abs(x) < 1e18) | (np.isinf(x) & (not quantises))).all()
        for x in arrays
        if x.dtype.kind == "f"
    )


def _consensus(content, inputs):
    """The outputs on which ONNX Runtime and ONNX's reference agree. Either may crash or hang."""
    ours, theirs = multiprocessing.Pipe()
    with warnings.catch_warnings(action="ignore"):
        if not (child := os.fork()):
            try:
                signal.alarm(5)
                session = onnxruntime_session(model := onnx.load_from_string(content))
                feeds = {x.name: np.asarray(inputs[x.name]) for x in session.get_inputs()}
                assert _is_specified(model, feeds)
                results = session.run(None, feeds), ReferenceEvaluator(content).run(None, feeds)
                named = zip(session.get_outputs(), *results, strict=True)
                theirs.send({y.name: a for y, a, b in named if _agree(a, b)})
            finally:
                os._exit(0)
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return {}
    finally:
        ours.close()
        os.waitpid(child, 0)
