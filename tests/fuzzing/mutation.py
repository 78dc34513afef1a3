"""Damages models and compiled files at random."""

import contextlib
import io
import json
import math
import random
import zipfile

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx2cudnn import Error
from onnx2cudnn._api import archive, compiled_model
from onnx2cudnn._runtime.programs.storing import ProgramWriter
from onnx2cudnn._runtime.stored.codec import NotStorable
from tests.fuzzing import generated, variants
from tests.runtime.recording import Recorder

_INTEGERS = [*range(-3, 9), 16, 100, -100, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, math.inf, -math.inf, math.nan]


def original(draw):
    """A model and its inputs."""
    if draw.random() < 0.25:
        case = generated.generate(draw.randrange)
        for output in case.model.graph.output:
            output.ClearField("type")
        return case.model, case.inputs
    return variants.node_test(draw)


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
        array = array.astype(draw.choice(variants.TYPES))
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
    kind = draw.choice(["bytes", "field", "field", "operand", "operand", "attribute"])
    if draw.random() < 0.2:
        variants.freeze(draw, model, inputs)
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


def _changed_json(draw, data):
    """`data` with one part, at any depth, dropped or replaced."""
    if not isinstance(data, dict | list) or not data or draw.random() < 0.1:
        odd = [None, True, "", "fp16", [], {}, ["a"], [[1]], {"a": 1}, "\ud800", 10**400]
        return draw.choice(draw.choice([odd, _INTEGERS, _FLOATS]))
    key = draw.choice(list(data) if isinstance(data, dict) else range(len(data)))
    if draw.random() < 0.2:
        del data[key]
    else:
        data[key] = _changed_json(draw, data[key])
    return data


def _change_members(draw, members):
    """What unpacking an archive, editing it and packing it again does."""
    name, at = members[position := draw.randrange(len(members))][0], draw.randrange(len(members))
    content = members.pop(position)[1]
    options = [[], [(name, content)], [(f"folder/{name}", content)], [(name, b"")]]
    if name.startswith("tensors"):  # a model cut between its fields would be another valid model
        options += [[(name, content[:-4])], [(name, content + bytes(4))]]
    members[at:at] = draw.choice(options)


def _programs(model, inputs):
    """As a GPU would store them, if it could."""
    with contextlib.suppress(Error, NotStorable):
        recorder = Recorder(model.SerializeToString())
        recorder.run(**inputs)
        return ProgramWriter(recorder.engine)


def compiled_mutant(seed):
    """As `mutant`, for a compiled file. Last comes the model that it stands for."""
    draw = random.Random(seed)
    kind = draw.choice(["bytes", "bytes", "manifest", "manifest", "members", "edited", "model"])
    model, inputs = original(draw)
    if kind == "model":
        _change_field(draw, model)
    meaning, file = model.SerializeToString(), io.BytesIO()
    shapes = {name: x.shape for name, x in inputs.items() if isinstance(x, np.ndarray)}
    programs = _programs(model, inputs) if kind != "model" and draw.random() < 0.5 else None
    settings = archive.Settings(shapes=[shapes], target="the CPU")
    compiled_model.pack(file, model, None, settings, programs)
    if kind == "bytes":
        return kind, damage_bytes(draw, file.getvalue()), inputs, meaning
    with zipfile.ZipFile(file) as packed:
        members = [(name, packed.read(name)) for name in packed.namelist()]
    if kind == "manifest":
        members[0] = members[0][0], json.dumps(_changed_json(draw, json.loads(members[0][1])))
    elif kind == "members":
        _change_members(draw, members)
    elif kind == "edited" and programs:  # one member's bytes, with its CRC put right
        name, content = members[at := draw.randrange(1, len(members))]
        members[at] = name, damage_bytes(draw, content)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as packed:
        for name, content in members:
            packed.writestr(zipfile.ZipInfo(name), content)
    return kind, file.getvalue(), inputs, meaning
