"""Damages model files at random. Each must then be refused with an `Error`, or run rightly."""

import contextlib
import functools
import math
import multiprocessing
import os
import random
import signal
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from onnx2cudnn import Error, Session
from tests import generated, offline
from tests.differential import distance
from tests.support import onnxruntime_session

_INTEGERS = [*range(-3, 9), 16, 100, -100, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, math.inf, -math.inf, math.nan]
_TYPES = ["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "uint64", "bool"]


@functools.cache
def _node_tests():
    """ONNX's own tests, grouped by op so that each op gets an equal share."""
    from tests.test_conformance import CASES

    groups = {}
    for case in CASES.values():
        nodes = case.model.graph.node
        groups.setdefault(nodes[0].op_type if len(nodes) == 1 else len(nodes) % 16, []).append(case)
    return list(groups.values())


def original(draw):
    """A model and its inputs."""
    if draw.random() < 0.25:
        case = generated.generate(draw.randrange)
        return case.model, case.inputs
    case = draw.choice(draw.choice(_node_tests()))
    arrays = [
        numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
        for x in case.data_sets[0][0]
    ]
    names = (x.name for x in case.model.graph.input)
    return onnx.load_from_string(case.model.SerializeToString()), dict(
        zip(names, arrays, strict=False)
    )


def damage_bytes(draw, content):
    """What a bad disk or download does."""
    content = bytearray(content)
    for _ in range(draw.choice([1, 1, 2, 8])):
        # Structure is densest near the ends of a file, and weights fill the middle.
        at = draw.randrange(min(len(content), draw.choice([600, len(content)])) or 1)
        at, span = draw.choice([at, max(len(content) - 1 - at, 0)]), draw.choice([1, 1, 4, 64])
        piece = content[at : at + span]
        flipped = bytes(byte ^ 1 << draw.randrange(8) for byte in piece[:1]) + piece[1:]
        content[at : at + span] = draw.choice(
            [flipped] * 4 + [draw.randbytes(len(piece)), bytes(len(piece)), b"", piece * 2]
        )
    return bytes(content[: draw.randrange(len(content) + 1)] if draw.random() < 0.1 else content)


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        for child in (value if field.is_repeated else [value]) if field.message_type else ():
            yield from _fields(child)


def _values(message, field):
    value = getattr(message, field.name)
    return list(value) if field.is_repeated else [value]


def _change_field(draw, model):
    """What a faulty exporter or editing script does: the file parses, and its meaning is off."""
    fields = list(_fields(model))
    message, field = draw.choice(fields)
    value, old = getattr(message, field.name), _values(message, field)
    at = draw.randrange(len(old))
    if draw.random() < 0.1 or (field.message_type and not field.is_repeated):
        message.ClearField(field.name)
    elif field.is_repeated and (field.message_type or draw.random() < 0.3):
        value.append(old[at]) if draw.random() < 0.5 else value.pop(at)
    else:
        options = [x for other, kind in fields if kind == field for x in _values(other, kind)]
        if field.name == "op_type":
            options = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
        elif isinstance(old[at], bytes):
            options = [damage_bytes(draw, old[at])]
        else:
            options += {int: _INTEGERS, float: _FLOATS, str: [""]}[type(old[at])]
        with contextlib.suppress(ValueError):  # the number is too large for the field
            new = draw.choice(options)
            value.__setitem__(at, new) if field.is_repeated else setattr(message, field.name, new)


def _add_attribute(draw, model):
    node = draw.choice(model.graph.node)
    if declared := onnx.defs.get_schema(node.op_type).attributes:
        name = draw.choice(sorted(declared))
        value = {
            "INT": draw.choice(_INTEGERS),
            "INTS": draw.choices(_INTEGERS[:13], k=draw.choice([1, 2, 2, 4])),
            "FLOAT": draw.choice(_FLOATS),
        }.get(declared[name].type.name)
        if value is not None:
            kept = [a for a in node.attribute if a.name != name]
            del node.attribute[:]
            node.attribute.extend([*kept, helper.make_attribute(name, value)])


def _change_operand(draw, model, inputs):
    """Gives one tensor another shape, type or element, as an input or as a weight."""
    graph = model.graph
    arrays = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    arrays |= {name: x for name, x in inputs.items() if isinstance(x, np.ndarray | np.generic)}
    if not arrays:
        return
    array = np.array(arrays[name := draw.choice(sorted(arrays))])
    kind = draw.choice(["shape", "shape", "element", "element", "type"])
    if kind == "shape":
        shape, axis = list(array.shape), draw.randrange(array.ndim + 1)
        shape[axis : axis + draw.choice([1, 1, 1, 0])] = draw.choice([[0], [1], [2], [5], []])
        array = np.resize(array, shape)
    elif kind == "type":
        array = array.astype(draw.choice(_TYPES))
    elif array.size:
        number = np.array(draw.choice(_INTEGERS if array.dtype.kind in "iu" else _FLOATS))
        array.flat[draw.randrange(array.size)] = number.astype(array.dtype)
    for entries in (graph.input, graph.initializer):
        for entry in [x for x in entries if x.name == name]:
            entries.remove(entry)
    inputs.pop(name, None)
    tensor = numpy_helper.from_array(array, name)
    if draw.random() < 0.5:
        graph.initializer.append(tensor)
    else:
        graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, array.shape))
        inputs[name] = array


def mutant(seed):
    """How it was damaged, the file's bytes, and inputs for it."""
    draw = random.Random(seed)
    model, inputs = original(draw)
    for output in model.graph.output:
        output.ClearField("type")
    kind = draw.choice(["bytes", "field", "field", "operand", "operand", "attribute"])
    with np.errstate(all="ignore"):
        if kind == "attribute":
            _add_attribute(draw, model)
        for _ in range(draw.choice([1, 1, 2])):
            if kind == "field":
                _change_field(draw, model)
            elif kind == "operand":
                _change_operand(draw, model, inputs)
    content = model.SerializeToString()
    return kind, damage_bytes(draw, content) if kind == "bytes" else content, inputs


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


def judge(content, inputs):
    """Gives "refused", "agreed" with both oracles, or "ran" where they give no common answer."""
    try:
        with Session(content, device="cpu", precision="fp32") as session:
            outputs = session.run({x.name: inputs.get(x.name) for x in session.inputs})
            offline.kernel_sources(session)
    except Error:
        return "refused"
    if not (expected := _consensus(content, inputs)):
        return "ran"
    for name, wanted in expected.items():
        assert _agree(outputs[name], wanted, 10), f"{name} is {outputs[name]!r}, and not {wanted!r}"
    return "agreed"


def _agree(got, expected, slack=1):
    if not isinstance(got, np.ndarray) or not isinstance(expected, np.ndarray):
        return False
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    if got.dtype.kind in "biu":
        return np.array_equal(got, expected)
    tolerance = slack * (1e-3 if got.itemsize == 2 else 1e-5)
    return np.isfinite(expected).all() and distance(got, expected) <= tolerance


def _has_unspecified_effect(array):
    """ONNX does not say what a pool makes of NaN, or whether a norm's squares may overflow."""
    return array.dtype.kind == "f" and not ((np.abs(array) < 1e18) | np.isinf(array)).all()


def _consensus(content, inputs):
    """The outputs on which ONNX Runtime and ONNX's reference agree. Either may crash or hang."""
    ours, theirs = multiprocessing.Pipe()
    with warnings.catch_warnings(action="ignore"):
        if not (child := os.fork()):
            try:
                signal.alarm(5)
                session = onnxruntime_session(model := onnx.load_from_string(content))
                feeds = {x.name: np.asarray(inputs[x.name]) for x in session.get_inputs()}
                weights = map(numpy_helper.to_array, model.graph.initializer)
                assert not any(map(_has_unspecified_effect, (*feeds.values(), *weights)))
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
