"""Checks what a caller feeds against what the model takes, and makes sample inputs."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from onnx2cudnn._ir.interface import Interface, TensorInfo
from onnx2cudnn._ir.types import DTYPES, FLOAT32, FLOATS, INTEGERS, Array, DType, Shape
from onnx2cudnn._util.errors import InputError


def describe_shape(shape: Iterable[int | str | None]) -> str:
    return f"({', '.join('?' if size is None else str(size) for size in shape)})"


def check_output_name(model: Interface, name: str) -> None:
    if name not in (names := model.output_names):
        gives = ", ".join(map(repr, names))
        raise InputError(f"there is no output {name!r}; the model gives {gives}")


def chosen_outputs(model: Interface, only: object) -> frozenset[str]:
    is_collection = isinstance(only, Collection) and not isinstance(only, str | bytes)
    if not (is_collection and (names := list(cast(Collection[str], only)))):
        raise InputError(
            f"only is {only!r}; give a list of output names, as in {list(model.output_names[:1])}"
        )
    for name in names:
        check_output_name(model, name)
    return frozenset(names)


def check_count(name: str, given: object, what: str) -> int:
    if isinstance(given, bool) or not isinstance(given, int | np.integer) or given < 1:
        raise InputError(f"{name} is {given!r}; give a whole number of {what}, 1 or more")
    return int(given)


def check_names(model: Interface, given: Collection[str], complete: bool = True) -> None:
    needed = [x.name for x in model.inputs]
    known = dict.fromkeys([*needed, *(x.name for x in model.defaulted)])
    takes = f"the model takes {', '.join(map(repr, needed)) or 'none'}"
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, 1)
            raise InputError(
                f"there is no input {name!r}; {takes}"
                + (f"\n  did you mean {close[0]!r}?" if close else "")
            )
    if complete and (
        missing := [x.name for x in model.inputs if x.name not in given and not x.optional]
    ):
        raise InputError(f"input {missing[0]!r} is missing; {takes}")


def _fits(shape: Shape, declared: Sequence[int | str | None]) -> bool:
    if len(shape) != len(declared):
        return False
    for axis, wanted in enumerate(declared):
        if type(wanted) is int and shape[axis] != wanted:
            return False
    return True


def check_shape(info: TensorInfo, shape: Shape) -> None:
    declared = info.shape
    if declared is None or _fits(shape, declared):
        return
    first, order = (*shape[-1:], *shape[:-1]), (len(shape) - 1, *range(len(shape) - 1))
    remedies = [
        ((1, *shape), "it lacks the batch axis: try x[None]"),
        ((1, *first), f"it looks channels-last: try x.transpose{order}[None]"),
        (
            (*shape[:1], *shape[-1:], *shape[1:-1]),
            "it looks channels-last: try np.moveaxis(x, -1, 1)",
        ),
    ]
    advice = next((text for changed, text in remedies if _fits(changed, declared)), None)
    given, wanted = describe_shape(shape), describe_shape(declared)
    raise InputError(
        f"input {info.name!r} has shape {given}; the model takes {wanted}"
        + (f"\n  {advice}" if advice else "")
    )


def host_array(info: TensorInfo, given: Any) -> Array:
    """`given` in the input's type. A conversion that would change its meaning is refused."""
    if type(given) is not np.ndarray and np.ma.is_masked(given):
        raise InputError(f"input {info.name!r} has masked elements; give x.filled(value)")
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {info.name!r} is not an array: {error}") from None
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    wanted = native if info.dtype is None else info.dtype
    if array.dtype == wanted and wanted in DTYPES:
        return array
    # Python's own numbers carry no type, so [1, 2] is as good as [1.0, 2.0].
    untyped = isinstance(given, int | float | list | tuple) and (
        native in INTEGERS or not array.size
    )
    if native in DTYPES and (
        native == wanted or untyped or {native, wanted} <= FLOATS or {native, wanted} <= INTEGERS
    ):
        with np.errstate(over="ignore"):
            converted = array.astype(wanted)
        same = np.isinf(converted) == np.isinf(array) if wanted in FLOATS else converted == array
        if np.all(same):
            return converted
        raise InputError(
            f"input {info.name!r} has values that do not fit in {wanted}, which the model takes"
        )
    raise wrong_type(info, array.dtype)


def wrong_type(info: TensorInfo, dtype: DType) -> InputError:
    return InputError(
        f"input {info.name!r} has type {dtype}; the model takes {info.dtype or 'numbers'}"
        + (
            f"\n  scale it as the model expects, then convert it: x.astype('{info.dtype}')"
            if dtype in DTYPES
            else ""
        )
    )


def sample_inputs(model: Interface, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Seeded inputs. Integers are 1, which is valid as an index, a length and a mask alike."""
    random, samples = np.random.default_rng(0), {}
    for info in (*model.inputs, *model.defaulted):
        if (shape := shapes.get(info.name)) is not None:
            dtype = FLOAT32 if info.dtype is None else info.dtype
            try:
                array = (
                    random.standard_normal(shape, np.float32).astype(dtype, copy=False)
                    if dtype in FLOATS
                    else np.ones(shape, dtype)
                )
            except (MemoryError, ValueError):
                raise InputError(
                    f"input {info.name!r} of shape {describe_shape(shape)} is too large for memory"
                ) from None
            samples[info.name] = [array] if info.kind == "sequence" else array
    return samples


def with_maps(model: Interface, outputs: dict[str, Any]) -> dict[str, Any]:
    """Makes a dict of each row of a `ZipMap`'s result. One that stays on the GPU is a matrix."""
    for info in model.maps:
        if isinstance(matrix := outputs.get(info.name), np.ndarray):
            outputs[info.name] = [dict(zip(info.labels, x, strict=True)) for x in matrix.tolist()]
    return outputs


def flattened(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """A sequence's elements become NAME.0, NAME.1 and so on, and maps the rows of a matrix.

    An empty optional is left out.
    """
    flat: dict[str, Array] = {}
    for name, output in outputs.items():
        if isinstance(output, list) and output and isinstance(output[0], dict):
            flat[name] = np.array([[*row.values()] for row in output], np.float32)
        elif isinstance(output, list):
            flat |= {f"{name}.{index}": element for index, element in enumerate(output)}
        elif output is not None:
            flat[name] = output
    return flat
