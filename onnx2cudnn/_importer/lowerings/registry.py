"""Declares lowerings. A lowering's signature says what its ONNX op takes.

After the tracer come the op's inputs, whose annotations say how they arrive:

- `Value`, `list[Value]` or `Item`: as they are.
- `Ints`, `int`, `float` or `Array`: as numbers. If those depend on data, the model is cut there.
  Where an older opset has an attribute in place of the input, it feeds the same parameter.
- `Dims` or `Scalar`: the same, but the numbers may be symbolic sizes, which the others would pin.

Keyword-only parameters are attributes. A `Literal` annotation lists the values that are supported.
A parameter named `wanted` receives, for each output, whether the node names it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import (
    Any,
    Literal,
    NamedTuple,
    TypeAlias,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from onnx2cudnn._importer.model import Item, OnnxNode
from onnx2cudnn._importer.tracing.tracer import Tracer
from onnx2cudnn._ir.dims import Dim
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import Array, DType, require, widened
from onnx2cudnn._util.errors import ModelError

Ints: TypeAlias = tuple[int, ...]
Dims: TypeAlias = tuple[Dim | int, ...]
Floats: TypeAlias = tuple[float, ...]


class Scalar(NamedTuple):
    dtype: DType
    value: Any


F = TypeVar("F", bound=Callable[..., Any])


def _number(array: Array) -> Any:
    require(array.size == 1, f"expected one number, not shape {list(array.shape)}")
    return widened(array).item()


# The array is of objects where it holds symbolic sizes.
_FROM_ARRAY: dict[Any, Callable[[Array, DType], Any]] = {
    Ints: lambda array, _: tuple(map(int, array.ravel().tolist())),
    Dims: lambda array, _: tuple(n if type(n) is Dim else int(n) for n in array.ravel().tolist()),
    int: lambda array, _: int(_number(array)),
    float: lambda array, _: float(_number(array)),
    Scalar: lambda array, dtype: Scalar(dtype, _number(array)),
    Array: lambda array, dtype: array.astype(dtype, copy=False),
}


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    since: int
    pins: bool

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        hints = get_type_hints(self.function)
        _, *parameters = inspect.signature(self.function).parameters.values()
        return {p.name: p.replace(annotation=_without_none(hints[p.name])) for p in parameters}

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [p for p in self.parameters.values() if p.kind != p.KEYWORD_ONLY]

    @cached_property
    def _attributes(self) -> set[str]:
        named = {p.name for p in self.parameters.values() if p.kind == p.KEYWORD_ONLY}
        return {*named, *self.inputs_read_as_numbers} - {"wanted"}

    @cached_property
    def _variadic(self) -> bool:
        return any(p.kind == p.VAR_POSITIONAL for p in self._inputs)

    @property
    def inputs_read_as_numbers(self) -> list[str]:
        return [p.name for p in self._inputs if p.annotation in _FROM_ARRAY]

    def objections(self, inputs: Sequence[str], attributes: Mapping[str, Any]) -> Iterator[str]:
        """What this lowering cannot do for a node. Raises if the node itself is wrong."""
        if len(inputs) > len(self._inputs) and not self._variadic:
            yield f"more than {len(self._inputs)} inputs are not supported"
        for name, value in attributes.items():
            if name not in self._attributes:
                yield f"attribute '{name}' is not supported"
            elif get_origin(hint := self.parameters[name].annotation) is Literal:
                if value not in get_args(hint):
                    yield f"{name}={value!r} is not supported"
        given = {p.name for p, name in zip(self._inputs, inputs, strict=False) if name}
        for p in self.parameters.values():
            if p.default is p.empty and p.kind != p.VAR_POSITIONAL:
                require(p.name in {*given, *attributes, "wanted"}, f"'{p.name}' is missing")

    def __call__(self, b: Tracer, node: OnnxNode, items: list[Item]) -> Sequence[Item]:
        if self.pins:
            b.pin_sizes(items)
        named = dict(node.attributes)
        if "wanted" in self.parameters:
            named["wanted"] = tuple(map(bool, node.outputs))
        surplus = len(items) - len(self._inputs)
        parameters = self._inputs + self._inputs[-1:] * surplus
        arguments: list[Any] = list(items)
        static: dict[int, Value] = {}
        for i, (p, item) in enumerate(zip(parameters, items, strict=False)):
            if p.annotation is Value and isinstance(item, Value):
                continue
            if item is None and p.annotation != Item:  # left out here, or by a function's caller
                require(p.default is not p.empty, f"input {i} is absent, and is not optional")
                arguments[i] = p.default
            elif p.annotation in _FROM_ARRAY and isinstance(item, Value):
                static[i] = item
            elif p.annotation != Item and not (p.annotation == list[Value] and type(item) is list):
                raise ModelError(f"input '{node.inputs[i]}' is the wrong kind of value")
        if static:
            for i, array in zip(static, b.known_symbolically(*static.values()), strict=True):
                arguments[i] = _FROM_ARRAY[parameters[i].annotation](array, static[i].dtype)
        results = self.function(b, *arguments, **named)
        return results if isinstance(results, tuple) else (results,)


def _without_none(hint: Any) -> Any:
    if get_origin(hint) in (Union, UnionType) and len(get_args(hint)) == 2:
        return next(option for option in get_args(hint) if option is not NoneType)
    return hint


LOWERINGS: dict[tuple[str, str], list[Lowering]] = {}


def lowers(
    *op_types: str, since: int = 1, domain: str = "", pins: bool = False
) -> Callable[[F], F]:
    """Registers a lowering for the opsets from `since` until another one takes over.

    One that `pins` gets only integer sizes. Any other must follow the rules in `_ir/dims.py`.
    """

    def register(function: F) -> F:
        for op_type in op_types:
            versions = LOWERINGS.setdefault((domain, op_type), [])
            versions.append(Lowering(function, since, pins))
            versions.sort(key=lambda lowering: -lowering.since)
        return function

    return register


def find_lowering(domain: str, op_type: str, opset: int) -> Lowering | None:
    return next((x for x in LOWERINGS.get((domain, op_type), ()) if x.since <= opset), None)
