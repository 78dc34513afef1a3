"""Writes programs as JSON, and reads them back.

A record is a list of a tag and its parts. Only the plain data classes named here can be made, so
reading runs none of a file's code. What is large or shared lies once in a *heap* of bytes.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from onnx2cudnn._device.tensor_map import TensorMap, Windows
from onnx2cudnn._ir import ops, tables
from onnx2cudnn._ir.caches import CacheType
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import Atom, Dim, Guard, Scope
from onnx2cudnn._ir.interface import Interface, TensorInfo
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.segment import CachePlace, Incoming, Segment
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._program.domain import DimRef
from onnx2cudnn._program.kernel import Kernel, Operand
from onnx2cudnn._program.libraries import CublasCall, Gemm, LibraryCall, Matrix, SerialisedCall
from onnx2cudnn._program.linked import CacheUse, Call, LinkedProgram, Location
from onnx2cudnn._program.plan import Plan
from onnx2cudnn._runtime.kv_cache.writes import WriteFinder

Slice: TypeAlias = tuple[int, int]  # of the heap

_CLASSES: dict[str, Any] = {
    each.__name__: each
    for each in (
        *(Interface, TensorInfo, TensorType, CacheType, Layout, DimRef, Atom, Guard),
        *(Segment, Incoming, CachePlace, tables.Table, WriteFinder),
        *(LinkedProgram, Call, Location, CacheUse, Plan, Kernel, Operand, TensorMap, Windows),
        *(SerialisedCall, CublasCall, Gemm, Matrix),
        *(x for x in vars(ops).values() if isinstance(x, type) and issubclass(x, ops.Op)),
    )
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (
        *(tables.listed, tables.progression, np.arange),
        *(operator.ge, operator.lt, operator.eq, operator.ne),
    )
}
_COLLECTIONS: dict[str, Any] = {each.__name__: each for each in (list, tuple, frozenset)}
_LONGEST_INLINE = 256  # characters


class NotStorable(Exception):
    """The message says what has no stored form."""


class Writer:
    """`sources` and `libraries` gather what the records that it has written need."""

    def __init__(self) -> None:
        self.heap = bytearray()
        self.sources: dict[str, None] = {}
        self.libraries: set[str] = set()
        self._slices: dict[bytes, Slice] = {}
        self._plans: dict[Plan, Slice] = {}

    def put(self, content: bytes) -> Slice:
        if content not in self._slices:
            self._slices[content] = len(self.heap), len(self.heap) + len(content)
            self.heap += content
        return self._slices[content]

    def put_record(self, x: object) -> Slice:
        return self._put_json(self.record(x))

    def _put_json(self, record: object) -> Slice:
        return self.put(json.dumps(record, separators=(",", ":")).encode())

    def record(self, x: Any) -> Any:
        match x:
            case str() if len(x) > _LONGEST_INLINE:
                return ["text", *self.put(x.encode())]
            case None | int() | float() | str():
                return x
            case np.generic():
                return x.item()
            case Dim():
                return ["dim", self.record(x.terms)]
            case np.dtype():
                return ["dtype", x.name]
            case np.ndarray():
                return ["array", x.dtype.name, x.shape, *self.put(x.tobytes())]
            case Constant():
                return ["constant", self.record(x.array)]
            case Mapping():
                return ["dict", *map(self.record, x.items())]
            case Plan():
                if x not in self._plans:
                    self._plans[x] = self._put_json(self._fields(self._portable(x)))
                return ["shared", *self._plans[x]]
        if (name := type(x).__name__) in _COLLECTIONS:
            return [name, *map(self.record, sorted(x) if name == "frozenset" else x)]
        if _FUNCTIONS.get(name := getattr(x, "__name__", "")) is x:
            return ["function", name]
        return self._fields(x)

    def _fields(self, x: Any) -> list[Any]:
        if _CLASSES.get(name := type(x).__name__) is not type(x):
            raise NotStorable(
                "the host computes some of their inputs, as for a random op or a resize"
            )
        parts = x if isinstance(x, tuple) else [getattr(x, f.name) for f in dataclasses.fields(x)]
        return [name, *map(self.record, parts)]

    def _portable(self, plan: Plan) -> Plan:
        routines = [*plan.routines]
        for at, routine in enumerate(routines):
            if isinstance(routine, Kernel):
                self.sources[routine.code] = None
            elif isinstance(routine, LibraryCall) and (call := routine.portable()):
                routines[at] = call
                self.libraries.add(call.LIBRARY)
            else:
                raise NotStorable(f"cuDNN cannot hand over its plan '{plan.engine}'")
        return dataclasses.replace(plan, routines=tuple(routines))

    def scope(self, scope: Scope) -> Any:
        """It may have gained atoms since, so this comes after all that uses it."""
        atoms, guards = scope.atoms[len(scope.names) :], [*scope.guards]
        parts = atoms, guards, [*scope.coarse]
        return [scope.names, scope.hints.values, *map(self.record, parts)]


class Reader:
    """For the records of one `Scope`, as `Writer.scope` gave it."""

    def __init__(self, heap: Array, scope: Any = ((), ())) -> None:
        self._heap, (names, hints, *parts) = heap, scope
        self._location = functools.cache(Location)  # most recur, in a program and in the next
        self.scope = Scope(names, hints)
        atoms, guards, coarse = map(self.read, parts) if parts else ((), (), ())
        for atom in atoms:
            self.scope.atom(atom)
        self.scope.guards, self.scope.coarse = dict.fromkeys(guards), set(coarse)
        self.scope.sealed = True
        self._shared: dict[Slice, Any] = {}

    def read_at(self, start: int, end: int) -> Any:
        return self.read(json.loads(self._heap[start:end].tobytes()))

    def read(self, record: Any) -> Any:
        if type(record) is not list:
            return record
        tag, *parts = record
        if tag == "Location":
            return self._location(*parts)
        if (kind := _CLASSES.get(tag)) or tag in _COLLECTIONS:
            items = [self.read(x) if type(x) is list else x for x in parts]
            return kind(*items) if kind else _COLLECTIONS[tag](items)
        match tag:
            case "dict":
                return dict(map(self.read, parts))
            case "dim":
                return Dim(self.scope, self.read(*parts))
            case "dtype":
                return np.dtype(*parts)
            case "array":
                dtype, shape, start, end = parts
                return self._heap[start:end].copy().view(dtype).reshape(shape)
            case "constant":
                return Constant.of(self.read(*parts))
            case "function":
                return _FUNCTIONS[parts[0]]
        start, end = parts
        if (start, end) not in self._shared:
            is_text = tag == "text"
            found = (
                self._heap[start:end].tobytes().decode() if is_text else self.read_at(start, end)
            )
            self._shared[start, end] = found
        return self._shared[start, end]
