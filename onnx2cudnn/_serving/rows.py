"""What a model and a request must be like for their first axes to be joined and split."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from onnx2cudnn._api.inputs import check_names, check_shape, host_array
from onnx2cudnn._device.borrowing import is_on_device
from onnx2cudnn._importer.model import Model
from onnx2cudnn._ir.interface import TensorInfo
from onnx2cudnn._ir.types import Array, DType, Shape
from onnx2cudnn._util.errors import InputError

Arrays: TypeAlias = Mapping[str, Array]
# Each input's name, element type and shape, in the order that the caller has them.
Signature: TypeAlias = tuple[tuple[str, DType, Shape], ...]


class NotBatchable(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the model's first axis is not an independent batch: {reason}")

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


def check_declarations(model: Model) -> None:
    if not model.inputs:
        raise NotBatchable("it has no inputs")
    for role, infos in (("input", model.inputs), ("output", model.outputs)):
        for info in infos:
            if why := _why_no_rows(info, is_input=role == "input"):
                raise NotBatchable(f"{role} {info.name!r} {why}")


def _why_no_rows(info: TensorInfo, is_input: bool) -> str | None:
    if info.kind == "sequence" or info.optional:
        return "is a sequence or an optional"
    # Exporters often leave an output's shape as it was for their example.
    if not is_input or info.shape is None:
        return None
    if not info.shape:
        return "is a scalar"
    if isinstance(info.shape[0], int):
        return f"has a first size that is fixed at {info.shape[0]}, and not open"
    return None


def checked_request(model: Model, inputs: Mapping[str, Any]) -> Arrays:
    """The inputs in the model's order and types. All have the same number of rows."""
    if not isinstance(inputs, Mapping):
        raise InputError("inputs must map names to arrays")
    if inputs.keys() != (names := {info.name for info in model.inputs}):
        check_names(model, inputs)
        extra = min(inputs.keys() - names)
        raise InputError(f"input {extra!r} has a default, which a batch shares; use session.run")
    arrays = {}
    for info in model.inputs:
        given = inputs[info.name]
        if type(given) is not np.ndarray and is_on_device(given):
            raise InputError(f"input {info.name!r} is on a GPU; give it to session.run")
        arrays[info.name] = host_array(info, given)
        check_shape(info, arrays[info.name].shape)
    if len(counts := {x.shape[:1] for x in arrays.values()}) > 1 or counts <= {(), (0,)}:
        shapes = ", ".join(f"{name!r} is {x.shape}" for name, x in arrays.items())
        raise InputError(f"a request's inputs must have the same first size, 1 or more: {shapes}")
    return arrays


def signature_of(inputs: object) -> Signature:
    """Empty unless they are plain arrays. A signature that has passed needs no checks."""
    if type(inputs) is not dict:
        return ()
    each = [(name, x.dtype, x.shape) for name, x in inputs.items() if type(x) is np.ndarray]
    return tuple(each) if len(each) == len(inputs) else ()


def check_rows(outputs: Arrays, count: int) -> None:
    for name, y in outputs.items():
        if not isinstance(y, np.ndarray) or y.shape[:1] != (count,):
            found = f"has shape {y.shape}" if isinstance(y, np.ndarray) else "is not a tensor"
            raise NotBatchable(f"for {count} rows, output {name!r} {found}")
