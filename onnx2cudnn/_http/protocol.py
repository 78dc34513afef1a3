"""The bodies of inference requests and replies. Each is JSON, and then any binary tensors."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

import numpy as np

from onnx2cudnn._ir.types import BFLOAT16, BOOL, FLOATS, INTEGERS, Array, DType, Shape
from onnx2cudnn._util.errors import InputError

T = TypeVar("T")

JSON_LENGTH = "Inference-Header-Content-Length"
DATATYPES: dict[DType, str] = {
    BOOL: "BOOL",
    **{dtype: dtype.name.upper() for dtype in INTEGERS},
    **{dtype: "BF16" if dtype == BFLOAT16 else f"FP{8 * dtype.itemsize}" for dtype in FLOATS},
}
_DTYPES = {name: dtype for dtype, name in DATATYPES.items()}
# Triton's extensions that would change the answer, and that this server lacks.
_UNSUPPORTED = "classification", "shared_memory_region", "sequence_id", "priority", "timeout"
_MOST_AXES = 32
_ELEMENTS_AT_ONCE = 1 << 14  # as JSON, since other threads wait while one call encodes


class Refusal(InputError):
    """A request's error that has a status of its own."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class InferRequest(NamedTuple):
    id: str | None
    inputs: dict[str, Array]
    outputs: dict[str, bool]  # those that are asked for, and whether as binary


def decode(body: bytes, json_length: str | None, outputs: Collection[str]) -> InferRequest:
    """`outputs` are the model's."""
    length = len(body) if json_length is None else _length(json_length, len(body))
    try:
        document = json.loads(body[:length])
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not JSON: {error}") from None
    as_binary = _field(_parameters(document), "binary_data_output", bool, False)
    inputs, rest = dict[str, Array](), memoryview(body)[length:]
    for tensor in _field(document, "inputs", list):
        if (name := _field(tensor, "name", str)) in inputs:
            raise InputError(f"input {name!r} is given twice; keep one")
        try:
            inputs[name], rest = _tensor(tensor, rest)
        except InputError as error:
            raise InputError(f"input {name!r}: {error}") from None
    if rest:
        raise InputError(f"{len(rest)} bytes follow the last binary tensor")
    asked = {
        _field(each, "name", str): _field(_parameters(each), "binary_data", bool, as_binary)
        for each in _field(document, "outputs", list, [])
    }
    for name in asked.keys() - outputs:
        gives = ", ".join(map(repr, outputs))
        raise InputError(f"there is no output {name!r}; the model gives {gives}")
    wanted = asked or dict.fromkeys(outputs, as_binary)
    return InferRequest(_field(document, "id", str, "") or None, inputs, wanted)


def _length(text: str, most: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
        raise InputError(f"{JSON_LENGTH} is {text!r}, and the body has {most} bytes")
    return int(text)


def _field(parent: Any, name: str, kind: type[T], default: T | None = None) -> T:
    if not isinstance(parent, dict):
        raise InputError(f"an object with {name!r} is needed where there is {parent!r:.40}")
    value = default if parent.get(name) is None else parent[name]
    if type(value) is not kind:
        raise InputError(f"{name!r} must be a {kind.__name__}, and is {value!r:.40}")
    return value


def _parameters(parent: Any) -> dict[str, Any]:
    parameters = _field(parent, "parameters", dict, {})
    for name in filter(parameters.get, _UNSUPPORTED):
        raise InputError(f"the parameter {name!r} is not supported")
    return parameters


def _tensor(tensor: Any, binary: memoryview) -> tuple[Array, memoryview]:
    """The array, and the binary data that is left."""
    datatype, shape = _field(tensor, "datatype", str), tuple(_field(tensor, "shape", list))
    if (dtype := _DTYPES.get(datatype)) is None:
        raise InputError(f"its datatype is {datatype!r}; choose from {', '.join(sorted(_DTYPES))}")
    if len(shape) > _MOST_AXES or not all(type(n) is int and 0 <= n < 1 << 31 for n in shape):
        raise InputError(f"its shape is {list(shape)!r:.80}; give whole sizes, none negative")
    if "binary_data_size" not in (parameters := _parameters(tensor)):
        return _reshaped(_from_json(_field(tensor, "data", list), dtype), shape), binary
    nbytes, needed = _field(parameters, "binary_data_size", int), math.prod(shape) * dtype.itemsize
    if not needed == nbytes <= len(binary):
        raise InputError(
            f"its shape needs {needed} bytes, its binary_data_size is {nbytes}, "
            f"and {len(binary)} are left"
        )
    # The copy is aligned, and its booleans are 0 or 1.
    flat = np.frombuffer(binary[:nbytes], np.uint8 if dtype == BOOL else dtype).astype(dtype)
    return _reshaped(flat, shape), binary[nbytes:]


def _from_json(data: list[Any], dtype: DType) -> Array:
    allowed = {bool} if dtype == BOOL else {int} if dtype in INTEGERS else {int, float}
    try:
        elements = np.array(data, object).ravel().tolist()
        if set(map(type, elements)) <= allowed:
            with np.errstate(over="raise"):
                return np.array(elements, dtype)
    except (ArithmeticError, ValueError):
        pass
    raise InputError(f"its data must be {DATATYPES[dtype]} values, flat or evenly nested")


def _reshaped(flat: Array, shape: Shape) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError:
        raise InputError(f"{flat.size} elements do not make the shape {list(shape)}") from None


def encode(
    model: str, request: InferRequest, results: Mapping[str, Array]
) -> tuple[bytes, int | None]:
    """The reply's body and, if binary tensors follow its JSON, the length of that."""
    texts, binaries = [], []
    for name, as_binary in request.outputs.items():
        y = results[name]
        about = {"name": name, "datatype": DATATYPES[y.dtype], "shape": y.shape}
        if as_binary:
            binaries.append(y.tobytes())
            texts.append(json.dumps(about | {"parameters": {"binary_data_size": y.nbytes}}))
        else:
            texts.append(f'{json.dumps(about)[:-1]}, "data": [{",".join(_as_json(y))}]}}')
    head = {"model_name": model, "model_version": "1"} | ({"id": request.id} if request.id else {})
    text = f'{json.dumps(head)[:-1]}, "outputs": [{",".join(texts)}]}}'.encode()
    return b"".join([text, *binaries]), len(text) if binaries else None


def _as_json(y: Array) -> Iterator[str]:
    flat = y.ravel()
    for start in range(0, flat.size, _ELEMENTS_AT_ONCE):
        piece = flat[start : start + _ELEMENTS_AT_ONCE].tolist()
        yield json.dumps(piece, separators=(",", ":"))[1:-1]
